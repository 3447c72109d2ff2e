#pragma once

// The torch ops that are verified. Each draws no random numbers, declares all that it writes, and
// writes the whole of the results that are compared.

#include <cstdint>
#include <iterator>

namespace sdcwatch::pytorch {

/// A row of the table. To verify another op, add one.
struct CheckedOp {
  enum Category : std::uint8_t {
    kProduct,        ///< An addend if any, then the two factors.
    kOpaqueProduct,  ///< A GEMM with scales or an epilogue, which is only repeated.
    kOther,
    kAttention,  ///< Only its first result is written whole.
    kList,       ///< It treats the members of its lists one by one, and so can be checked on one.
    // These two are counted, so that coverage and the budget tell the truth.
    kOutOfReach,  ///< It is not deterministic, or may leave parts of its result unwritten.
    kUnverified,  ///< It is not checked, but its result is whole.
  };

  /// How its FLOPs follow from its tensors.
  enum Arithmetic : std::uint8_t {
    kNegligible,
    kMatmul,
    kMatmulAfterAddend,
    kAttends,
    kAttendsBackward,
    kConvolves,
    kConvolvesBackward,
  };

  const char* name;
  Category category;
  Arithmetic arithmetic = kNegligible;

  [[nodiscard]] constexpr bool is_gemm() const noexcept { return category <= kOpaqueProduct; }
};

inline constexpr CheckedOp kCheckedOps[] = {
    {"mm", CheckedOp::kProduct, CheckedOp::kMatmul},
    {"bmm", CheckedOp::kProduct, CheckedOp::kMatmul},
    {"addmm", CheckedOp::kProduct, CheckedOp::kMatmulAfterAddend},
    {"addmm_", CheckedOp::kProduct, CheckedOp::kMatmulAfterAddend},
    {"baddbmm", CheckedOp::kProduct, CheckedOp::kMatmulAfterAddend},
    {"baddbmm_", CheckedOp::kProduct, CheckedOp::kMatmulAfterAddend},
    {"_addmm_activation", CheckedOp::kOpaqueProduct, CheckedOp::kMatmulAfterAddend},
    {"_scaled_mm", CheckedOp::kOpaqueProduct, CheckedOp::kMatmul},
    {"_scaled_mm_v2", CheckedOp::kOpaqueProduct, CheckedOp::kMatmul},

    {"_scaled_dot_product_flash_attention_for_cpu", CheckedOp::kOther, CheckedOp::kAttends},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", CheckedOp::kOther,
     CheckedOp::kAttendsBackward},
    {"_scaled_dot_product_flash_attention", CheckedOp::kAttention, CheckedOp::kAttends},
    {"_scaled_dot_product_efficient_attention", CheckedOp::kAttention, CheckedOp::kAttends},
    {"_scaled_dot_product_cudnn_attention", CheckedOp::kAttention, CheckedOp::kAttends},
    {"_softmax", CheckedOp::kOther},
    {"_softmax_backward_data", CheckedOp::kOther},
    {"_log_softmax", CheckedOp::kOther},
    {"_log_softmax_backward_data", CheckedOp::kOther},

    {"native_layer_norm", CheckedOp::kOther},
    {"native_layer_norm_backward", CheckedOp::kOther},
    {"native_group_norm", CheckedOp::kOther},
    {"native_group_norm_backward", CheckedOp::kOther},
    {"_fused_rms_norm", CheckedOp::kOther},
    {"_fused_rms_norm_backward", CheckedOp::kOther},

    {"gelu", CheckedOp::kOther},
    {"gelu_backward", CheckedOp::kOther},
    {"silu", CheckedOp::kOther},
    {"silu_backward", CheckedOp::kOther},
    {"relu", CheckedOp::kOther},
    {"threshold_backward", CheckedOp::kOther},
    {"tanh", CheckedOp::kOther},
    {"tanh_backward", CheckedOp::kOther},

    {"addcdiv_", CheckedOp::kOther},
    {"_foreach_addcdiv_", CheckedOp::kList},
    {"_foreach_add_", CheckedOp::kList},
    {"_fused_adam_", CheckedOp::kList},
    {"_fused_adamw_", CheckedOp::kList},
    {"_fused_sgd_", CheckedOp::kList},

    // They sum with atomics, or leave rows unwritten.
    {"_scaled_dot_product_flash_attention_backward", CheckedOp::kOutOfReach,
     CheckedOp::kAttendsBackward},
    {"_scaled_dot_product_efficient_attention_backward", CheckedOp::kOutOfReach,
     CheckedOp::kAttendsBackward},
    {"_scaled_dot_product_cudnn_attention_backward", CheckedOp::kOutOfReach,
     CheckedOp::kAttendsBackward},
    {"_grouped_mm", CheckedOp::kOutOfReach, CheckedOp::kMatmul},
    {"_scaled_grouped_mm", CheckedOp::kOutOfReach, CheckedOp::kMatmul},

    {"convolution", CheckedOp::kUnverified, CheckedOp::kConvolves},
    {"convolution_backward", CheckedOp::kUnverified, CheckedOp::kConvolvesBackward},
};

}  // namespace sdcwatch::pytorch
