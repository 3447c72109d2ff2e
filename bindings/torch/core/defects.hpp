#pragma once

#include <sdcwatch/faults/faults.hpp>

#include "gpu.hpp"
#include "tensors.hpp"

namespace sdcwatch::pytorch {

/// Has a defect strike a result, in place and in stream order. It spares what is not a dense tensor
/// of 16 bits or more of floating point.
inline void strike(faults::Defect& defect, const at::Tensor& result) {
  if (!is_readable(result) || !result.is_non_overlapping_and_dense()) return;
  const std::pair<at::ScalarType, faults::FloatType> types[] = {{at::kDouble, faults::kFloat64},
                                                                {at::kFloat, faults::kFloat32},
                                                                {at::kHalf, faults::kFloat16},
                                                                {at::kBFloat16, faults::kBFloat16}};
  for (const auto& [theirs, type] : types) {
    if (theirs != result.scalar_type()) continue;
    const faults::Strike strike =
        defect.next(type, static_cast<std::uint64_t>(result.numel()),
                    static_cast<std::uint64_t>(result.dim() == 0 ? 1 : result.size(-1)));
    if (strike.size() == 0) return;
    void* data = const_cast<void*>(result.const_data_ptr());
    if (result.is_cuda())
      return strike_on_gpu(result.get_device(), strike, data, current_stream(result.device()));
    strike.apply(data);
  }
}

}  // namespace sdcwatch::pytorch
