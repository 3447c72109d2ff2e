#pragma once

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <fstream>
#include <functional>
#include <sdcwatch/monitor/detail/record/device.hpp>
#include <sdcwatch/scan/detail/host_scan.hpp>
#include <sdcwatch/verify/detail/check/check_result.hpp>
#include <sdcwatch/verify/detail/passes/bounds.hpp>
#include <sdcwatch/verify/detail/passes/exact.hpp>
#include <variant>

namespace sdcwatch::detail {

using Pass = std::variant<DigestPass, CopyPass, ComparePass, RangePass, FillPass, PeriodPass,
                          BoundPass, RowSumPass, ChecksumPass>;

/// One experiment's passes, which share a board and a stream.
struct CheckHandle {
  std::uint64_t number = 0;  ///< From 1. Those that are in flight differ modulo `kBoards`.
  Stream stream = nullptr;
};

/// How many resets of a GPU verifiers have found. Each ends all handles of cuBLAS.
inline std::atomic<std::uint64_t> gpu_resets = 0;

/// Runs passes where the operands are. Calls that take a bench neither wait nor allocate.
class Executor {
 public:
  static constexpr std::uint64_t kBoards = 1024;

  virtual ~Executor() = default;

  /// Names the hardware, since only ranks with the same must find the same things exact.
  [[nodiscard]] virtual std::uint64_t platform() const = 0;
  [[nodiscard]] virtual bool is_on_gpu() const noexcept = 0;
  [[nodiscard]] virtual bool is_capturing_graph(Stream stream) const = 0;
  /// The same only for work that runs in order. A handle may stand for several streams.
  [[nodiscard]] virtual std::uint64_t lane_of(Stream stream) const = 0;
  /// For work that the job did not call, and for which another GPU may be current.
  virtual void on_own_device(const std::function<void()>& work) const { work(); }
  /// Set-up, called once. It gives less than `bytes`, or nothing, rather than starve the job of
  /// more than one part in `parts` of what is free.
  virtual std::span<std::byte> allocate(std::uint64_t bytes, std::uint64_t parts) = 0;

  /// Clears the board, and starts its clock.
  virtual void open(CheckHandle bench) = 0;
  /// Stops the clock, or starts it again.
  virtual void toggle_clock(CheckHandle bench) = 0;
  virtual void run(CheckHandle bench, const Pass& pass, int field, bool only_if_saving) = 0;
  /// Sets `CheckResult::saving` for a mismatch, unless one has had the vault in this `tenancy` or
  /// later.
  virtual void claim_vault(CheckHandle bench, std::uint64_t tenancy) = 0;
  virtual void publish(CheckHandle bench) = 0;
  /// Null until the device has got that far.
  [[nodiscard]] virtual const CheckResult* published(CheckHandle bench) const = 0;

  /// Copies memory that no queued work writes. It waits for that copy alone.
  virtual void download(const void* from, void* to, std::uint64_t bytes) = 0;
};

class HostExecutor final : public Executor {
 public:
  HostExecutor() = default;
  HostExecutor(const HostExecutor&) = delete;
  HostExecutor& operator=(const HostExecutor&) = delete;
  ~HostExecutor() override {
    if (!arena_.empty()) munmap(arena_.data(), arena_.size());
  }

  [[nodiscard]] std::uint64_t platform() const override {
    std::uint64_t model = 0;
    std::ifstream lines("/proc/cpuinfo");
    for (std::string line; model == 0 && std::getline(lines, line);) {
      if (line.starts_with("model name") || line.starts_with("CPU part")) model = hash_text(line);
    }
    return mix(model, best_isa());
  }

  [[nodiscard]] bool is_on_gpu() const noexcept override { return false; }
  [[nodiscard]] bool is_capturing_graph(Stream /*stream*/) const override { return false; }

  [[nodiscard]] std::uint64_t lane_of(Stream /*stream*/) const override { return 0; }

  /// Pages that are never touched cost nothing.
  std::span<std::byte> allocate(std::uint64_t bytes, std::uint64_t /*parts*/) override {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory != MAP_FAILED) arena_ = {static_cast<std::byte*>(memory), bytes};
    return arena_;
  }

  void open(CheckHandle bench) override {
    board(bench) = {};
    board(bench).nanoseconds = now();
  }

  void run(CheckHandle bench, const Pass& pass, int field, bool only_if_saving) override {
    if (only_if_saving && board(bench).saving == 0) return;
    const DefaultFloatModes modes;
    PassResult result = board(bench).results[field];
    std::visit(
        [&](const auto& typed) {
          for (std::uint64_t unit = 0, end = typed.units(); unit < end; ++unit)
            typed.run(unit, OneLane{}, result);
        },
        pass);
    board(bench).results[field] = result;
  }

  void claim_vault(CheckHandle bench, std::uint64_t tenancy) override {
    if (!board(bench).has_mismatch() || tenancy <= tenancy_) return;
    tenancy_ = tenancy;
    board(bench).saving = 1;
  }

  void toggle_clock(CheckHandle bench) override {
    board(bench).nanoseconds = now() - board(bench).nanoseconds;
  }

  void publish(CheckHandle bench) override { toggle_clock(bench); }

  [[nodiscard]] const CheckResult* published(CheckHandle bench) const override {
    return &boards_[bench.number % kKept];
  }

  void download(const void* from, void* to, std::uint64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

 private:
  static constexpr std::uint64_t kKept = 8;  // Results are read at once.

  static std::uint64_t now() noexcept {
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now().time_since_epoch();
    return static_cast<std::uint64_t>(time.count());
  }

  CheckResult& board(CheckHandle bench) noexcept { return boards_[bench.number % kKept]; }

  std::span<std::byte> arena_;
  CheckResult boards_[kKept] = {};
  std::uint64_t tenancy_ = 0;
};

}  // namespace sdcwatch::detail
