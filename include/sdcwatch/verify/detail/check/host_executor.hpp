#pragma once

#include <sys/mman.h>

#include <fstream>
#include <sdcwatch/scan/detail/host_scan.hpp>
#include <sdcwatch/verify/detail/check/executor.hpp>

namespace sdcwatch::detail {

/// Runs passes on the calling thread. A result goes straight to the inbox, and not round the ring,
/// so that a mismatch is confirmed before the job's call returns.
class HostExecutor : public Executor {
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
  [[nodiscard]] std::uint64_t stream_id(Stream /*stream*/) const override { return 0; }

  /// It always maps all `bytes`, since pages that are never touched cost nothing.
  std::span<std::byte> allocate(std::uint64_t bytes, std::uint64_t /*parts*/) override {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory != MAP_FAILED) arena_ = {static_cast<std::byte*>(memory), bytes};
    return arena_;
  }

  void open(CheckHandle check) override {
    new (check.result) CheckResult{};
    toggle_clock(check);
  }

  void toggle_clock(CheckHandle check) override {
    check.result->nanoseconds = steady_ns() - check.result->nanoseconds;
  }

  void run(CheckHandle check, const Pass& pass, int field, bool only_with_snapshot) override {
    CheckResult& all = *check.result;
    if (only_with_snapshot && all.snapshot_epoch == 0) return;
    const DefaultFloatModes modes;
    const bool is_whole = field >= CheckResult::kDigests && field != CheckResult::kNone;
    PassResult result = is_whole ? all.pass(field) : PassResult{};
    std::visit(
        [&](const auto& typed) {
          for (std::uint64_t unit = 0, end = typed.units(); unit < end; ++unit)
            typed.run(unit, OneLane{}, result);
        },
        pass);
    if (is_whole) all.passes[field - CheckResult::kDigests] = result;
    if (field < CheckResult::kDigests) all.digests[field] += result.sum;
  }

  void claim_snapshot(CheckHandle check, std::uint64_t epoch) override {
    if (check.result->has_mismatch() && epoch > claimed_epoch_)
      check.result->snapshot_epoch = claimed_epoch_ = epoch;
  }

  void publish(CheckHandle check, SharedState& shared) override {
    toggle_clock(check);
    shared.inbox.post(check.number, *check.result);
  }

  void download(const void* from, void* to, std::uint64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

 private:
  std::span<std::byte> arena_;
  std::uint64_t claimed_epoch_ = 0;
};

}  // namespace sdcwatch::detail
