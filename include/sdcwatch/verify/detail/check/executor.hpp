#pragma once

#include <sdcwatch/monitor/detail/shared_state.hpp>
#include <sdcwatch/verify/detail/graphs/graph_driver.hpp>
#include <sdcwatch/verify/detail/passes/bounds.hpp>
#include <sdcwatch/verify/detail/passes/deviation.hpp>
#include <sdcwatch/verify/detail/passes/exact.hpp>
#include <sdcwatch/verify/detail/sms/sm_sets.hpp>
#include <variant>

namespace sdcwatch::detail {

using Pass =
    std::variant<DigestPass, CopyPass, ComparePass, DeviationPass, RangePass, FillPass, BoundPass>;

/// Names one check to an executor.
struct CheckHandle {
  std::uint64_t number = 0;  ///< Its result comes back under this.
  Stream stream = nullptr;
  CheckResult* result = nullptr;  ///< In the check's scratch memory.
};

/// How many resets of a GPU verifiers have found. Each reset invalidates all handles of cuBLAS.
inline std::atomic<std::uint64_t> gpu_resets = 0;

/// Runs passes where the operands are: at once on a CPU, or as kernels in a GPU's stream. Calls
/// that take a handle neither wait nor allocate.
class Executor {
 public:
  virtual ~Executor() = default;

  /// A hash of the hardware's model. Only ranks with the same one must find the same things exact.
  [[nodiscard]] virtual std::uint64_t platform() const = 0;
  [[nodiscard]] virtual bool is_on_gpu() const noexcept = 0;
  [[nodiscard]] virtual bool is_capturing_graph(Stream stream) const = 0;
  /// Null on a CPU.
  [[nodiscard]] virtual GraphDriver* graphs() noexcept { return nullptr; }
  /// Sets of at least so many SMs. Throws if the device cannot be split.
  [[nodiscard]] virtual std::unique_ptr<SmSets> split(unsigned /*least_sms*/) const {
    throw Error("a CPU has none");
  }
  /// Equal only for work that runs in order. One stream handle may stand for a stream per thread.
  [[nodiscard]] virtual std::uint64_t stream_id(Stream stream) const = 0;
  /// Runs work that the job did not call for, and for which another GPU may be current.
  virtual void on_own_device(const std::function<void()>& work) const { work(); }

  /// Allocates the arena, once. It takes at most one part in `parts` of the free memory, and so may
  /// give less than `bytes`, or nothing.
  virtual std::span<std::byte> allocate(std::uint64_t bytes, std::uint64_t parts) = 0;
  /// Says that no queued work uses the arena or the taps' memory, and that none will, so another
  /// executor may have them.
  virtual void release_memory() noexcept = 0;
  /// Gives it back to a GPU. No work may use it.
  virtual void free_arena() {}

  /// Clears the check's result, and starts its clock.
  virtual void open(CheckHandle check) = 0;
  /// Stops the clock, or starts it again.
  virtual void toggle_clock(CheckHandle check) = 0;
  /// Merges the pass's result into a `CheckResult::Field`. With `only_with_snapshot` it does
  /// nothing unless the check has claimed the snapshot buffer.
  virtual void run(CheckHandle check, const Pass& pass, int field, bool only_with_snapshot) = 0;
  /// Claims the snapshot buffer if the check has a mismatch, and is the first to do so in `epoch`.
  virtual void claim_snapshot(CheckHandle check, std::uint64_t epoch) = 0;
  /// Stops the clock, and sends the result to the monitor's `Inbox`.
  virtual void publish(CheckHandle check, SharedState& shared) = 0;

  /// Copies to the host memory that no queued work writes. It waits for that copy alone.
  virtual void download(const void* from, void* to, std::uint64_t bytes) = 0;
};

}  // namespace sdcwatch::detail
