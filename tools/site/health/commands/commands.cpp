// What the subcommands share: naming the node, printing and saving the report, and the exit status.

#include "commands.hpp"

#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/monitor/detail/settings/identity.hpp>

#include "common/exit_status.hpp"
#include "common/process.hpp"
#include "common/terminal.hpp"
#include "site/health/report.hpp"

namespace sdcwatch::health {

int run_health_command(const Options& options) {
  using detail::environment;
  const std::map<std::string, void (*)(const Options&, Report&)> commands{
      {"bootstrap", bootstrap}, {"watch", watch}, {"fabric", fabric}, {"doctor", doctor}};
  Report report{options.command,
                {},
                detail::first_of({options.node, environment("SDCWATCH_NODE_ID"),
                                  environment("SLURMD_NODENAME"), detail::host_name()}),
                static_cast<Time>(detail::unix_ms())};
  cli::install_signal_handlers();
  commands.at(options.command)(options, report);
  if (options.command == "watch" && !options.once) return cli::kClean;
  if (cli::is_interrupted) throw Error("the checks were interrupted");
  finalise(report, options.ignored);
  cli::print_answer(options.json, as_json(report), as_text(report));
  if (!options.out.empty() && (options.command == "bootstrap" || options.command == "fabric"))
    save(report, options.out);
  return report.verdict() == "passed"   ? cli::kClean
         : report.verdict() == "failed" ? cli::kFindings
                                        : cli::kCannotJudge;
}

}  // namespace sdcwatch::health
