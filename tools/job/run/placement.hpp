#pragma once

// Decides how a job can be launched without the hardware that has been proven faulty.

#include "job/status/job_status.hpp"
#include "supervisor.hpp"

namespace sdcwatch::cli {

struct Placement {
  enum class Way : std::uint8_t {
    kLaunch,
    kLeave,  ///< This node drops out. The launcher or the cluster fills its place, or does without.
    kRequeue,  ///< Slurm is to start the job again, without `bad_nodes`.
    kNone,
  };

  Way way = Way::kLaunch;
  Launch launch{};
  std::set<std::string> bad_nodes{};
  std::string note{};  ///< What takes the faulty hardware's place, or why nothing can.
};

/// `command` is the user's, with its placeholders. `own_nodes` are those on which ranks have run
/// under this process. It reads the environment, and asks the GPU's driver and Slurm.
Placement place(const std::vector<std::string>& command, const JobStatus& status,
                const std::set<std::string>& own_nodes);

}  // namespace sdcwatch::cli
