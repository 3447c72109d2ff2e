#pragma once

#include <atomic>
#include <sdcwatch/monitor/detail/budget/budget.hpp>
#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::detail {

/// Adds up the work of a step's operations, from which the budget estimates how long the step is.
/// It takes no lock: threads that add at the same moment may lose a term, which an estimate can
/// bear.
class OpMeter {
 public:
  enum Class : std::uint8_t { kOther, kGemm, kOutOfReach };

  void add(Class which, const OpWork& work) noexcept {
    Sums& sums = sums_[which];
    add_to(sums.ops, work.ops);
    add_to(sums.flops, work.flops);
    add_to(sums.bytes, work.bytes);
  }

  [[nodiscard]] double ops() const noexcept { return sums_[0].ops + sums_[1].ops + sums_[2].ops; }

  /// Takes all that was added since the last call.
  std::array<OpWork, 3> take() noexcept {
    std::array<OpWork, 3> all;
    for (std::size_t i = 0; i < all.size(); ++i)
      all[i] = {sums_[i].ops.exchange(0), sums_[i].flops.exchange(0), sums_[i].bytes.exchange(0)};
    return all;
  }

 private:
  struct Sums {
    std::atomic<double> ops = 0;
    std::atomic<double> flops = 0;
    std::atomic<double> bytes = 0;
  };

  static void add_to(std::atomic<double>& sum, double term) noexcept {
    sum.store(sum.load(std::memory_order_relaxed) + term, std::memory_order_relaxed);
  }

  Sums sums_[3];
};

/// The FLOPs of a product, weighted by the size of an element: tensor cores double their speed as
/// that halves.
inline double product_flops(double outputs, double depth, double element_bytes) noexcept {
  return outputs * depth * element_bytes;
}

/// The mean work of the calls whose hooks learn their shapes only when they are due. Thread-safe in
/// the way of `OpMeter`.
class MeanWork {
 public:
  void learn(const OpCall& call) noexcept {
    double bytes = 0;
    for (const Operand& operand : call.operands())
      bytes += static_cast<double>(elements_in(operand.matrix) * size_of(operand.matrix.dtype));
    const Matrix& left = call.slots[GemmForm::kLeft].matrix;
    const double flops =
        !call.gemm
            ? 0
            : product_flops(static_cast<double>(elements_in(call.slots[GemmForm::kResult].matrix)),
                            static_cast<double>(left.columns), size_of(left.dtype));
    const double samples = samples_ = std::min(samples_ + 1, kMemory);
    flops_ = flops_ + (flops - flops_) / samples;
    bytes_ = bytes_ + (bytes - bytes_) / samples;
  }

  [[nodiscard]] OpWork of_one() const noexcept { return {1, flops_, bytes_}; }

 private:
  static constexpr double kMemory = 256;

  std::atomic<double> samples_ = 0;
  std::atomic<double> flops_ = 0;
  std::atomic<double> bytes_ = 0;
};

}  // namespace sdcwatch::detail
