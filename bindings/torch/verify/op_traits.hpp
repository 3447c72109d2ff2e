#pragma once

// What must be known of a torch op to verify it. Nearly all of that is in its schema and its tags.
// The lists here hold the rest, and an op that is on none of them is verified with the most
// caution.

#include <ATen/core/dispatch/Dispatcher.h>

#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::pytorch {

using detail::Obstacle;
using detail::SumOrder;

/// An op that is among a model's largest. Layers compare their two forward passes at these.
struct MajorOp {
  enum Category : std::uint8_t {
    kProduct,        ///< An addend if any, then the two factors.
    kOpaqueProduct,  ///< A GEMM with scales or an epilogue, which is only repeated.
    kRowWise,        ///< It works along one dimension, usually the last.
    kOther,
    // In these the order of sums is not known, so no layer is compared there.
    kPadded,  ///< It may leave rows unwritten.
    kConvolution,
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

  std::string_view name;
  Category category;
  Arithmetic arithmetic = kNegligible;

  [[nodiscard]] constexpr bool is_gemm() const noexcept { return category <= kOpaqueProduct; }
};

inline constexpr MajorOp kMajorOps[] = {
    {"mm", MajorOp::kProduct, MajorOp::kMatmul},
    {"bmm", MajorOp::kProduct, MajorOp::kMatmul},
    {"addmm", MajorOp::kProduct, MajorOp::kMatmulAfterAddend},
    {"addmm_", MajorOp::kProduct, MajorOp::kMatmulAfterAddend},
    {"baddbmm", MajorOp::kProduct, MajorOp::kMatmulAfterAddend},
    {"baddbmm_", MajorOp::kProduct, MajorOp::kMatmulAfterAddend},
    {"_addmm_activation", MajorOp::kOpaqueProduct, MajorOp::kMatmulAfterAddend},
    {"_scaled_mm", MajorOp::kOpaqueProduct, MajorOp::kMatmul},
    {"_scaled_mm_v2", MajorOp::kOpaqueProduct, MajorOp::kMatmul},
    {"_int_mm", MajorOp::kOpaqueProduct, MajorOp::kMatmul},

    {"_scaled_dot_product_flash_attention_for_cpu", MajorOp::kOther, MajorOp::kAttends},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", MajorOp::kOther,
     MajorOp::kAttendsBackward},
    {"_scaled_dot_product_flash_attention", MajorOp::kOther, MajorOp::kAttends},
    {"_scaled_dot_product_efficient_attention", MajorOp::kOther, MajorOp::kAttends},
    {"_scaled_dot_product_cudnn_attention", MajorOp::kOther, MajorOp::kAttends},

    {"_softmax", MajorOp::kRowWise},
    {"_softmax_backward_data", MajorOp::kRowWise},
    {"_log_softmax", MajorOp::kRowWise},
    {"_log_softmax_backward_data", MajorOp::kRowWise},
    {"native_layer_norm", MajorOp::kRowWise},
    {"_fused_rms_norm", MajorOp::kRowWise},
    {"native_layer_norm_backward", MajorOp::kOther},
    {"_fused_rms_norm_backward", MajorOp::kOther},
    {"native_group_norm", MajorOp::kOther},
    {"native_group_norm_backward", MajorOp::kOther},

    {"gelu", MajorOp::kOther},
    {"gelu_backward", MajorOp::kOther},
    {"silu", MajorOp::kOther},
    {"silu_backward", MajorOp::kOther},
    {"relu", MajorOp::kOther},
    {"threshold_backward", MajorOp::kOther},
    {"tanh", MajorOp::kOther},
    {"tanh_backward", MajorOp::kOther},

    {"_flash_attention_forward", MajorOp::kPadded, MajorOp::kAttends},
    {"_efficient_attention_forward", MajorOp::kPadded, MajorOp::kAttends},
    {"_cudnn_attention_forward", MajorOp::kPadded, MajorOp::kAttends},
    {"_flash_attention_backward", MajorOp::kPadded, MajorOp::kAttendsBackward},
    {"_efficient_attention_backward", MajorOp::kPadded, MajorOp::kAttendsBackward},
    {"_cudnn_attention_backward", MajorOp::kPadded, MajorOp::kAttendsBackward},
    {"_scaled_dot_product_flash_attention_backward", MajorOp::kPadded, MajorOp::kAttendsBackward},
    {"_scaled_dot_product_efficient_attention_backward", MajorOp::kPadded,
     MajorOp::kAttendsBackward},
    {"_scaled_dot_product_cudnn_attention_backward", MajorOp::kPadded, MajorOp::kAttendsBackward},
    {"_grouped_mm", MajorOp::kPadded, MajorOp::kMatmul},
    {"_scaled_grouped_mm", MajorOp::kPadded, MajorOp::kMatmul},
    {"_scaled_grouped_mm_v2", MajorOp::kPadded, MajorOp::kMatmul},

    {"convolution", MajorOp::kConvolution, MajorOp::kConvolves},
    {"convolution_backward", MajorOp::kConvolution, MajorOp::kConvolvesBackward},
};

/// What is known of one overload.
struct OpTraits {
  const MajorOp* major = nullptr;
  /// On a GPU, or on several threads. On one thread, aten's order is always fixed.
  SumOrder order = SumOrder::kUnknown;
  bool is_aten = true;
  bool is_pointwise = false;
  bool is_by_members = false;  ///< It treats the members of its lists one by one.
  bool is_random = true;
  bool has_hidden_state = false;
  bool only_copies = false;  ///< Its result has its operands' elements, at most in another type.

