#pragma once

#include <sdcwatch/cuda/detail/gpu.cuh>
#include <sdcwatch/cuda/detail/gpu_graphs.cuh>
#include <sdcwatch/cuda/detail/green_sets.cuh>
#include <sdcwatch/kernels/pass.cuh>
#include <sdcwatch/verify/detail/check/executor.hpp>

namespace sdcwatch::detail {

/// Runs a check's passes as kernels, and publishes its result on the ring of the monitor's `Gpu`.
///
/// Its memory stays until the process ends, since freeing it would wait for the whole GPU. The next
/// executor takes over its arena and its taps' memory.
class GpuExecutor final : public Executor {
 public:
  explicit GpuExecutor(int device) : device_(device), graphs_(device) {
    const SetUp set_up(device);
    memory_ = new Memory{device, set_up.array<unsigned long long>(1), Mapped<std::uint64_t>(1)};
    memory_->previous = last();
    while (!last().compare_exchange_weak(memory_->previous, memory_)) {
    }

    cudaDeviceProp properties{};
    checked("query the GPU", [&] { return cudaGetDeviceProperties(&properties, device); });
    platform_ = mix(hash_text(properties.name), properties.multiProcessorCount);
    // Loading a kernel at its first launch would wait for the GPU, which may be in a collective.
    load(check_kernel<>);
    load(sm_ids_kernel<kMostSms>);
    [&]<class... Passes>(std::variant<Passes...>* /*all*/) {
      (load(pass_kernel<Passes>), ...);
      resident_blocks_ = {blocks_per_sm(pass_kernel<Passes>) * properties.multiProcessorCount...};
    }(static_cast<Pass*>(nullptr));
  }

  [[nodiscard]] std::uint64_t platform() const override { return platform_; }
  [[nodiscard]] bool is_on_gpu() const noexcept override { return true; }

  [[nodiscard]] bool is_capturing_graph(Stream stream) const override {
    const DeviceGuard guard(device_);
    return GraphCapture(stream).active;
  }

  [[nodiscard]] GraphDriver* graphs() noexcept override { return &graphs_; }

  [[nodiscard]] std::unique_ptr<SmSets> split(unsigned least_sms) const override {
    return split_gpu(device_, least_sms);
  }

  [[nodiscard]] std::uint64_t stream_id(Stream stream) const override {
    const DeviceGuard guard(device_);
    unsigned long long id = 0;
    checked("query the stream", [&] { return cudaStreamGetId(stream, &id); });
    return id;
  }

  void on_own_device(const std::function<void()>& work) const override {
    const DeviceGuard guard(device_);
    work();
  }

  std::span<std::byte> allocate(std::uint64_t bytes, std::uint64_t parts) override {
    const SetUp set_up(device_);
    for (Memory* earlier = last(); earlier != nullptr; earlier = earlier->previous) {
      if (earlier->device != device_) continue;
      if (is_lost_to_reset(earlier->claimed_epoch.get(), earlier->canary.on_host())) {
        ++gpu_resets;
        break;  // So were all before it.
      }
      if (!earlier->is_spare.exchange(false)) continue;
      if (!graphs_.taps()) graphs_.taps().swap(earlier->taps);
      if (earlier->arena.empty()) continue;
      memory_->arena = std::exchange(earlier->arena, {});
      return memory_->arena.first(std::min<std::size_t>(bytes, memory_->arena.size()));
    }
    return memory_->arena = set_up.spare_memory(bytes, parts);
  }

  void release_memory() noexcept override {
    if (std::exchange(is_released_, true)) return;
    if (const auto taps = std::exchange(graphs_.taps(), {}); taps && !taps->empty())
      memory_->taps = taps;
    memory_->is_spare = true;
  }

  void free_arena() override { SetUp(device_).free_idle(std::exchange(memory_->arena, {})); }

  void open(CheckHandle check) override { act(check, CheckLaunch::kOpen); }
  void toggle_clock(CheckHandle check) override { act(check, CheckLaunch::kToggleClock); }
  void claim_snapshot(CheckHandle check, std::uint64_t epoch) override {
    act(check, CheckLaunch::kClaimSnapshot, epoch);
  }
  void publish(CheckHandle check, SharedState& shared) override {
    act(check, CheckLaunch::kPublish, check.number,
        static_cast<Gpu&>(*shared.device).device_ring());
  }

  void run(CheckHandle check, const Pass& pass, int field, bool only_with_snapshot) override {
    std::visit(
        [&]<class Typed>(Typed typed) {
          std::uint64_t threads = kPassThreads;
          std::uint64_t blocks = typed.units();
          if constexpr (LongSums<Typed>) {
            const std::uint64_t warps = ceil_div(typed.terms(), kTermsPerLane * WarpLanes::kCount);
            threads = std::clamp<std::uint64_t>(warps * WarpLanes::kCount, WarpLanes::kCount,
                                                BlockLanes::kMost);
          } else {
            blocks = std::min(resident_blocks_[pass.index()],
                              ceil_div(blocks, threads / WarpLanes::kCount));
          }
          void* arguments[] = {&typed, static_cast<void*>(&check.result), &field,
                               &only_with_snapshot};
          if (blocks != 0)
            launch(pass_kernel<Typed>, blocks, static_cast<unsigned>(threads), arguments,
                   check.stream);
        },
        pass);
  }

  void download(const void* from, void* to, std::uint64_t bytes) override {
    SetUp(device_).download(from, to, bytes);
  }

 private:
  static constexpr std::uint64_t kTermsPerLane = 4;

  /// What outlives an executor, in a list of all that the process has made.
  struct Memory {
    int device;
    SetUp::Array<unsigned long long> claimed_epoch;
    Mapped<std::uint64_t> canary;  ///< A reset of the GPU unmaps it.
    std::span<std::byte> arena{};
    std::optional<std::span<std::byte>> taps{};
    std::atomic<bool> is_spare = false;  ///< Its executor has released it.
    Memory* previous = nullptr;
  };

  static std::atomic<Memory*>& last() noexcept {
    static std::atomic<Memory*> memory = nullptr;
    return memory;
  }

  template <class Kernel>
  static void load(Kernel* kernel) {
    cudaFuncAttributes attributes{};
    checked("load a kernel for verifying",
            [&] { return cudaFuncGetAttributes(&attributes, kernel); });
  }

  template <class Kernel>
  static std::uint64_t blocks_per_sm(Kernel* kernel) {
    int blocks = 0;
    checked("query the GPU", [&] {
      return cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kPassThreads, 0);
    });
    return static_cast<std::uint64_t>(std::max(blocks, 1));
  }

  template <class Kernel>
  void launch(Kernel* kernel, std::uint64_t blocks, unsigned threads, void** arguments,
              Stream stream) const {
    const DeviceGuard guard(device_);
    launch_kernel("launch a kernel for verifying", kernel, blocks, threads, arguments, stream);
  }

  void act(CheckHandle check, CheckLaunch::Action action, std::uint64_t value = 0,
           DeviceRing ring = {}) const {
    CheckLaunch order{action, check.result, value, memory_->claimed_epoch.get(), ring};
    void* arguments[] = {&order};
    launch(check_kernel<>, 1, WarpLanes::kCount, arguments, check.stream);
  }

  int device_;
  GpuGraphs graphs_;
  Memory* memory_ = nullptr;
  bool is_released_ = false;
  std::array<std::uint64_t, std::variant_size_v<Pass>> resident_blocks_{};  ///< For each pass.
  std::uint64_t platform_ = 0;
};

}  // namespace sdcwatch::detail
