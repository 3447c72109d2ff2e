// `sdcwatch health watch`: the passive checks, which run beside the jobs. Each pass reads NVML,
// DCGM, the InfiniBand ports, the kernel log and the BMC, and then publishes what is new.

#include <fstream>
#include <future>
#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/monitor/detail/settings/environment.hpp>
#include <thread>

#include "commands.hpp"
#include "common/launcher.hpp"
#include "common/terminal.hpp"
#include "site/health/checks/bmc.hpp"
#include "site/health/checks/gpu_state.hpp"
#include "site/health/checks/infiniband.hpp"
#include "site/health/checks/kernel_log.hpp"
#include "site/health/checks/withdrawals.hpp"
#include "site/health/parse/dcgm.hpp"
#include "site/health/parse/ib_timeout.hpp"
#include "site/health/report.hpp"
#include "site/health/sources/nvml.hpp"

namespace sdcwatch::health {
namespace {

Time time_now() { return static_cast<Time>(detail::unix_ms()); }

/// Reads the state file, if there is one. Throws `ConfigError` if the file is damaged or too new.
History load_history(const std::string& path) {
  std::error_code ignored;
  if (path.empty() || !std::filesystem::exists(path, ignored)) return {};
  try {
    const Json json = parse_json(read_text(path));
    if (json.at("format") != History().format) throw InputError("the file has a newer format");
    Json whole = History();  // Members that the file lacks keep their defaults.
    whole.update(json);
    return whole;
  } catch (const std::exception& error) {
    throw ConfigError(fmt::format("cannot use the state in {}: {}; remove it to start afresh", path,
                                  error.what()));
  }
}

/// The worst status of each check and GPU, for the node exporter's textfile collector.
std::string as_metrics(const Report& report) {
  std::map<std::pair<std::string, std::string>, Status> worst;
  for (const Result& result : report.results) {
    Status& status = worst[{result.check, result.gpu}];
    status = std::max(status, result.status);
  }
  std::string page =
      "# HELP sdcwatch_health_status 0 passed, 1 skipped, 2 noticed, 3 degraded, 4 failed.\n"
      "# TYPE sdcwatch_health_status gauge\n";
  for (const auto& [key, status] : worst) {
    page += fmt::format("sdcwatch_health_status{{check={},gpu={}}} {}\n",
                        cli::for_prometheus(key.first), cli::for_prometheus(key.second),
                        static_cast<int>(status));
  }
  return page;
}

class WatchLoop {
 public:
  WatchLoop(const Options& options, const std::string& node)
      : options_(options),
        history_(load_history(options.state)),
        log_(options.kernel_logs, node),
        infiniband_(options.infiniband, options.ports),
        ipmitool_(cli::Launcher(options.ipmi).to("localhost")) {
    std::string boot_id;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
    history_.note_boot(boot_id, time_now() - uptime());
  }

  /// Runs a pass every `--interval`, and polls the ports each second in between.
  void run(Report& report) {
    using namespace std::chrono;
    for (auto due = steady_clock::now(); !cli::is_interrupted;) {
      history_.advance_to(time_now());
      if (steady_clock::now() >= due) {
        due = steady_clock::now() +
              duration_cast<steady_clock::duration>(duration<double>(options_.interval_seconds));
        run_pass(report);
        if (options_.once) return;
      } else {
        infiniband_.poll(history_);
      }
      std::this_thread::sleep_until(std::min(due, steady_clock::now() + seconds(1)));
    }
  }

 private:
  void run_pass(Report& report) {
    report.at = history_.now();
    report.results.clear();
    const std::vector<GpuSample> gpus = sample_gpus(report);
    append(report.results, infiniband_.check(history_, shortest_ib_timeout(gpus).seconds()));
    append(report.results, log_.read(history_, options_.once));
    add_last_xids(gpus, report.results);
    append(report.results, read_bmc());
    if (history_.is_booting()) excuse_what_is_starting(report.results);
    publish(report);
  }

  /// GPUs and links come up one by one after a boot, so their absence is no finding yet.
  static void excuse_what_is_starting(Results& results) {
    for (Result& result : results) {
      if (!result.is_finding() || !cli::is_among(result.check, {"gpu_count", "nvlink", "nvswitch",
                                                                "ib_downtime", "ib_rate"}))
        continue;
      result.status = Status::kSkipped;
      result.detail += ", but the node has only just booted";
    }
  }

  /// Samples the GPUs, adds their checks to `report`, and returns the samples.
  std::vector<GpuSample> sample_gpus(Report& report) {
    std::optional<std::vector<GpuSample>> gpus;
    try {
      gpus = nvml_.sample();
    } catch (const InputError& error) {
      report.results.push_back(skipped("nvml", error.what(), !options_.dcgm.empty()));
    }
    nvml_.close();
    try {
      if (!options_.dcgm.empty())
        gpus = merged(gpus.value_or(std::vector<GpuSample>()), parse_dcgm(dcgm_page()));
    } catch (const Error& error) {
      report.results.push_back(skipped("dcgm", error.what()));
    }
    report.gpus.clear();
    if (!gpus) return {};
    identify_lost_gpu(*gpus);
    for (const GpuSample& gpu : *gpus) {
      if (gpu.lost.empty()) report.gpus.push_back(gpu.uuid);
      if (!gpu.model.empty()) report.models[gpu.uuid] = gpu.model;
    }
    append(report.results,
           GpuStateChecks(*gpus, {options_.gpus, options_.nvlinks}, &history_).results);
    return *gpus;
  }