  [[nodiscard]] bool is(MajorOp::Category category) const noexcept {
    return major != nullptr && major->category == category;
  }
  [[nodiscard]] bool is_gemm() const noexcept { return major != nullptr && major->is_gemm(); }

  [[nodiscard]] detail::KernelKind::Twins twins() const noexcept {
    using enum detail::KernelKind::Twins;
    if (is_gemm() || (is(MajorOp::kOther) && major->arithmetic == MajorOp::kAttends))
      return kOnThisRank;
    return is(MajorOp::kRowWise) && major->name.ends_with("norm") ? kOnPeers : kNowhere;
  }
};

inline bool contains_any(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return name.find(part) != name.npos; });
}

/// Whether the op writes this argument. The schemas of the batch norms do not own up to it.
inline bool is_written(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  if (argument.alias_info() != nullptr) return argument.alias_info()->isWrite();
  return contains_any(argument.name(), {"running_mean", "running_var"}) &&
         !contains_any(schema.name(), {"backward"});
}

/// Whether a call may launch a kernel that computes tensors from tensors. An op that is made of
/// others does not, and those are then hooked.
inline bool launches_kernels(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  const c10::FunctionSchema& schema = op.schema();
  const auto has_tensors = [](const c10::Argument& each) {
    return contains_any(each.type()->str(), {"Tensor"});
  };
  const auto is_view = [](const c10::Argument& each) {
    return each.alias_info() != nullptr && !each.alias_info()->isWrite();
  };
  const auto has_kernel = [&](Key key) { return op.hasKernelForDispatchKey(key); };
  return std::ranges::any_of(schema.arguments(), has_tensors) &&
         (schema.is_mutable() || std::ranges::any_of(schema.returns(), has_tensors)) &&
         std::ranges::none_of(schema.returns(), is_view) && !op.hasTag(at::Tag::inplace_view) &&
         std::ranges::any_of(std::array{Key::CPU, Key::CUDA, Key::CompositeExplicitAutograd,
                                        Key::CompositeExplicitAutogradNonFunctional},
                             has_kernel);
}

/// Empty for an op of aten's that does no work of its own.
inline std::optional<OpTraits> aten_traits(const c10::OperatorHandle& op) {
  const std::string_view name = std::string_view(op.schema().name()).substr(sizeof("aten::") - 1);
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, name.substr(0, name.find_last_not_of('_') + 1)) != 0;
  };
  if (!launches_kernels(op) || op.hasTag(at::Tag::generated) || name.ends_with("_like") ||
      name.starts_with("new_") || is_one_of({"set", "lift", "_unsafe_view", "record_stream"}) ||
      contains_any(name, {"empty", "resize", "unsafe_split", "_lazy_clone", "pin_memory", "assert",
                          "constrain", "_test_", "shallow_copy", "_copy_from", "_coalesced"}))
    return std::nullopt;

  OpTraits traits;
  const auto* major = std::ranges::find(kMajorOps, name, &MajorOp::name);
  traits.major = major != std::end(kMajorOps) ? major : nullptr;
  traits.is_pointwise =
      op.hasTag(at::Tag::pointwise) || is_one_of({"gelu", "gelu_backward", "copy", "fill", "zero"});
  traits.is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  traits.has_hidden_state = contains_any(name, {"_rnn", "dropout_state"});
  traits.only_copies = is_one_of({"copy", "_foreach_copy", "_to_copy", "clone", "cat"});
  // A product of one member takes another kernel than that of the list.
  traits.is_by_members = (name.starts_with("_foreach_") && name != "_foreach_mm") ||
                         is_one_of({"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"});

  traits.is_pointwise = traits.is_pointwise || (traits.is_by_members && name != "_foreach_max" &&
                                                !contains_any(name, {"norm", "powsum"}));

  if (traits.is_pointwise ||
      (traits.major != nullptr && traits.major->category < MajorOp::kPadded) ||
      is_one_of({"cat", "stack", "sum", "mean", "linalg_vector_norm", "gather", "index",
                 "index_select", "embedding", "masked_fill", "native_dropout",
                 "native_dropout_backward", "slice_backward", "select_backward"})) {
    traits.order = SumOrder::kFixed;
  } else if (contains_any(name, {"convolution", "conv_"})) {
    traits.order = SumOrder::kTuned;
  } else if (contains_any(name,
                          {"scatter", "index_", "put", "unpool", "hist", "bincount", "embedding_",
                           "median", "kthvalue", "mode", "max_pool2d_with_indices_backward",
                           "max_pool3d_with_indices_backward", "max_pool2d_backward",
                           "max_pool3d_backward", "grid_sampler", "ctc_loss", "nll_loss2d"})) {
    traits.order = SumOrder::kByData;
  }
  return traits;
}

/// Whether another library's op is known neither to communicate nor to keep state.
inline bool is_known_safe(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  const auto names_a_group = [](const c10::Argument& argument) {
    return argument.name() == "group_name" || contains_any(argument.type()->str(), {"__torch__"});
  };
  return (name.starts_with("flash_attn") || name.starts_with("torchao::")) &&
         !contains_any(name, {"all_", "a2a", "reduce_scatter", "dispatch", "combine", "kvcache"}) &&
         std::ranges::none_of(schema.arguments(), names_a_group);
}

}  // namespace sdcwatch::pytorch
