#pragma once

// The torch ops that are verified. Each draws no random numbers, declares all that it writes, and
// writes the whole of the results that are compared.

#include <cstdint>
#include <iterator>

namespace sdcwatch::pytorch {

struct CheckedOp {
  enum Sort : std::uint8_t {
    kProduct,  ///< An addend if any, then the two factors.
    kOpaqueProduct,
    kOther,
    kAttention,   ///< Only its first result is written whole.
    kList,        ///< It treats the members of its lists one by one, and so can be checked on one.
    kOutOfReach,  ///< Counted, so that coverage tells the truth.
  };

  const char* name;
  Sort sort;
};

inline constexpr CheckedOp kCheckedOps[] = {
    {"mm", CheckedOp::kProduct},
    {"bmm", CheckedOp::kProduct},
    {"addmm", CheckedOp::kProduct},
    {"addmm_", CheckedOp::kProduct},
    {"baddbmm", CheckedOp::kProduct},
    {"baddbmm_", CheckedOp::kProduct},
    {"_addmm_activation", CheckedOp::kOpaqueProduct},
    {"_scaled_mm", CheckedOp::kOpaqueProduct},
    {"_scaled_mm_v2", CheckedOp::kOpaqueProduct},

    {"_scaled_dot_product_flash_attention_for_cpu", CheckedOp::kOther},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", CheckedOp::kOther},
    {"_scaled_dot_product_flash_attention", CheckedOp::kAttention},
    {"_scaled_dot_product_efficient_attention", CheckedOp::kAttention},
    {"_scaled_dot_product_cudnn_attention", CheckedOp::kAttention},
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
    {"_scaled_dot_product_flash_attention_backward", CheckedOp::kOutOfReach},
    {"_scaled_dot_product_efficient_attention_backward", CheckedOp::kOutOfReach},
    {"_scaled_dot_product_cudnn_attention_backward", CheckedOp::kOutOfReach},
    {"_grouped_mm", CheckedOp::kOutOfReach},
    {"_scaled_grouped_mm", CheckedOp::kOutOfReach},
};

}  // namespace sdcwatch::pytorch