  [[nodiscard]] std::string dcgm_page() const {
    if (!contains(options_.dcgm, "://")) return read_text(options_.dcgm);
    const auto [status, page, location] = cli::HttpClient().get(options_.dcgm);
    if (status == 200) return page;
    throw InputError(fmt::format("the exporter has refused the request, with status {}", status));
  }

  /// Fills the metrics that NVML's `gpus` lack from DCGM's `more`. DCGM adds GPUs only if NVML gave
  /// none.
  static std::vector<GpuSample> merged(std::vector<GpuSample> gpus,
                                       const std::vector<GpuSample>& more) {
    const bool is_dcgm_only = gpus.empty();
    for (GpuSample other : more) {
      // The exporter has no series for a GPU's last Xid until there is one.
      if (!other.missing.contains(Metric::kLastXid)) other.values.try_emplace(Metric::kLastXid, 0);
      const auto gpu = std::ranges::find(gpus, other.uuid, &GpuSample::uuid);
      if (gpu != gpus.end()) {
        gpu->values.insert(other.values.begin(), other.values.end());
        gpu->missing.merge(other.missing);
      } else if (is_dcgm_only) {
        gpus.push_back(other);
      }
    }
    return gpus;
  }

  /// A lost GPU cannot report its UUID. If exactly one is unidentified and exactly one known GPU is
  /// absent, they are the same.
  void identify_lost_gpu(std::vector<GpuSample>& gpus) {
    std::map<std::string, std::string> absent = history_.uuids;
    for (const GpuSample& gpu : gpus) {
      absent.erase(gpu.pci);
      if (!gpu.uuid.empty() && !gpu.pci.empty()) history_.uuids[gpu.pci] = gpu.uuid;
    }
    const auto unidentified = std::ranges::find(gpus, "", &GpuSample::uuid);
    if (absent.size() == 1 && std::ranges::count(gpus, "", &GpuSample::uuid) == 1)
      std::tie(unidentified->pci, unidentified->uuid) = *absent.begin();
  }

  /// The shortest NCCL timeout among the processes on the GPUs. Between jobs, the last one holds.
  IbTimeout shortest_ib_timeout(const std::vector<GpuSample>& gpus) {
    if (options_.ib_timeout) return {static_cast<double>(*options_.ib_timeout)};
    std::optional<IbTimeout> shortest;
    for (const GpuSample& gpu : gpus) {
      for (const unsigned process : gpu.processes) {
        IbTimeout job;
        for (const std::string& path :
             {std::string("/etc/nccl.conf"), fmt::format("/proc/{}/environ", process)}) {
          try {
            job.parse_settings(split(read_text(path), {"\0\n", 2}));
          } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
            // The file is absent, or the process has ended or is another user's.
          }
        }
        if (!shortest || job.seconds() < shortest->seconds()) shortest = job;
      }
    }
    return ib_timeout_ = shortest.value_or(ib_timeout_);
  }

  /// Reports Xids from DCGM, for when the kernel log is unreadable. DCGM keeps only each GPU's last
  /// code, so an Xid that repeats is seen once.
  void add_last_xids(const std::vector<GpuSample>& gpus, Results& results) {
    for (const GpuSample& gpu : gpus) {
      const std::optional<double> code = gpu[Metric::kLastXid];
      if (!code) continue;
      const std::optional<double> last = history_.exchange(gpu.uuid + " xid", *code);
      if (log_.is_working() || last == code || *code == 0) continue;
      const Xid xid{gpu.pci, static_cast<int>(*code)};
      const auto [status, meaning] = meaning_of(xid);
      // A code that is there at the first look may be from before the card's last repair.
      results.push_back({.check = "xid",
                         .status = last ? status : std::min(status, Status::kNoticed),
                         .detail = last ? meaning : meaning + "; DCGM does not say how long ago",
                         .gpu = gpu.uuid,
                         .site = xid.site(),
                         .event_key = std::to_string(history_.now())});
    }
  }

