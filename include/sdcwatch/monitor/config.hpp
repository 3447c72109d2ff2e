#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <string>

namespace sdcwatch {

/// What a job does about a proof, besides logging it.
enum class OnFault : std::uint8_t {
  kLog,
  kStop,  ///< `Monitor::should_stop` turns true on all ranks, after the same step.
};

/// A fault that a rank has proven by itself.
struct Proof {
  std::uint64_t step = 0;
  std::string site;
  std::string detail;
};

/// The settings of a monitor. An `SDCWATCH_*` variable overrides its field, so that an operator
/// can change a program that is already built. docs/cpp.md lists them.
struct Config {
  /// The defaults of the settings that `budget` decides unless they are given.
  static constexpr std::uint64_t kBytesByBudget = std::numeric_limits<std::uint64_t>::max();
  static constexpr double kShareByBudget = std::numeric_limits<double>::lowest();

  /// The evidence folder, which all ranks share. Under `sdcwatch run` it may be an `s3://` URL.
  std::filesystem::path out = "evidence";

  /// What is left unset comes from the launcher: torchrun, Slurm, Open MPI or MPICH.
  std::optional<int> rank{};
  std::optional<int> world_size{};
  std::string job_id{};
  std::string node_id{};    ///< By default the host name.
  std::string device_id{};  ///< By default the GPU's UUID, if there is one.

  /// The versions of the job's libraries. The fleet blames no card for faults that began with them.
  std::string software{};

  /// The step that a resumed job starts with.
  std::uint64_t first_step = 0;
  /// Set this under a loss scaler, where Inf and NaN in gradients are routine.
  bool loss_scaling = false;

  /// Bytes of collectives to scan in a step. Past this, all members pick the same sample. By
  /// default it follows from `budget`, or is 16 GiB where no `Verifier` sees how long a step is.
  std::uint64_t scan_bytes_per_step = kBytesByBudget;
  /// Bytes to log in an average step. Past this, records are merged, and take turns.
  std::uint64_t log_bytes_per_step = 8 << 10;
  /// Past this size, a rank's oldest segments are removed.
  std::uint64_t max_log_bytes = std::uint64_t{256} << 20;
  /// A power of two. A slot takes 512 bytes.
  std::uint64_t ring_records = 1 << 14;

  /// The longest that a record waits in memory, even while the job hangs.
  std::chrono::milliseconds flush_interval{5000};
  /// The longest that closing waits for the disk and the GPU.
  std::chrono::milliseconds close_timeout{10000};

  /// The share of a `Verifier`'s operations that it runs again. By default it follows from
  /// `budget`. 0 adds no arithmetic at all.
  double verify = kShareByBudget;
  /// The most memory that verifying takes. Operations that need more are out of reach.
  std::uint64_t verify_bytes = std::uint64_t{1} << 30;
  /// The most that a rank stores of the operands of mismatches. They are training data.
  std::uint64_t max_capture_bytes = std::uint64_t{1} << 30;

  OnFault on_fault = OnFault::kLog;
  /// Called from `Monitor::step`, on the rank that has the proof.
  std::function<void(const Proof&)> on_proof{};

  /// The share of a step that all of sdcwatch may take, by the cost model of docs/budget.md.
  double budget = 0.01;

  /// A number that only the ranks which start together share, such as a hash of their NCCL id. It
  /// is needed where launches of one job and size start at the same time, each on several nodes.
  std::uint64_t launch = 0;
};

namespace detail {

/// `Config::verify` if the user gave it, and empty if the budget decides.
inline std::optional<double> given_verify(const Config& config) noexcept {
  return config.verify == Config::kShareByBudget ? std::nullopt : std::optional(config.verify);
}

/// The same for `Config::scan_bytes_per_step`.
inline std::optional<std::uint64_t> given_scan_bytes(const Config& config) noexcept {
  if (config.scan_bytes_per_step == Config::kBytesByBudget) return std::nullopt;
  return config.scan_bytes_per_step;
}

}  // namespace detail

}  // namespace sdcwatch
