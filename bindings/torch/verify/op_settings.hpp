#pragma once

// Torch's global settings, as far as they decide the bits of a result.

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::pytorch {

inline at::Float32Precision float32_precision(c10::Device device) {
  return at::globalContext().float32Precision(
      device.is_cuda() ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN,
      at::Float32Op::MATMUL);
}

inline std::uint64_t settings_hash(c10::Device device) {
  at::Context& torch = at::globalContext();
  const std::uint64_t shared =
      detail::mix(0, float32_precision(device), torch.deterministicAlgorithms());
  if (!device.is_cuda()) {
    // `set_flush_denormal` sets the processor's mode alone.
    const volatile float least = std::numeric_limits<float>::min();
    return detail::mix(shared, at::get_num_threads(), torch.userEnabledMkldnn(), least / 2 == 0);
  }
  return detail::mix(shared, torch.allowFP16ReductionCuBLAS(), torch.allowBF16ReductionCuBLAS(),
                     torch.allowFP16AccumulationCuBLAS(), torch.blasPreferredBackend(),
                     torch._SMCarveout_EXPERIMENTAL().value_or(0), torch.userEnabledCuDNN(),
                     torch.benchmarkCuDNN(), torch.deterministicCuDNN(),
                     torch.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV));
}

/// Sets how a product of factors of `type` is summed.
inline void set_precision(detail::GemmForm& form, at::ScalarType type, c10::Device device) {
  const at::Context& torch = at::globalContext();
  bool has_bound = !detail::is_precision_overridden();
  if (type == at::kDouble) {
    form.accumulation = Accumulation::kFloat64;
  } else if (type == at::kFloat) {
    const at::Float32Precision precision = float32_precision(device);
    const bool is_tf32 = precision == at::Float32Precision::TF32;
    form.accumulation = is_tf32 ? Accumulation::kTensorFloat32 : Accumulation::kFloat32;
    has_bound = has_bound && (is_tf32 || precision == at::Float32Precision::IEEE ||
                              precision == at::Float32Precision::NONE);
  } else if (device.is_cuda()) {
    // On a CPU it depends on the kernel: some round the sum after each term.
    const auto reduction =
        type == at::kHalf ? torch.allowFP16ReductionCuBLAS() : torch.allowBF16ReductionCuBLAS();
    if (reduction != at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK)
      form.accumulation = Accumulation::kFloat32;
    has_bound = has_bound && !(type == at::kHalf && torch.allowFP16AccumulationCuBLAS());
  }
  if (!has_bound) form.formula = detail::GemmForm::kUnbounded;
}

}  // namespace sdcwatch::pytorch
