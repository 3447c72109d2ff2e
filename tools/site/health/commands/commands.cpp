// What the subcommands share: naming the node, printing and saving the report, and the exit status.

#include "commands.hpp"

#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/monitor/detail/settings/identity.hpp>

#include "common/exit_status.hpp"
#include "common/process.hpp"
#include "common/terminal.hpp"
#include "site/health/report.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::health {
namespace {

/// Throws `ConfigError` for a name that no check has, since the check that was meant would still
/// run.
void require_checks(const Strings& names) {
  constexpr std::string_view kChecks =
      "arithmetic bmc captures cuda dcgm dimm disk ecc ecc_mode ecc_trend fabric fabric_speed fan "
      "gemm gpu_count gpu_lost ib_downtime ib_errors ib_rate idle infiniband ipmi memory "
      "node_fabric node_fabric_speed nvlink nvlink_errors nvlink_recoveries nvml nvswitch pcie "
      "pcie_replays peer_speed peers power power_supply recovery redfish row_remap sensor "
      "spare_rows sram temperature tensor_cores throttling xid";
  for (const std::string& name : names) {
    if (std::ranges::count(cli::split(kChecks, " "), name) == 0)
      throw ConfigError(fmt::format("--ignore names '{}', but the checks are: {}", name, kChecks));
  }
}

}  // namespace

int run_health_command(const Options& given) {
  using detail::environment;
  const cli::Evidence evidence(given.command == "doctor" ? "" : given.out);
  Options options = given;
  if (evidence.is_in_store()) options.out = evidence.path();
  evidence.start_courier();
  require_checks(options.ignored);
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
  try {
    evidence.sync();
  } catch (const cli::StoreOutage& outage) {  // It must not fail the node.
    cli::say(fmt::format("warning: the report is not uploaded yet: {}", outage.what()));
  }
  return report.verdict() == "passed"   ? cli::kClean
         : report.verdict() == "failed" ? cli::kFindings
                                        : cli::kCannotJudge;
}

}  // namespace sdcwatch::health
