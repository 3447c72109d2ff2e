#pragma once

#include <sys/mman.h>

#include <fstream>
#include <sdcwatch/scan/detail/host_scan.hpp>
#include <sdcwatch/verify/detail/check/executor.hpp>

namespace sdcwatch::detail {

template <class Typed>
void run_on_host(const Typed& pass, PassResult& result) {
  for (std::uint64_t unit = 0, end = pass.units(); unit < end; ++unit)
    pass.run(unit, OneLane{}, result);
}

#ifdef SDCWATCH_DETAIL_X86
/// The same, for the passes over bits that every check makes. At -O2, g++ vectorises none of their
/// loops unless it is asked to, and copying and comparing then take 6 times as long.
template <class Typed>
#ifndef __clang__
__attribute__((optimize("vect-cost-model=dynamic")))
#endif
__attribute__((target("avx2"), flatten)) void run_with_avx2(const Typed& pass, PassResult& result) {
  PassResult own = result;
  run_on_host(pass, own);
  result = own;
}
#endif

/// Runs passes on the calling thread. A result goes straight to the inbox, and not round the ring,
/// so that a mismatch is confirmed before the job's call returns.
class HostExecutor : public Executor {
 public:
  HostExecutor() = default;
  HostExecutor(const HostExecutor&) = delete;
  HostExecutor& operator=(const HostExecutor&) = delete;
  ~HostExecutor() override { HostExecutor::release_memory(); }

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

  void release_memory() noexcept override {
    if (!arena_.empty()) munmap(arena_.data(), arena_.size());
    arena_ = {};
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
        [&]<class Typed>(const Typed& typed) {
#ifdef SDCWATCH_DETAIL_X86
          if constexpr (std::same_as<Typed, DigestPass> || std::same_as<Typed, CopyPass> ||
                        std::same_as<Typed, ComparePass>) {
            if (best_isa() != Isa::kPortable) return run_with_avx2(typed, result);
          }
#endif
          run_on_host(typed, result);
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
