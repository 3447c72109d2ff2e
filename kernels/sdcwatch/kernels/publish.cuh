#pragma once

// Turns a tensor's raw sums into its summary and its record, and hands them over.

#include <sdcwatch/kernels/launch.cuh>
#include <sdcwatch/kernels/warp.cuh>

namespace sdcwatch::detail {

/// Completes a record with what only the GPU knows: the step and launch of a graph, the time, and a
/// factor in device memory.
__device__ inline void label_record(const ScanLaunch& launch, const ScanItem& item,
                                    Record& record) {
  Label& label = record.label = item.label;
  if (launch.table != nullptr) {
    label.sequence = launch.first.sequence;
    label.order += launch.first.order;
  }
  label.step = launch.step_of(item);
  if (launch.replays != nullptr) {
    label.graph_launch = *launch.replays;
    label.flags |= kInGraph;
  }
  record.time_ns = device_ns();
  const Dtype factor_type = label.kind == Kind::kGradient ? Dtype::kFloat32 : item.tensor.dtype;
  record.factor =
      item.device_factor == nullptr ? item.factor : value_at(item.device_factor, factor_type);
}

/// Notes the step of a NaN or an Inf, for the kernel that backs up the weights. Inf in an
/// activation does not count, since it may be a mask's.
__device__ inline void note_non_finite(const Record& record, ScanNotes& notes) {
  const Label& label = record.label;
  const Totals& totals = record.result.totals;
  if ((!is_statistic(label.kind) && label.kind != Kind::kLoss) || label.has(kScaled)) return;
  if (totals.nan_count != 0 || (totals.inf_count != 0 && label.kind != Kind::kActivation))
    on_device(notes.non_finite_step).store(label.step + 1, ::cuda::memory_order_relaxed);
}

/// All lanes of a warp call it. `record` is in shared memory, and has the raw sums of item `index`.
__device__ inline void publish(const ScanLaunch& launch, std::uint32_t index, Record& record) {
  const ScanItem& item = launch.items()[index];
  if (lane() == 0) {
    record.result.finish(launch.sample_of(item).elements, item.parts);
    extrapolate(record.result, item.tensor.count);
    if (launch.ring.claims != nullptr) {
      label_record(launch, item, record);
      note_non_finite(record, *launch.notes);
    }
  }
  __syncwarp();
  if (launch.results != nullptr) copy_by_warp(launch.results[index], record.result);
  if (launch.ring.claims != nullptr) launch.ring.push_by_warp(record);
  __syncwarp();
}

}  // namespace sdcwatch::detail
