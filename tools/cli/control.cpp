#include <cmath>
#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/evidence/folder.hpp>

#include "commands.hpp"
#include "text.hpp"

namespace sdcwatch::cli {

int control_command(const ControlArguments& arguments) {
  detail::EvidenceFolder folder(arguments.folder, arguments.job);
  folder.refresh();
  const std::string job = folder.attempts().back()[0]->identity.job_id;
  const detail::ControlFile file(arguments.folder, job);
  if (const auto share = arguments.verify) {
    file.append("verify",
                static_cast<std::uint64_t>(std::ceil(*share * detail::ControlFile::kParts)));
    fmt::print(
        "job {} is asked to verify {:g} of its operations, or its own setting if that is more\n",
        for_terminal(job), *share);
  }
  if (arguments.stop) {
    file.append("halt");
    fmt::print("job {} is asked to stop, if it still runs, on all ranks after the same step\n",
               for_terminal(job));
  }
  return 0;
}

}  // namespace sdcwatch::cli
