// `sdcwatch doctor`: lists what is installed and usable on this machine, and the settings that put
// a job at risk.

#include <dlfcn.h>

#include <sdcwatch/monitor/detail/settings/environment.hpp>
#include <sdcwatch/version.hpp>

#include "commands.hpp"
#include "common/http_client.hpp"
#include "site/health/parse/ib_timeout.hpp"
#include "site/health/sources/nvml.hpp"
#include "site/health/sources/probe.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::health {
namespace {

/// Adds all of its results to the report on construction.
class Doctor {
 public:
  Doctor(const Options& options, Report& report) : options_(options), report_(report) {
    check_python();
    check_gpus();
    check_tools();
    check_folder();
    check_ib_timeout();
    check_variables();
  }

 private:
  /// Reports whether something is installed. No site needs everything, so an absence is an optional
  /// skip.
  void add_component(const char* check, bool is_there, const std::string& text) {
    report_.results.push_back(is_there ? Result{check, Status::kPassed, text}
                                       : skipped(check, text, true));
  }

  /// Reports a setting. A risky one fails the verdict.
  void add_setting(const char* check, bool is_risky, const std::string& text) {
    report_.results.push_back({check, is_risky ? Status::kDegraded : Status::kPassed, text});
  }

  void check_python() {
    constexpr const char* kScript = R"(
import importlib.util, json, torch
found = {"torch": torch.__version__, "cuda": torch.cuda.is_available()}
if torch.distributed.is_available() and torch.distributed.is_nccl_available():
    found["nccl"] = torch.cuda.nccl.version()[:3]
if importlib.util.find_spec("sdcwatch"):
    try:
        import sdcwatch
        found["sdcwatch"] = sdcwatch.__version__
    except Exception as error:
        found["broken"] = str(error)
print(json.dumps(found))
)";
    const std::string python = options_.python.empty() ? cli::default_python() : options_.python;
    const cli::CommandResult ended = cli::execute({{python, "-Wignore", "-c", kScript}, {}, 120});
    if (!ended.failure.empty())
      return add_component("torch", false, fmt::format("{}: {}", python, ended.failure));
    const Json found = parse_json(lines_of(ended.out).empty() ? "" : lines_of(ended.out).back());
    if (found.contains("nccl")) nccl_minor_ = found.at("nccl").at(1);
    add_component("torch", true,
                  fmt::format("{} in {}, {} a GPU{}", text_at(found, {"torch"}), python,
                              found.at("cuda") == true ? "with" : "without",
                              nccl_minor_ ? fmt::format(", and NCCL 2.{}", *nccl_minor_) : ""));
    const std::string version = text_at(found, {"sdcwatch"});
    if (found.contains("broken"))
      return add_setting("package", true,
                         "the package does not load: " + text_at(found, {"broken"}));
    if (version.empty())
      return add_component("package", false,
                           "that Python has no sdcwatch, so its jobs are not watched");
    add_setting(
        "package", version != kVersion,
        fmt::format("the package is version {}, and this program is {}", version, kVersion));
  }

