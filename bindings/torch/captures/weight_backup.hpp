#pragma once

// The host hears of a GPU's NaN after it has queued the update that spreads it to the weights. So
// one kernel before each update copies the weights, and does so only if a scan of that step has
// found a NaN.

#include <ATen/ops/from_blob.h>

#include "../collectives/transfers.hpp"
#include "../core/torch_monitor.hpp"

namespace sdcwatch::pytorch {

/// Its calls need the GIL.
class WeightBackup {
 public:
  /// `weights` are dense, and on the monitor's GPU. Throws if that cannot reach host memory.
  WeightBackup(std::shared_ptr<TorchMonitor> monitor, const std::vector<at::Tensor>& weights)
      : monitor_(std::move(monitor)) {
    std::vector<BackupPiece> pieces;
    std::uint64_t bytes = 0;
    for (const at::Tensor& weight : weights) {
      const Region& region = regions_.emplace_back(weight, true);
      if (!region.storage || weight.device() != monitor_->device())
        throw Error("a weight is not a dense tensor on the watched GPU");
      pieces.push_back({region.view.data, bytes, region.view.size_bytes()});
      offsets_[{region.view.data, region.view.size_bytes()}] = bytes;
      bytes += detail::ceil_div(region.view.size_bytes(), kAlignment) * kAlignment;
    }
    memory_ = open_backup(monitor_->device().index(), pieces, bytes,
                          monitor_->recorder().shared().device->non_finite_step());
  }

  /// Queues the kernel in the current stream. False, with nothing queued, if a weight has moved.
  bool guard_update() {
    if (!std::ranges::all_of(regions_, [](const Region& region) { return region.pin().defined(); }))
      return false;
    if (monitor_->is_loss_scaled()) return true;  // Overflow is routine there.
    const std::uint64_t step = monitor_->current_step();
    // A copy holds the GPU up, so a job that goes on with NaNs makes ever fewer.
    if (const auto held = memory_->held_step();
        held && *held >= free_before_ && step >= *held + pause_ && memory_.use_count() == 1) {
      free_before_ = *held + 1;
      pause_ *= 2;
    }
    monitor_->budget().note([](detail::Demand& demand) { ++demand.fixed.launches; });
    memory_->copy_if_non_finite(step, free_before_, monitor_->stream());
    return true;
  }

  /// Whether the GPU has begun to copy the weights with which `step` ran, and will keep them.
  [[nodiscard]] bool holds(std::uint64_t step) const noexcept {
    return memory_->held_step() == step && step >= free_before_;
  }

  /// The copy of a weight, as a flat tensor on the host. It is whole once the current stream has
  /// got this far, and is not overwritten while the tensor lives. Empty if the weight has moved.
  [[nodiscard]] std::optional<at::Tensor> copy_of(const at::Tensor& weight) const {
    const auto found = offsets_.find({view_of(weight).data, weight.nbytes()});
    if (found == offsets_.end()) return std::nullopt;
    return at::for_blob(memory_->data() + found->second, {weight.numel()})
        .deleter([kept = memory_](void* /*data*/) {})
        .options(at::TensorOptions(weight.dtype()))
        .target_device(c10::Device(c10::kCPU))
        .make_tensor();
  }

 private:
  static constexpr std::uint64_t kAlignment = 256;

  std::shared_ptr<TorchMonitor> monitor_;
  std::vector<Region> regions_;
  std::map<std::pair<const void*, std::uint64_t>, std::uint64_t> offsets_;
  std::shared_ptr<BackupMemory> memory_;
  std::uint64_t free_before_ = 0;
  std::uint64_t pause_ = detail::CaptureQuota::kQuietSteps;
};

}  // namespace sdcwatch::pytorch
