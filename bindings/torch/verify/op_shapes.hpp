#pragma once

// The FLOPs and bytes of an op, from the shapes of its tensors. Every checked op passes through
// here, so it allocates nothing.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <sdcwatch/verify/detail/op/op_meter.hpp>

#include "op_registry.hpp"

namespace sdcwatch::pytorch {

/// Gathers the shapes of one call. It is shown the arguments before the op runs, and the first
/// result after.
class OpShapes {
 public:
  [[gnu::flatten]] void add(const at::Tensor& tensor) {
    if (!has_shape(tensor)) return;
    const Shape shape(tensor);
    read_ += shape.bytes();
    if (tensors_ < std::size(first_)) first_[tensors_++] = shape;
  }

  /// The lists of an optimizer's op have members of the same sizes.
  void add(at::TensorList list) { add_list(list, std::identity()); }

  void add(bool flag) noexcept {
    if (!first_flag_) first_flag_ = flag;
  }

  void add_boxed(const c10::IValue& value) {
    if (value.isTensor()) add(value.toTensor());
    if (value.isBool()) add(value.toBool());
    if (value.isTensorList())
      add_list(value.toListRef(),
               [](const c10::IValue& member) -> auto& { return member.toTensor(); });
  }

  template <class Other>
  void add(const Other& /*argument*/) noexcept {}

  /// Adds the call's work to `meter`. `scratch_bytes` is the most memory that a check may take.
  [[gnu::flatten]] void charge(const CheckedOp& op, const at::Tensor* result, double scratch_bytes,
                               detail::OpMeter& meter) const {
    const Shape out = result != nullptr && has_shape(*result) ? Shape(*result) : Shape();
    const Shape& left = first_[op.arithmetic == CheckedOp::kMatmulAfterAddend ? 1 : 0];
    detail::OpWork work{1, flops(op.arithmetic, left, out), read_ + out.bytes()};
    if (op.category == CheckedOp::kList && members_ > 1) {  // A check takes one member.
      meter.add(detail::OpMeter::kOutOfReach, {0, 0, work.bytes - work.bytes / members_});
      work.bytes /= members_;
    }
    const double needed = op.is_gemm() ? left.bytes() + out.bytes() : out.bytes();
    meter.add(op.category >= CheckedOp::kOutOfReach || needed > scratch_bytes
                  ? detail::OpMeter::kOutOfReach
              : op.is_gemm() ? detail::OpMeter::kGemm
                             : detail::OpMeter::kOther,
              work);
  }

 private:
  /// Floats, since clearing three larger ones took a fifth of an op's time in the hook.
  struct Shape {
    float elements = 0;
    float element_bytes = 0;
    float leading = 1;
    float rows = 1;
    float columns = 1;

    Shape() = default;
    explicit Shape(const at::Tensor& tensor)
        : elements(static_cast<float>(tensor.numel())),
          element_bytes(static_cast<float>(tensor.itemsize())) {
      const at::IntArrayRef sizes = tensor.sizes();
      if (sizes.size() < 2 || elements == 0) return;
      leading = static_cast<float>(sizes.front());
      rows = static_cast<float>(sizes[sizes.size() - 2]);
      columns = static_cast<float>(sizes.back());
    }

    [[nodiscard]] double bytes() const noexcept { return double{elements} * element_bytes; }
  };

  /// A subclass or a tracer's stand-in may have symbolic sizes, or answer in Python.
  static bool has_shape(const at::Tensor& tensor) noexcept {
    return tensor.defined() && !tensor.key_set().has(c10::DispatchKey::Python);
  }

  template <class List, class TensorOf>
  void add_list(const List& list, TensorOf&& tensor_of) {
    if (list.empty()) return;
    if (members_ == 0) {
      members_ = static_cast<double>(list.size());
      for (const auto& member : list) {
        const at::Tensor& tensor = tensor_of(member);
        if (has_shape(tensor))
          list_bytes_ += static_cast<double>(tensor.numel() * tensor.element_size());
      }
    }
    const at::Tensor& first = tensor_of(list[0]);
    if (has_shape(first) && first.dim() != 0) read_ += list_bytes_;  // Not the counts of steps.
  }

  [[nodiscard]] double flops(CheckedOp::Arithmetic arithmetic, const Shape& left,
                             const Shape& out) const noexcept {
    const auto product = [&](double outputs, double depth) {
      return detail::product_flops(outputs, depth, left.element_bytes);
    };
    const auto filter_of = [](const Shape& weight) { return weight.elements / weight.leading; };
    const bool is_transposed = first_flag_.value_or(false);
    switch (arithmetic) {
      case CheckedOp::kMatmul:
        return product(left.elements, first_[1].columns);
      case CheckedOp::kMatmulAfterAddend:
        return product(left.elements, first_[2].columns);
      // Two products and five. The mask is taken to be causal, which halves them.
      case CheckedOp::kAttends:
        return product(left.elements, first_[2].rows);
      case CheckedOp::kAttendsBackward:
        return 2.5 * product(left.elements, first_[2].rows);
      case CheckedOp::kConvolves:
        return product(is_transposed ? left.elements : out.elements, filter_of(first_[1]));
      case CheckedOp::kConvolvesBackward:
        return 2 * product(first_[is_transposed ? 1 : 0].elements, filter_of(first_[2]));
      default:
        return 0;
    }
  }

  Shape first_[3];
  std::size_t tensors_ = 0;
  double read_ = 0;
  double members_ = 0;
  double list_bytes_ = 0;
  std::optional<bool> first_flag_;
};

}  // namespace sdcwatch::pytorch
