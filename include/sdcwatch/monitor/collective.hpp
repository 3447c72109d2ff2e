#pragma once

#include <cstdint>
#include <optional>
#include <sdcwatch/error.hpp>
#include <sdcwatch/ring/record.hpp>

namespace sdcwatch {

namespace detail {
class CollectiveRecorder;
class TensorRecorder;
}  // namespace detail

/// Ranks that communicate, or that do the same work. It belongs to the monitor that made it.
/// The default is all the ranks of the job.
class Group {
 public:
  Group() = default;

 private:
  friend class detail::CollectiveRecorder;
  friend class detail::TensorRecorder;
  Group(std::uint64_t run, std::uint16_t index) noexcept : run_(run), index_(index) {}

  /// The group's index in the monitor with this `Identity::run`. Throws for another monitor.
  [[nodiscard]] std::uint16_t index_in(std::uint64_t run) const {
    if (index_ != 0 && run_ != run) throw ConfigError("the group is another monitor's");
    return index_;
  }

  std::uint64_t run_ = 0;  ///< Identifies the monitor that made it.
  std::uint16_t index_ = 0;
};

/// One call of a collective, described as NCCL describes it.
struct Collective {
  Operation operation = Operation::kAllReduce;
  const void* input = nullptr;
  const void* output = nullptr;
  /// In elements, and per rank for all-gather, reduce-scatter, all-to-all, gather and scatter.
  std::uint64_t count = 0;
  Dtype dtype = Dtype::kFloat32;
  Group group{};
  /// The root, or the other end of a send or receive, as a position in the group.
  int peer = 0;
  Reduction reduction = Reduction::kSum;
  /// This rank's multiplier in a pre-multiplied sum.
  double factor = 1;
};

/// A collective that `Monitor::before` has seen. Hand it to `Monitor::after`.
class PendingCollective {
 public:
  PendingCollective() = default;

 private:
  friend class detail::CollectiveRecorder;

  Collective call_;
  detail::Label label_{};
  const void* device_factor_ = nullptr;
  std::optional<bool> on_device_;  ///< Empty if the buffers' addresses must tell.
  std::uint32_t size_ = 0;
  std::uint32_t member_ = 0;
  bool sampled_ = false;
  bool is_barrier_ = false;
};

}  // namespace sdcwatch
