#pragma once

#include <sdcwatch/cuda/detail/identity.cuh>
#include <sdcwatch/cuda/detail/launcher.cuh>
#include <sdcwatch/kernels/step.cuh>

namespace sdcwatch::detail {

/// A monitor's GPU: it scans into a ring in mapped memory.
class Gpu final : public Device {
 public:
  /// The result is never freed. Freeing waits for the whole GPU, which may be stuck in a
  /// collective, and a graph may still be replayed after its monitor is gone.
  static std::shared_ptr<Device> open(int device, std::uint64_t ring_records,
                                      std::uint64_t first_step) {
    auto* gpu = new Gpu(SetUp(device), device, checked_capacity(ring_records), first_step);
    static std::atomic<Gpu*> last = nullptr;  // Keeps them reachable, for leak checkers.
    gpu->previous_ = last.exchange(gpu);
    return {gpu, [](Device* /*kept*/) {}};
  }

  [[nodiscard]] std::string uuid() const override { return uuid_; }
  [[nodiscard]] std::string pci_address() const override { return pci_address_; }
  [[nodiscard]] std::string model() const override { return model_; }
  [[nodiscard]] RingView ring() const override {
    return {slots_.on_host(), counters_.on_host(), ring_.view.capacity};
  }

  /// The same ring, for kernels.
  [[nodiscard]] DeviceRing device_ring() const noexcept { return ring_; }

  [[nodiscard]] bool reaches(const void* data) const override {
    const DeviceGuard guard(launcher_.device());
    const cudaPointerAttributes where = locate(data);
    if (where.type == cudaMemoryTypeDevice && where.device != launcher_.device()) {
      throw Error(fmt::format("a tensor is on GPU {}, but the monitor watches GPU {}", where.device,
                              launcher_.device()));
    }
    return where.type != cudaMemoryTypeUnregistered && where.devicePointer == data;
  }

  [[nodiscard]] bool is_capturing_graph(Stream stream) const override {
    const DeviceGuard guard(launcher_.device());
    return GraphCapture(stream).active;
  }

  void scan(std::span<const Request> requests, Stream stream, Summary* copies) override {
    ScanLaunch launch = into_ring();
    launch.results = copies;
    launcher_.scan(launch, requests, stream, step_.get());
  }

  /// The list is kept for the same reasons as the GPU's own memory.
  const DeviceList* upload(std::span<const Request> requests) override {
    auto table = std::make_unique<ItemTable>(launcher_.upload(requests));
    const std::lock_guard lock(mutex_);
    return tables_.emplace_back(std::move(table)).get();
  }

  void scan(const DeviceList& list, const Label& first, Stream stream) override {
    ScanLaunch launch = into_ring();
    launch.first = first;
    launcher_.scan(launch, static_cast<const ItemTable&>(list), stream, step_.get());
  }

  void end_step(std::uint64_t step, Stream stream) override {
    const DeviceGuard guard(launcher_.device());
    const GraphCapture capture(stream);
    if (capture.active) counts_steps_ = true;
    const auto launch = [&](const Workspace& workspace) {
      StepLaunch mark{ring_, workspace,      notes_.get(),  step_.get(),
                      step,  !counts_steps_, capture.active};
      void* arguments[] = {&mark};
      launch_kernel("end the step", step_kernel<>, 1, kTileLanes, arguments, stream);
    };
    if (capture.active) return launch({});
    launcher_.workspaces().lend(stream, capture, launch);
  }

  [[nodiscard]] const std::uint64_t* non_finite_step() const noexcept override {
    return &notes_.get()->non_finite_step;
  }

  [[nodiscard]] bool counts_steps() const noexcept override { return counts_steps_; }
  [[nodiscard]] bool has_graphs() const noexcept override { return launcher_.has_captured(); }
  [[nodiscard]] bool was_reset() const override {
    const DeviceGuard guard(launcher_.device());
    return is_lost_to_reset(step_.get(), counters_.on_host());
  }
  [[nodiscard]] std::uint64_t unfinished() const noexcept override {
    return launcher_.workspaces().unfinished();
  }

 private:
  Gpu(const SetUp& set_up, int device, std::uint64_t capacity, std::uint64_t first_step)
      : launcher_(set_up, device),
        slots_(capacity),
        counters_(1),
        claims_(set_up.array<RingClaims>(1)),
        notes_(set_up.array<ScanNotes>(1)),
        step_(set_up.array(1, &first_step)),
        ring_{{slots_.on_device(), counters_.on_device(), capacity}, claims_.get()} {
    cudaFuncAttributes attributes{};
    checked("load the step kernel",
            [&] { return cudaFuncGetAttributes(&attributes, step_kernel<>); });
    cudaDeviceProp properties{};
    checked("query the GPU", [&] { return cudaGetDeviceProperties(&properties, device); });
    uuid_ = uuid_of(properties);
    model_ = properties.name;
    pci_address_ = fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID,
                               properties.pciBusID, properties.pciDeviceID);
  }

  [[nodiscard]] ScanLaunch into_ring() const noexcept {
    ScanLaunch launch{};
    launch.ring = ring_;
    launch.notes = notes_.get();
    launch.step = counts_steps_ ? step_.get() : nullptr;
    return launch;
  }

  Launcher launcher_;
  Mapped<Slot> slots_;
  Mapped<RingCounters> counters_;
  SetUp::Array<RingClaims> claims_;
  SetUp::Array<ScanNotes> notes_;
  SetUp::Array<std::uint64_t> step_;
  DeviceRing ring_;
  std::atomic<bool> counts_steps_ = false;
  std::string uuid_;
  std::string pci_address_;
  std::string model_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<ItemTable>> tables_;
  Gpu* previous_ = nullptr;
};

}  // namespace sdcwatch::detail
