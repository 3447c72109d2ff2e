#pragma once

// Completes a Config from the environment, and checks it.

#include <strings.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <random>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/monitor/config.hpp>
#include <sstream>

namespace sdcwatch::detail {

/// Empty if unset. Blanks around the value go, such as the CR of a file saved on Windows.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): read at set-up.
  const std::string text = value != nullptr ? value : "";
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

template <class T>
std::optional<T> environment_number(const char* name) {
  const std::string text = environment(name);
  if (text.empty()) return std::nullopt;
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || text[0] == '-') {
    throw ConfigError(fmt::format("{} must be a whole number from 0 to {}, but is '{}'", name,
                                  std::numeric_limits<T>::max(), text));
  }
  return value;
}

/// Whether a site has turned off all watching that a program did not start by itself.
inline bool is_disabled() {
  const std::string value = environment("SDCWATCH_DISABLE");
  return std::ranges::none_of(std::array{"", "0", "false", "no", "off"}, [&](const char* word) {
    return strcasecmp(value.c_str(), word) == 0;
  });
}

inline bool has_one_queue() {
  static const bool has_one = environment("CUDA_DEVICE_MAX_CONNECTIONS") == "1";
  return has_one;
}

inline std::string first_of(std::initializer_list<std::string> candidates) {
  for (const std::string& candidate : candidates) {
    if (!candidate.empty()) return candidate;
  }
  return {};
}

struct Placement {
  int rank = 0;
  int world_size = 1;
};

/// Inner launchers come first: torchrun under srun sets both pairs.
inline std::optional<Placement> launcher_placement() {
  constexpr std::pair<const char*, const char*> kLaunchers[] = {
      {"RANK", "WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {"PMI_RANK", "PMI_SIZE"},
      {"SLURM_PROCID", "SLURM_NTASKS"}};
  for (const auto& [rank_name, size_name] : kLaunchers) {
    const auto rank = environment_number<int>(rank_name);
    const auto size = environment_number<int>(size_name);
    if (rank && size) return Placement{*rank, *size};
  }
  return std::nullopt;
}

inline void require_range(const char* name, std::uint64_t value, std::uint64_t low,
                          std::uint64_t high) {
  if (value < low || value > high) {
    throw ConfigError(fmt::format("{} must be from {} to {}, but is {}", name, low, high, value));
  }
}

inline void require_short(const char* what, std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    throw ConfigError(fmt::format("{} may have {} bytes, but '{}...' has {}", what, kMaxTextBytes,
                                  text.substr(0, 40), text.size()));
  }
}

inline void complete_share(const char* variable, const char* name, double& share) {
  const std::string text = environment(variable);
  std::istringstream digits(text);
  digits.imbue(std::locale::classic());
  const bool parsed = text.empty() || (digits >> share && digits.eof());
  if (parsed && share >= 0 && share <= 1) return;
  throw ConfigError(fmt::format("{} must be a share from 0 to 1, but is {}",
                                text.empty() ? name : variable,
                                text.empty() ? fmt::format("{}", share) : "'" + text + "'"));
}

inline Config with_environment(Config config) {
  const auto replace = [](const char* name, auto& field) {
    field = environment_number<std::remove_reference_t<decltype(field)>>(name).value_or(field);
  };
  replace("SDCWATCH_FIRST_STEP", config.first_step);
  replace("SDCWATCH_SCAN_BYTES_PER_STEP", config.scan_bytes_per_step);
  replace("SDCWATCH_LOG_BYTES_PER_STEP", config.log_bytes_per_step);
  replace("SDCWATCH_MAX_LOG_BYTES", config.max_log_bytes);
  replace("SDCWATCH_RING_RECORDS", config.ring_records);
  replace("SDCWATCH_VERIFY_BYTES", config.verify_bytes);
  replace("SDCWATCH_MAX_CAPTURE_BYTES", config.max_capture_bytes);
  complete_share("SDCWATCH_BUDGET", "budget", config.budget);
  if (given_verify(config) || !environment("SDCWATCH_VERIFY").empty())
    complete_share("SDCWATCH_VERIFY", "verify", config.verify);
  complete_share("SDCWATCH_CHECKSUMS", "checksums", config.checksums);
  if (const std::string action = environment("SDCWATCH_ON_FAULT"); !action.empty()) {
    if (action != "log" && action != "stop")
      throw ConfigError(fmt::format("SDCWATCH_ON_FAULT must be log or stop, but is '{}'", action));
    config.on_fault = action == "stop" ? OnFault::kStop : OnFault::kLog;
  }
  require_range("verify_bytes", config.verify_bytes, 1 << 16, std::uint64_t{1} << 40);
  if (const auto scaling = environment_number<std::uint64_t>("SDCWATCH_LOSS_SCALING")) {
    require_range("SDCWATCH_LOSS_SCALING", *scaling, 0, 1);
    config.loss_scaling = *scaling == 1;
  }
  for (const auto& [name, time] : {std::pair("flush_interval", config.flush_interval),
                                   std::pair("close_timeout", config.close_timeout)})
    require_range(name, static_cast<std::uint64_t>(time.count()), 0, 1 << 30);
  require_range("first_step", config.first_step, 0, kMaxStep / 2);
  require_range("log_bytes_per_step", config.log_bytes_per_step, 256, kMaxStep);
  require_range("max_log_bytes", config.max_log_bytes, 64 << 10, kMaxStep);
  const std::string out = first_of({environment("SDCWATCH_OUT"), config.out.string()});
  if (out.empty()) throw ConfigError("out must name the evidence folder, but is empty");
  config.out = std::filesystem::absolute(out);  // The job may change its directory later.
  return config;
}

