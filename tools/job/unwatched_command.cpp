// Writes the log of a rank whose watcher could not start, so that the verdict says why.

#include <sdcwatch/evidence/writer.hpp>
#include <sdcwatch/monitor/detail/control/run_marker.hpp>

#include "commands.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {

int unwatched_command(const UnwatchedArguments& arguments) {
  using namespace detail;
  // The other settings are not read, since a bad one may be the cause.
  Config config;
  const Evidence evidence(first_of({environment("SDCWATCH_OUT"), config.out.string()}));
  evidence.start_courier();
  config.out = evidence.path();
  config.rank = arguments.rank;
  config.world_size = arguments.world_size;
  const Identity who = identify(config);
  LogWriter writer(
      config.out, who, config.max_log_bytes, [&](std::uint32_t /*index*/) { return arguments.why; },
      [](const char* why) { throw Error(why); });
  writer.add(GroupEntry{0, 0, who.world_size, who.rank, "world"});
  Record note{};
  note.label.kind = Kind::kUnwatched;
  writer.add(note);
  writer.close();
  RunAnnouncement(config.out, who).write();
  return kClean;
}

}  // namespace sdcwatch::cli