  void check_gpus() {
    try {
      const std::vector<GpuSample> gpus = Nvml().sample();
      add_component("nvml", true, fmt::format("NVML shows {} GPUs", gpus.size()));
      for (const GpuSample& gpu : gpus) {
        if (!gpu.lost.empty())
          report_.results.push_back({"gpu_lost", Status::kFailed, gpu.lost, gpu.uuid});
        if (gpu[Metric::kEccOn] == 0)
          report_.results.push_back(
              {"ecc_mode", Status::kDegraded,
               "ECC is off, so memory errors are silent; nvidia-smi -e 1 turns it on", gpu.uuid});
      }
    } catch (const InputError& error) {
      add_component("nvml", false, error.what());
    }
    const ProbeOutput output({find_probe(options_.probe), "list"}, 60);
    add_component("probe", output.failure.empty(),
                  output.failure.empty()
                      ? fmt::format("CUDA shows {} GPUs", output.of("device").size())
                      : output.failure);
    const int log = open(options_.kernel_logs[0].c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    add_component("kernel_log", log >= 0,
                  fmt::format("{}{}{}", options_.kernel_logs[0], log >= 0 ? "" : ": ",
                              log >= 0 ? "" : std::strerror(errno)));
    if (log >= 0) close(log);
    std::error_code ignored;
    const auto adapters =
        std::distance(std::filesystem::directory_iterator(options_.infiniband, ignored), {});
    add_component("infiniband", adapters != 0,
                  fmt::format("{} adapters are under {}", adapters, options_.infiniband));
  }

  void check_tools() {
    const auto add = [&](const char* name, bool is_there, const char* purpose) {
      add_component(name, is_there,
                    fmt::format("{}for {}", is_there ? "" : "not found; needed ", purpose));
    };
    add("kubectl", is_on_path("kubectl"), "Kubernetes");
    add("scontrol", is_on_path("scontrol"), "Slurm");
    add("ipmitool", is_on_path("ipmitool"), "the BMC");
    add("libcurl", cli::HttpClient::is_available(), "alerts, DCGM and Redfish");
    add("libpq", dlopen("libpq.so.5", RTLD_LAZY) != nullptr, "a PostgreSQL ledger");
  }

  static bool is_on_path(const char* program) {
    return std::ranges::any_of(split(detail::environment("PATH"), ":"), [&](auto folder) {
      return access(fmt::format("{}/{}", folder, program).c_str(), X_OK) == 0;
    });
  }

  void check_folder() {
    const std::string out =
        detail::first_of({options_.out, detail::environment("SDCWATCH_OUT"), "evidence"});
    if (detail::is_url(out)) {
      try {
        cli::Evidence(out).check();
        return add_setting("evidence", false, out + " answers");
      } catch (const Error& error) {
        return add_setting("evidence", true, error.what());
      }
    }
    std::filesystem::path folder = std::filesystem::absolute(out);
    std::error_code error;
    while (!exists(folder, error) && folder.has_relative_path()) folder = folder.parent_path();
    const bool is_writable = is_directory(folder, error) && access(folder.c_str(), W_OK) == 0;
    const double free = static_cast<double>(space(folder, error).available) / 0x1p30;
    add_setting("evidence", !is_writable || free < 1,
                is_writable ? fmt::format("{} has {:.1f} GiB free", out, free)
                            : fmt::format("{} cannot be written", out));
  }

  /// A link that returns after 10 s costs the job 10 s if NCCL waits for it, and a restart if not.
  /// So NCCL should wait for at least a thirtieth of the framework's watchdog, but not for ever.
  void check_ib_timeout() {
    constexpr double kMinShare = 1.0 / 30;
    IbTimeout timeout = nccl_minor_ ? IbTimeout::default_of(*nccl_minor_) : IbTimeout();
    std::string source = nccl_minor_ ? "this NCCL's default" : "the default from NCCL 2.23 on";
    const std::string user_file = detail::first_of(
        {detail::environment("NCCL_CONF_FILE"), detail::environment("HOME") + "/.nccl.conf"});
    for (const std::string& path : {std::string("/etc/nccl.conf"), user_file}) {
      if (access(path.c_str(), R_OK) == 0 && timeout.parse_settings(lines_of(read_text(path))))
        source = "from " + path;
    }
    StringViews variables;
    for (char** each = environ; *each != nullptr; ++each) variables.emplace_back(*each);
    if (timeout.parse_settings(variables)) source = "from the environment";
    const double least = kMinShare * options_.watchdog_seconds;
    const std::string setting =
        fmt::format("NCCL_IB_TIMEOUT is {:g} ({})", timeout.exponent, source);
    if (std::isinf(timeout.seconds()))
      return add_setting("ib_timeout", true,
                         setting + ", so NCCL waits for ever on a dead link, and names no peer");
    IbTimeout advised = timeout;
    while (advised.seconds() < least) ++advised.exponent;
    add_setting(
        "ib_timeout", timeout.seconds() < least,
        fmt::format(
            "{}, so NCCL gives up on a link after {:.1f} s, and the watchdog after {:g} s{}",
            setting, timeout.seconds(), options_.watchdog_seconds,
            timeout.seconds() < least
                ? fmt::format("; a short flap would end the job, so set it to {:g}",
                              advised.exponent)
                : ""));
  }

  void check_variables() {
    constexpr const char* kRisks[][3] = {
        {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", "a hung collective never ends the job"},
        {"NCCL_ASYNC_ERROR_HANDLING", "0", "a hung collective never ends the job"},
        {"CUDA_LAUNCH_BLOCKING", "1", "each launch waits, and NCCL may deadlock"},
        {"NCCL_IB_DISABLE", "1", "traffic between nodes goes over sockets"},
        {"NCCL_P2P_DISABLE", "1", "NVLink goes unused"},
        {"SDCWATCH_VERIFY", "0", "nothing is run again, so most faults in computing stay unseen"}};
    const std::size_t before = report_.results.size();
    for (const auto& [name, value, effect] : kRisks) {
      if (detail::environment(name) == value)
        add_setting("settings", true, fmt::format("{} is {}, so {}", name, value, effect));
    }
    if (detail::is_disabled())
      add_setting("settings", true, "SDCWATCH_DISABLE is set, so nothing is watched");
    if (report_.results.size() == before)
      add_setting("settings", false, "no variable is known to be risky");
  }

  const Options& options_;
  Report& report_;
  std::optional<int> nccl_minor_;
};

}  // namespace

void doctor(const Options& options, Report& report) { const Doctor checks(options, report); }

}  // namespace sdcwatch::health