inline std::string host_name() {
  char name[256] = {};
  return gethostname(name, sizeof(name) - 1) == 0 ? name : "unknown";
}

/// A job that is submitted again gets a new id from Slurm, but keeps its name.
inline std::string job_name(const Config& config) {
  const std::string slurms = environment("SLURM_JOB_NAME");
  const bool has_own_id = !first_of({environment("SDCWATCH_JOB_ID"), config.job_id}).empty();
  return first_of(
      {environment("SDCWATCH_JOB_NAME"),
       has_own_id || slurms.empty() ? "" : environment("SLURM_JOB_USER") + '/' + slurms});
}

/// Unless it is given one, torchrun makes up a UUID at each launch. That would hide a restart from
/// the judge, so it counts only in the folder that a whole site shares.
inline std::string torchruns_job_id() {
  const std::string id = environment("TORCHELASTIC_RUN_ID");
  const bool is_made_up = id.size() == 36 && std::count(id.begin(), id.end(), '-') == 4;
  const bool is_site_wide =
      !environment("SDCWATCH_AUTO").empty() && environment("SDCWATCH_RUN_ID").empty();
  return is_made_up && !is_site_wide ? "" : id;
}

inline std::string software_of(const Config& config) {
  std::string text = first_of({environment("SDCWATCH_SOFTWARE"), config.software});
  if (std::string driver; std::ifstream("/sys/module/nvidia/version") >> driver)
    text += (text.empty() ? "driver " : ", driver ") + driver;
  return text;
}

inline Identity identify(const Config& config, const std::string& gpu_uuid = {},
                         std::string pci_address = {}, const std::string& gpu_model = {}) {
  const Placement launcher =
      config.rank && config.world_size ? Placement{} : launcher_placement().value_or(Placement{});
  const int rank = config.rank.value_or(launcher.rank);
  const int world_size = config.world_size.value_or(launcher.world_size);
  if (rank < 0 || rank >= world_size || world_size > static_cast<int>(kMaxRanks)) {
    throw ConfigError(fmt::format(
        "rank must be from 0 to world_size - 1, and world_size at most {}, but they are {} and {}",
        kMaxRanks, rank, world_size));
  }
  Identity who;
  who.rank = static_cast<std::uint32_t>(rank);
  who.world_size = static_cast<std::uint32_t>(world_size);
  who.job_id = first_of({environment("SDCWATCH_JOB_ID"), config.job_id, environment("SLURM_JOB_ID"),
                         torchruns_job_id(), "unnamed"});
  who.node_id = first_of({environment("SDCWATCH_NODE_ID"), config.node_id,
                          environment("SLURMD_NODENAME"), host_name()});
  who.gpu_uuid = first_of({environment("SDCWATCH_DEVICE_ID"), config.device_id, gpu_uuid});
  who.pci_address = std::move(pci_address);
  who.gpu_model = gpu_model.substr(0, kMaxTextBytes);
  who.job_name = job_name(config).substr(0, kMaxTextBytes);
  who.software = software_of(config).substr(0, kMaxTextBytes);
  require_short("job_id", who.job_id);
  require_short("node_id", who.node_id);
  require_short("device_id", who.gpu_uuid);

  // torchrun's restart count is left out: each node's agent keeps its own.
  for (const char* name : {"SDCWATCH_ATTEMPT", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"}) {
    who.attempt = mix(who.attempt, hash_text(environment(name)));
  }
  // Two launches may run at once.
  if (who.job_id == "unnamed")
    who.attempt = mix(who.attempt, hash_text(environment("TORCHELASTIC_RUN_ID")));
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  who.started_ns = static_cast<std::uint64_t>(std::chrono::nanoseconds(now).count());
  std::random_device random;
  who.run = mix(random(), random(), who.started_ns, getpid());
  who.loss_scaling = config.loss_scaling;
  return who;
}

}  // namespace sdcwatch::detail
