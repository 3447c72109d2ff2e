#pragma once

// The FLOPs and bytes of a call, from the shapes of its tensors.

#include "call_window.hpp"
#include "job_memory.hpp"

namespace sdcwatch::pytorch {

/// Adds up the tensors that a call touches on the watched device.
class TouchedBytes {
 public:
  static constexpr int kAllocated = -1;

  explicit TouchedBytes(c10::Device device) noexcept : device_(device) {}

  /// `copies` is how many of it a check holds in its scratch memory, or `kAllocated`.
  void add(const at::Tensor& tensor, int copies) {
    // A subclass or a tracer's stand-in may have symbolic sizes, or answer in Python.
    if (!tensor.defined() || tensor.key_set().has(c10::DispatchKey::Python) ||
        tensor.layout() != at::kStrided || tensor.is_nested())
      return;
    if (tensor.device() != device_) {
      is_transfer_ = is_transfer_ || tensor.dim() != 0;
      return;
    }
    const auto bytes = static_cast<double>(tensor.numel() * tensor.element_size());
    all_ += bytes;
    copies == kAllocated ? allocated_ += bytes : in_a_check_ += copies * bytes;
  }

  /// `scratch_bytes` is the most memory that a check may take, and `portion` how much of the call
  /// it covers.
  [[nodiscard]] detail::CallWork work(double flops, double scratch_bytes,
                                      double portion = 1) const {
    if (is_transfer_) return {{1}, 1, Obstacle::kArguments};
    return {{1, flops, all_},
            portion,
            portion * in_a_check_ > scratch_bytes ||
                    !may_allocate(device_, portion * allocated_, scratch_bytes)
                ? Obstacle::kMemory
                : Obstacle::kNone};
  }

 private:
  c10::Device device_;
  double all_ = 0;
  double in_a_check_ = 0;
  double allocated_ = 0;
  bool is_transfer_ = false;
};

/// Measures one call of an op. It is shown the arguments before the op runs, and the results after.
class OpMeasure {
 public:
  OpMeasure(const c10::FunctionSchema& schema, const OpTraits& traits, c10::Device device,
            double scratch_bytes, c10::ArrayRef<c10::IValue> arguments)
      : schema_(schema), traits_(traits), scratch_bytes_(scratch_bytes), bytes_(device) {
    for (std::size_t i = 0, tensors = 0; i < arguments.size(); ++i) {
      const c10::IValue& value = arguments[i];
      const c10::Argument& declared = schema.arguments()[i];
      const int copies = traits.is_gemm() && declared.is_out() ? 1
                         : is_written(schema, declared)        ? 2
                                                               : 0;
      add(value, copies);
      if (arithmetic() == MajorOp::kNegligible) continue;
      if (value.isTensor() && tensors < std::size(first_))
        first_[tensors++] = Shape(value.toTensor());
      if (declared.name() == "transposed") is_transposed_ = value.toBool();
      if (value.isInt() && contains_any(declared.name(), {"max_k", "max_seqlen_k"}))
        longest_ = static_cast<double>(value.toInt());
    }
    portion_ = portion_of(arguments);
  }

  detail::CallWork finish(c10::ArrayRef<c10::IValue> results) {
    for (std::size_t i = 0; i < results.size(); ++i)
      add(results[i], schema_.returns()[i].alias_info() == nullptr ? TouchedBytes::kAllocated : 0);
    const bool has_tensor = !results.empty() && results[0].isTensor();
    detail::CallWork call = bytes_.work(flops(has_tensor ? Shape(results[0].toTensor()) : Shape()),
                                        scratch_bytes_, portion_);
    if (traits_.has_hidden_state) call.obstacle = Obstacle::kHiddenState;
    return call;
  }

 private:
  struct Shape {
    double elements = 0;
    double element_bytes = 0;
    double leading[2] = {1, 1};
    double rows = 1;
    double columns = 1;
    bool is_packed = false;  ///< Sequences of several lengths, one after the other.

