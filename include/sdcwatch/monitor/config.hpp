#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace sdcwatch {

/// The settings of a monitor. An `SDCWATCH_*` variable overrides its field, so that an operator
/// can change a program that is already built. docs/monitor.md lists them.
struct Config {
  /// The evidence folder, which all ranks share.
  std::filesystem::path out = "evidence";

  /// What is left unset comes from the launcher: torchrun, Slurm, Open MPI or MPICH.
  std::optional<int> rank{};
  std::optional<int> world_size{};
  std::string job_id{};
  std::string node_id{};    ///< By default the host name.
  std::string device_id{};  ///< By default the GPU's UUID, if there is one.

  /// The step that a resumed job starts with.
  std::uint64_t first_step = 0;
  /// Set this under a loss scaler, where Inf and NaN in gradients are routine.
  bool loss_scaling = false;

  /// Bytes of collectives to scan in a step. Past this, all members pick the same sample.
  std::uint64_t scan_bytes_per_step = std::uint64_t{16} << 30;
  /// Bytes to log in an average step. Past this, records are folded, and rotate through the room.
  std::uint64_t log_bytes_per_step = 8 << 10;
  /// Past this size, a rank's oldest segments are removed.
  std::uint64_t max_log_bytes = std::uint64_t{256} << 20;
  /// A power of two. A slot takes 448 bytes.
  std::uint64_t ring_records = 1 << 14;

  /// The longest that a record waits in memory, even while the job hangs.
  std::chrono::milliseconds flush_interval{5000};
  /// The longest that closing waits for the disk and the GPU.
  std::chrono::milliseconds close_timeout{10000};
};

}  // namespace sdcwatch
