#pragma once

// A unit that is always wrong for certain data passes a plain repeat. An op that treats each row
// alike and apart can be run with its rows moved, which sends each to other threads.

#include <ATen/Parallel.h>

#include "call_window.hpp"

namespace sdcwatch::pytorch {

/// The rows of one call: all of its first tensor's dimensions but the last.
class MovedRows {
 public:
  /// Empty unless every row is known to take the same path through the kernel, wherever it lies.
  static std::optional<MovedRows> of(const c10::FunctionSchema& schema, const OpTraits& traits,
                                     c10::ArrayRef<c10::IValue> arguments) {
    if (!works_by_rows(schema, traits, arguments)) return std::nullopt;
    const at::Tensor& first = arguments[0].toTensor();
    if (first.numel() == first.size(-1) || first.size(-1) % 64 != 0 || first.nbytes() > kMostBytes)
      return std::nullopt;
    // A pointwise kernel has other code for the end of a thread's or a block's part.
    if (traits.is_pointwise &&
        (first.is_cuda() ? first.numel() % 4096 != 0 : at::get_num_threads() > 1))
      return std::nullopt;
    return MovedRows(first.sizes().slice(0, first.dim() - 1));
  }

  /// Takes in the tensor of a slot, and gives the operand those rows if it has them. One without
  /// must be the same for all of them.
  void add(detail::OpCall& call, std::size_t slot, const at::Tensor& tensor) {
    if (!has_rows(tensor, leading_)) {
      is_possible_ = is_possible_ && !call.slots[slot].is_written() && tensor.dim() <= 1;
      return;
    }
    Matrix& m = call.slots[slot].matrix;
    const auto rows = static_cast<std::uint64_t>(c10::multiply_integers(leading_));
    m = {m.data, m.dtype, rows, detail::elements_in(m) / rows};
    slots_ |= detail::OperandSet{1} << slot;
  }

  /// For `OpCall::by_rows`, once all operands are in.
  [[nodiscard]] detail::OperandSet slots() const noexcept { return is_possible_ ? slots_ : 0; }

 private:
  /// Moving the rows takes a copy of each input, and a larger call should rather be repeated.
  static constexpr std::size_t kMostBytes = 128 << 20;

  explicit MovedRows(at::IntArrayRef leading) : leading_(leading) {}

  at::DimVector leading_;
  detail::OperandSet slots_ = 0;
  bool is_possible_ = true;
};

}  // namespace sdcwatch::pytorch