    Shape() = default;
    explicit Shape(const at::Tensor& tensor) {
      if (!is_readable(tensor) || tensor.dim() < 2 || tensor.numel() == 0) return;
      const auto size = [&](int d) { return static_cast<double>(tensor.size(d)); };
      elements = static_cast<double>(tensor.numel());
      element_bytes = static_cast<double>(tensor.itemsize());
      leading[0] = size(0);
      leading[1] = size(1);
      rows = size(-2);
      columns = size(-1);
      is_packed = tensor.dim() == 3;
    }
  };

  [[nodiscard]] MajorOp::Arithmetic arithmetic() const noexcept {
    return traits_.major != nullptr ? traits_.major->arithmetic : MajorOp::kNegligible;
  }

  /// How much of the call a check covers, on average.
  [[nodiscard]] double portion_of(c10::ArrayRef<c10::IValue> arguments) const {
    const auto of_window = [&](c10::ArrayRef<c10::IValue> parts) {
      const auto window = CallWindow::of(schema_, traits_, parts, scratch_bytes_, 0);
      return window ? window->portion() : 1;
    };
    if (!traits_.is_by_members || !arguments[0].isTensorList()) return of_window(arguments);
    const auto list = arguments[0].toListRef();
    double all = 0;
    double checked = 0;
    for (std::size_t i = 0; i < list.size(); ++i) {
      const at::Tensor& member = list[i].toTensor();
      const double bytes = is_plain(member) ? static_cast<double>(member.nbytes()) : 0;
      std::vector<c10::IValue> parts;
      if (16 * bytes > scratch_bytes_) parts = arguments.vec();
      all += bytes;
      checked +=
          bytes * (!parts.empty() && keep_member(parts, list.size(), i) ? of_window(parts) : 1);
    }
    return all == 0 ? 1 : checked / all / static_cast<double>(list.size());
  }

  void add(const c10::IValue& value, int copies) {
    if (value.isTensor()) bytes_.add(value.toTensor(), copies);
    if (!value.isList()) return;
    for (const c10::IValue& member : value.toListRef()) {
      if (member.isTensor()) bytes_.add(member.toTensor(), copies);
    }
  }

  /// How many keys a query meets. The ops under `scaled_dot_product_attention` put them before the
  /// heads, apart from cuDNN's.
  [[nodiscard]] double keys() const {
    const Shape& key = first_[2];
    if (key.is_packed && longest_ != 0) return longest_;
    return contains_any(schema_.name(), {"scaled_dot", "cudnn"}) ? key.rows : key.leading[1];
  }

  [[nodiscard]] double flops(const Shape& out) const {
    const Shape& left = first_[arithmetic() == MajorOp::kMatmulAfterAddend ? 1 : 0];
    const auto product = [&](double outputs, double depth) {
      return detail::product_flops(outputs, depth, left.element_bytes);
    };
    const auto filter_of = [](const Shape& weight) { return weight.elements / weight.leading[0]; };
    switch (arithmetic()) {
      case MajorOp::kMatmul:
        return product(left.elements, first_[1].columns);
      case MajorOp::kMatmulAfterAddend:
        return product(left.elements, first_[2].columns);
      // Two products and five. The mask is taken to be causal, which halves them.
      case MajorOp::kAttends:
        return product(left.elements, keys());
      case MajorOp::kAttendsBackward:
        return 2.5 * product(left.elements, keys());
      case MajorOp::kConvolves:
        return product(is_transposed_ ? left.elements : out.elements, filter_of(first_[1]));
      case MajorOp::kConvolvesBackward:
        return 2 * product(first_[is_transposed_ ? 1 : 0].elements, filter_of(first_[2]));
      default:
        return 0;
    }
  }

  const c10::FunctionSchema& schema_;
  const OpTraits& traits_;
  double scratch_bytes_;
  TouchedBytes bytes_;
  Shape first_[3];
  double portion_ = 1;
  double longest_ = 0;
  bool is_transposed_ = false;
};

}  // namespace sdcwatch::pytorch
