#pragma once

// Turns counts of launches, bytes and FLOPs into time. It reads no clock and asks no driver, so
// ranks that do the same work get the same figures. docs/budget.md gives the method.

#include <algorithm>
#include <cstdint>

namespace sdcwatch::detail {

/// The summed work of some of the job's operations.
struct OpWork {
  double ops = 0;
  double flops = 0;  ///< Weighted as if all were of 16-bit elements.
  double bytes = 0;  ///< Read and written.

  OpWork& operator+=(const OpWork& more) noexcept {
    ops += more.ops;
    flops += more.flops;
    bytes += more.bytes;
    return *this;
  }
  [[nodiscard]] OpWork operator*(double times) const noexcept {
    return {ops * times, flops * times, bytes * times};
  }
};

/// The FLOPs of a product, weighted by the size of an element: tensor cores double their speed as
/// that halves.
inline double product_flops(double outputs, double depth, double element_bytes) noexcept {
  return outputs * depth * element_bytes;
}

/// The summed work of some scans.
struct ScanWork {
  double launches = 0;
  double tensors = 0;
  double bytes = 0;

  ScanWork& operator+=(const ScanWork& more) noexcept {
    launches += more.launches;
    tensors += more.tensors;
    bytes += more.bytes;
    return *this;
  }
};

/// The speeds of a nominal machine. All times are in nanoseconds.
struct CostModel {
  bool is_gpu;  ///< Then the host works beside the device.
  double launch_ns;
  double tensor_ns;  ///< For each scanned tensor, whatever its size.
  double check_ns;   ///< For each verified operation, whatever its size.
  double bytes_per_ns;
  double check_bytes_per_ns;  ///< A check's own passes over the operands.
  double flops_per_ns;
  double least_step_ns;  ///< A shorter step gets the budget of one this long.

  /// The host's time for an operation that autograd records, forward and backward.
  static constexpr double kAutogradNodeNs = 16'000;

  /// An H100. A check takes about 18 launches, with its part of the known answers.
  static constexpr CostModel gpu() noexcept {
    return {true, 5'000, 100, 90'000, 3'000, 3'000, 400'000, 30e6};
  }
  /// One core.
  static constexpr CostModel cpu() noexcept {
    return {false, 0, 1'500, 150'000, 10, 5, 200, 200e6};
  }

  /// Of calls that are alike. A GPU overlaps their launches, their arithmetic and their reads.
  [[nodiscard]] double time_of(const OpWork& work) const noexcept {
    const double arithmetic = work.flops / flops_per_ns;
    const double memory = work.bytes / bytes_per_ns;
    return is_gpu ? std::max({work.ops * launch_ns, arithmetic, memory}) : arithmetic + memory;
  }

  [[nodiscard]] double time_of(const ScanWork& work) const noexcept {
    return work.launches * launch_ns + work.tensors * tensor_ns + work.bytes / bytes_per_ns;
  }

  /// Verifying each call once. Besides the second run, a check digests the inputs and compares the
  /// results, and copies what is updated twice. That of a GEMM also copies a factor, and every
  /// fourth is followed by a known answer.
  [[nodiscard]] double time_to_verify(const OpWork& work, bool are_gemms) const noexcept {
    return work.ops * check_ns + (are_gemms ? 1.25 : 1) * work.flops / flops_per_ns +
           (are_gemms ? 4 : 3.5) * work.bytes / check_bytes_per_ns;
  }

  /// What a CUDA graph adds to that: a tap copies each operand once, and it and the disabled ones
  /// beside it are taken to cost as much as a check's launches.
  [[nodiscard]] double time_to_tap(const OpWork& work) const noexcept {
    return work.ops * check_ns + 2 * work.bytes / check_bytes_per_ns;
  }
};

}  // namespace sdcwatch::detail
