#pragma once

#include <unistd.h>

#include <sdcwatch/cuda/detail/workspaces.cuh>
#include <sdcwatch/kernels/pass.cuh>
#include <sdcwatch/verify/detail/check/executor.hpp>

namespace sdcwatch::detail {

/// Its memory stays until the process ends, since freeing it would wait for the whole GPU. The next
/// executor takes over its arena.
class GpuExecutor final : public Executor {
 public:
  explicit GpuExecutor(int device) : device_(device) {
    const SetUp set_up(device);
    memory_ = new Memory{device, set_up.array<CheckResult>(kBoards),
                         set_up.array<unsigned long long>(1), Mapped<PublishedBoard>(kBoards)};
    memory_->previous = last();
    while (!last().compare_exchange_weak(memory_->previous, memory_)) {
    }

    cudaDeviceProp properties{};
    checked("query the GPU", [&] { return cudaGetDeviceProperties(&properties, device); });
    max_blocks_ = 8 * static_cast<std::uint64_t>(properties.multiProcessorCount);
    platform_ = mix(hash_text(properties.name), properties.multiProcessorCount);
    // Loading a kernel at its first launch would wait for the GPU, which may be in a collective.
    load(board_kernel<>);
    [&]<class... Passes>(std::variant<Passes...>* /*all*/) {
      (load(pass_kernel<Passes>), ...);
    }(static_cast<Pass*>(nullptr));
  }

  GpuExecutor(const GpuExecutor&) = delete;
  GpuExecutor& operator=(const GpuExecutor&) = delete;
  ~GpuExecutor() override {
    if (getpid() != process_) return;  // A forked child lacks the mapped pages.
    for (std::uint64_t back = 0; back < std::min(opened_, kBoards); ++back) {
      if (published({opened_ - back}) == nullptr) return;
    }
    memory_->is_spare = true;
  }

  [[nodiscard]] std::uint64_t platform() const override { return platform_; }
  [[nodiscard]] bool is_on_gpu() const noexcept override { return true; }

  [[nodiscard]] bool is_capturing_graph(Stream stream) const override {
    const DeviceGuard guard(device_);
    return GraphCapture(stream).active;
  }

  [[nodiscard]] std::uint64_t lane_of(Stream stream) const override {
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
      if (is_lost_to_reset(earlier->boards.get(), earlier->published.on_host())) {
        ++gpu_resets;
        break;  // So were all before it.
      }
      if (!earlier->is_spare.exchange(false) || earlier->arena.empty()) continue;
      memory_->arena = earlier->arena;
      return memory_->arena.first(std::min<std::size_t>(bytes, earlier->arena.size()));
    }
    std::size_t free = 0;
    std::size_t total = 0;
    checked("query the GPU's memory", [&] { return cudaMemGetInfo(&free, &total); });
    const std::uint64_t size = std::min<std::uint64_t>(bytes, free / parts);
    if (size < std::min(bytes, kLeastArenaBytes)) return {};
    std::byte* arena = nullptr;
    try {
      checked("allocate GPU memory", [&] { return cudaMalloc(&arena, size); });
    } catch (const Error&) {
      return {};
    }
    return memory_->arena = {arena, size};
  }

  void open(CheckHandle bench) override {
    opened_ = bench.number;
    act(bench, BoardLaunch::kOpen);
  }
  void toggle_clock(CheckHandle bench) override { act(bench, BoardLaunch::kToggleClock); }
  void claim_vault(CheckHandle bench, std::uint64_t tenancy) override {
    act(bench, BoardLaunch::kClaimVault, tenancy);
  }
  void publish(CheckHandle bench) override { act(bench, BoardLaunch::kPublish, bench.number); }

  void run(CheckHandle bench, const Pass& pass, int field, bool only_if_saving) override {
    std::visit(
        [&]<class Typed>(Typed typed) {
          const std::uint64_t blocks =
              std::min(max_blocks_, ceil_div(typed.units(), kPassThreads / WarpLanes::kCount));
          CheckResult* board = board_of(bench);
          void* arguments[] = {&typed, static_cast<void*>(&board), &field, &only_if_saving};
          if (blocks != 0)
            launch(pass_kernel<Typed>, blocks, kPassThreads, arguments, bench.stream);
        },
        pass);
  }

  [[nodiscard]] const CheckResult* published(CheckHandle bench) const override {
    PublishedBoard& slot = memory_->published.on_host()[bench.number % kBoards];
    const bool whole = std::atomic_ref(slot.number).load(std::memory_order_acquire) == bench.number;
    return whole ? &slot.board : nullptr;
  }

  void download(const void* from, void* to, std::uint64_t bytes) override {
    SetUp(device_).download(from, to, bytes);
  }

 private:
  static constexpr std::uint64_t kLeastArenaBytes = 16 << 20;

  struct Memory {
    int device;
    SetUp::Array<CheckResult> boards;
    SetUp::Array<unsigned long long> tenancy;
    Mapped<PublishedBoard> published;
    std::span<std::byte> arena{};
    std::atomic<bool> is_spare = false;  ///< Its executor is gone, and none of its work is queued.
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
  void launch(Kernel* kernel, std::uint64_t blocks, unsigned threads, void** arguments,
              Stream stream) const {
    const DeviceGuard guard(device_);
    launch_kernel("launch a kernel for verifying", kernel, blocks, threads, arguments, stream);
  }

  [[nodiscard]] CheckResult* board_of(CheckHandle bench) const noexcept {
    return memory_->boards.get() + bench.number % kBoards;
  }

  void act(CheckHandle bench, BoardLaunch::Action action, std::uint64_t value = 0) const {
    BoardLaunch order{action, board_of(bench), value, memory_->tenancy.get(),
                      memory_->published.on_device() + bench.number % kBoards};
    void* arguments[] = {&order};
    launch(board_kernel<>, 1, 1, arguments, bench.stream);
  }

  int device_;
  pid_t process_ = getpid();
  Memory* memory_ = nullptr;
  std::uint64_t max_blocks_ = 0;
  std::uint64_t platform_ = 0;
  std::uint64_t opened_ = 0;
};

}  // namespace sdcwatch::detail