  /// Reads the BMC if `--bmc-interval` has passed, and otherwise repeats its lasting results. A BMC
  /// may take a minute to answer, so it is read on another thread while this one polls the ports.
  Results read_bmc() {
    if (ipmitool_.empty() && options_.redfish.empty())
      return {skipped("bmc", "neither --ipmi nor --redfish is given", true)};
    std::erase_if(bmc_results_, [](const Result& result) { return !result.event_key.empty(); });
    if (static_cast<double>(history_.now() - bmc_read_at_) < 1000 * options_.bmc_interval_seconds)
      return bmc_results_;
    bmc_read_at_ = history_.now();
    auto reading = std::async(std::launch::async, [&] {
      return std::pair(
          ipmitool_.empty() ? IpmiOutput{} : read_ipmi(ipmitool_),
          options_.redfish.empty()
              ? Results()
              : check_redfish(options_.redfish, detail::environment("SDCWATCH_REDFISH_LOGIN"),
                              options_.is_insecure));
    });
    while (reading.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
      history_.advance_to(time_now());
      infiniband_.poll(history_);
    }
    auto [ipmi, redfish] = reading.get();
    bmc_results_ = check_ipmi(std::move(ipmi), history_);
    add_vanished_parts("redfish", redfish, history_);
    append(bmc_results_, redfish);
    return bmc_results_;
  }

  /// Prints the results that are new. Saves each finding when it is new, and again each hour while
  /// it lasts.
  void publish(Report& report) {
    const auto key_of = [](const Result& result) {
      return fmt::format("{} {} {} {}", result.check, result.gpu, result.site,
                         name_of(result.status));
    };
    finalise(report, options_.ignored);
    std::map<std::string, History::OngoingResult> ongoing;
    for (Result& result : report.results) {
      if (result.status == Status::kPassed || !result.event_key.empty()) continue;
      const auto known = history_.spells.find(key_of(result));
      result.first_at =
          (ongoing[key_of(result)] =
               known != history_.spells.end() ? known->second : History::OngoingResult{report.at})
              .began;
    }
    finalise(report, {});  ///< The ids depend on the times just set.
    for (const Result& result : report.results) {
      if (result.status == Status::kPassed) continue;
      History::OngoingResult event;
      History::OngoingResult& timing = result.event_key.empty() ? ongoing[key_of(result)] : event;
      if (timing.reported == 0 || (is_first_pass_ && !result.is_finding())) print_result(result);
      if (report.at - timing.reported < kHour) continue;
      timing.reported = report.at;
      if (result.is_finding()) queue(result);
    }
    for (const Result& result : withdrawn_by(report.results, history_)) queue(result);
    queue_lasting_skips(report);
    history_.spells = std::move(ongoing);
    is_first_pass_ = false;
    write_files(report);
  }

  void queue(const Result& result) {
    if (options_.out.empty()) return;
    std::erase_if(unsaved_, [&](const Result& other) { return other.id == result.id; });
    unsaved_.push_back(result);
  }

  /// Once an hour, tells the fleet of the checks that have not been able to run for longer than a
  /// boot takes. Otherwise a blind watch would look like that of a healthy node.
  void queue_lasting_skips(const Report& report) {
    if (report.at - skips_queued_at_ < kHour) return;
    for (const Result& result : report.results) {
      if (result.status != Status::kSkipped || result.is_optional ||
          report.at - result.first_at < History::kBootGrace)
        continue;
      queue(result);
      skips_queued_at_ = report.at;
    }
  }

  void print_result(const Result& result) const {
    if (options_.once || (options_.json && !result.is_finding())) return;
    cli::print_text(
        (options_.json ? cli::serialise({{"finding", as_json(result)}}) : as_text(result)) + '\n');
    std::fflush(stdout);
  }

  /// Writes the findings, then the state, then the metrics. In that order a crash may repeat a
  /// finding, under the same id, but cannot lose one.
  void write_files(const Report& report) {
    try_writing([&] {
      if (!unsaved_.empty())
        save({report.layer, {}, report.node, report.at, report.gpus, unsaved_, report.models},
             options_.out);
      unsaved_.clear();
      if (!options_.state.empty())
        detail::write_whole(std::filesystem::absolute(options_.state),
                            Json(history_).dump(-1, ' ', false, Json::error_handler_t::replace),
                            0600);
    });
    try_writing([&] {
      if (!options_.textfile.empty())
        detail::write_whole(std::filesystem::absolute(options_.textfile), as_metrics(report), 0666);
    });
  }

  /// A running watch only warns of a failed write, since the next pass tries again.
  void try_writing(const std::function<void()>& write) const {
    try {
      write();
    } catch (const std::system_error& error) {
      if (options_.once) throw;
      fmt::print(stderr, "sdcwatch: warning: {}; it will be tried again\n",
                 cli::for_terminal(error.what()));
    }
  }

  const Options& options_;
  History history_;
  Nvml nvml_;
  KernelLogCheck log_;
  InfinibandChecks infiniband_;
  Strings ipmitool_;
  IbTimeout ib_timeout_;
  Results bmc_results_;
  Results unsaved_;  ///< Results that have yet to be written to `--out`.
  Time bmc_read_at_ = 0;
  Time skips_queued_at_ = 0;
  bool is_first_pass_ = true;
};

}  // namespace

void watch(const Options& options, Report& report) { WatchLoop(options, report.node).run(report); }

}  // namespace sdcwatch::health
