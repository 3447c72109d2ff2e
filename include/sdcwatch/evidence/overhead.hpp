#pragma once

// The time that watching has taken, as a rank measures and logs it.

#include <array>
#include <sdcwatch/ring/record.hpp>
#include <string_view>

namespace sdcwatch::detail {

/// What time is spent on. The order is stored in evidence logs.
enum class CostPart : std::uint8_t {
  kGradients,
  kActivations,
  kCollectives,
  kReplicas,
  kVerifying,  ///< With the comparison of activation checkpointing's two passes.
  kCaptures,
  kOther,  ///< Following the steps, and finding the models.
};
inline constexpr std::size_t kCostParts = 7;

constexpr std::string_view name_of(CostPart part) noexcept {
  constexpr std::string_view kNames[kCostParts] = {
      "gradients", "activations", "collectives", "replicas", "verifying", "captures", "other"};
  return kNames[static_cast<int>(part)];
}

/// What the scan for a record of this kind is charged to.
constexpr CostPart cost_part_of(Kind kind) noexcept {
  if (kind == Kind::kGradient) return CostPart::kGradients;
  if (kind == Kind::kActivation || kind == Kind::kLoss) return CostPart::kActivations;
  if (kind == Kind::kReplica) return CostPart::kReplicas;
  if (kind == Kind::kForwardDigest) return CostPart::kVerifying;
  return is_transfer(kind) || is_timing(kind) ? CostPart::kCollectives : CostPart::kOther;
}

using PartTimes = std::array<std::uint64_t, kCostParts>;

/// The overhead of the steps since the last such entry of the same clock.
struct OverheadEntry {
  std::uint64_t step = 0;  ///< The last of those steps.
  bool on_device = false;  ///< Which clock: the GPU's, or the host's.
  std::uint64_t elapsed_ns = 0;
  PartTimes spent_ns{};
};

}  // namespace sdcwatch::detail
