#pragma once

// Works out who this process is, from its settings, its launcher and its GPU.

#include <unistd.h>

#include <fstream>
#include <random>
#include <sdcwatch/monitor/detail/settings/settings.hpp>

namespace sdcwatch::detail {

struct Placement {
  int rank = 0;
  int world_size = 1;
};

/// The rank that the launcher gave this process, or rank 0 of 1. Inner launchers come first, since
/// torchrun under srun sees both pairs of variables.
inline Placement launcher_placement() {
  constexpr std::pair<const char*, const char*> kLaunchers[] = {
      {"RANK", "WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {"PMI_RANK", "PMI_SIZE"},
      {"SLURM_PROCID", "SLURM_NTASKS"}};
  const auto number_in = [](const char* name) {
    const std::string text = environment(name);
    const std::optional<int> number = parse_whole_number<int>(text);
    if (number || text.empty()) return number;
    throw ConfigError(fmt::format("{} must be a whole number from 0 up, but is '{}'", name, text));
  };
  for (const auto& [rank_name, size_name] : kLaunchers) {
    const auto rank = number_in(rank_name);
    const auto size = number_in(size_name);
    if (rank && size) return {*rank, *size};
  }
  return {};
}

/// The name that relates the submissions of one job: Slurm gives each a new id, but the same name.
inline std::string job_name(const Config& config) {
  const std::string slurms = environment("SLURM_JOB_NAME");
  const bool has_own_id = !config.job_id.empty();
  return first_of(
      {environment("SDCWATCH_JOB_NAME"),
       has_own_id || slurms.empty() ? "" : environment("SLURM_JOB_USER") + '/' + slurms});
}

/// torchrun's run id, where it can serve as the job's id. Unless it is given one, torchrun draws a
/// UUID at each launch, which would make a restart look like another job. Such an id is used only
/// where a whole site shares one evidence folder, and jobs must be told apart.
inline std::string torchruns_job_id() {
  const std::string id = environment("TORCHELASTIC_RUN_ID");
  const bool is_made_up = id.size() == 36 && std::count(id.begin(), id.end(), '-') == 4;
  const bool is_site_wide =
      !environment("SDCWATCH_AUTO").empty() && environment("SDCWATCH_RUN_ID").empty();
  return is_made_up && !is_site_wide ? "" : id;
}

/// The versions of what computes, with that of the NVIDIA driver.
inline std::string software_of(const Config& config) {
  std::string text = first_of({environment("SDCWATCH_SOFTWARE"), config.software});
  if (std::string driver; std::ifstream("/sys/module/nvidia/version") >> driver)
    text += (text.empty() ? "driver " : ", driver ") + driver;
  return text;
}

/// The identity for a new log. Throws `ConfigError` for a bad rank or an id that is too long.
inline Identity identify(Config config, const std::string& gpu_uuid = {},
                         std::string pci_address = {}, const std::string& gpu_model = {}) {
  complete(id_settings(config));
  const Placement launcher = config.rank && config.world_size ? Placement{} : launcher_placement();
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
  who.job_id = first_of(
      {config.job_id, environment("SLURM_JOB_ID"), torchruns_job_id(), std::string(kUnnamedJob)});
  who.node_id = first_of({config.node_id, environment("SLURMD_NODENAME"), host_name()});
  who.gpu_uuid = first_of({config.device_id, gpu_uuid});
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
  const std::string run_id = environment("TORCHELASTIC_RUN_ID");
  who.is_anonymous = who.job_id == kUnnamedJob && !run_id.empty();
  if (who.job_id == kUnnamedJob) who.attempt = mix(who.attempt, hash_text(run_id));
  who.first_step = config.first_step;
  who.launch = config.launch;
  who.process = static_cast<std::uint32_t>(getpid());
  who.parent_process = static_cast<std::uint32_t>(getppid());
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  who.started_ns = static_cast<std::uint64_t>(std::chrono::nanoseconds(now).count());
  std::random_device random;
  who.run = mix(random(), random(), who.started_ns, getpid());
  who.loss_scaling = config.loss_scaling;
  return who;
}

}  // namespace sdcwatch::detail
