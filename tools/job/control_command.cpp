// `sdcwatch control`: appends requests to a job's control file, which its ranks poll.

#include <cmath>
#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/evidence/folder.hpp>

#include "commands.hpp"
#include "common/terminal.hpp"

namespace sdcwatch::cli {

int control_command(const ControlArguments& arguments) {
  detail::EvidenceFolder folder(arguments.folder, arguments.job);
  folder.refresh();
  const detail::Identity who = folder.attempts().back()[0]->identity;
  const std::string job = who.job_key();
  if (arguments.capture >= who.world_size) {
    throw ConfigError(fmt::format("--capture takes a rank from 0 to {}, but got {}",
                                  who.world_size - 1, arguments.capture.value_or(0)));
  }
  const detail::ControlFile file(arguments.folder, who);
  std::string text;
  if (const auto share = arguments.verify) {
    file.append("verify",
                static_cast<std::uint64_t>(std::ceil(*share * detail::ControlFile::kParts)));
    text += fmt::format(
        "job {} is asked to verify a share of {:g} of its operations, unless it verifies more "
        "already\n",
        for_terminal(job), *share);
  }
  if (const auto rank = arguments.capture) {
    file.append("capture", *rank);
    text += fmt::format("rank {} of job {} is asked to capture a step, if it still runs\n", *rank,
                        for_terminal(job));
  }
  if (arguments.stop) {
    file.append("halt");
    text +=
        fmt::format("job {} is asked to stop, if it still runs, on all ranks after the same step\n",
                    for_terminal(job));
  }
  print_answer(arguments.json,
               {{"format", 1},
                {"job_id", who.job_id},
                {"verify", or_null(arguments.verify)},
                {"capture", or_null(arguments.capture)},
                {"stop", arguments.stop}},
               text);
  return kClean;
}

}  // namespace sdcwatch::cli
