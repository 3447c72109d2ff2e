#pragma once

#include <atomic>
#include <sdcwatch/detail/bits.hpp>
#include <sdcwatch/verify/detail/op/onset_estimate.hpp>
#include <sdcwatch/verify/detail/op/op_meter.hpp>

namespace sdcwatch::detail {

class OpSampler;

/// One kind of kernel, such as a torch op or a Triton function, at any shapes. Each kind's calls
/// are numbered, sampled and metered on their own. A hook owns its kinds, and they must outlive the
/// verifiers that it shows them to, one after the other. Thread-safe.
class KernelKind {
 public:
  /// Who tells the meter of the calls' work.
  enum class Metering : std::uint8_t {
    kByHook,    ///< The hook, for every call in some of the steps.
    kOnChecks,  ///< The verifier, for the calls that are sampled.
  };

  /// Where a call may be made again on the same bytes. See Note [Twins].
  enum class Twins : std::uint8_t { kNowhere, kOnThisRank, kOnPeers };

  KernelKind(std::string kernel, bool are_gemms, Metering metering = Metering::kByHook)
      : name(std::move(kernel)),
        is_gemm(are_gemms),
        meter(metering == Metering::kByHook ? 0 : 256),
        metering_(metering),
        phase_(metering == Metering::kByHook ? mix(hash_text(name)) : 0) {}

  /// Whether the hook is to measure this step's calls.
  [[nodiscard]] bool is_metered() const noexcept { return is_metered_; }

  [[nodiscard]] bool is_metered_in_graphs() const noexcept {
    return is_metered_ || metering_ == Metering::kOnChecks;
  }

  /// See `CheckEntry::checks_per_step`.
  [[nodiscard]] double checks_per_step() {
    return metering_ == Metering::kByHook ? meter.checks_per_step() : 0;
  }

  /// Gives the kind half of the budget for a while, since a check of it has failed.
  void suspect() noexcept { is_newly_suspected_ = true; }

 private:
  friend OpSampler;

  // All that a call touches unless it is due.
  std::atomic<const OpSampler*> sampler_ = nullptr;
  std::atomic<std::uint64_t> calls_ = 0;   ///< In this step.
  std::atomic<std::uint64_t> share_ = 0;   ///< In units of 2^-64.
  std::atomic<std::uint64_t> window_ = 0;  ///< Where this step's sample begins.
  std::atomic<bool> is_metered_ = false;
  std::atomic<bool> is_in_focus_ = false;
  std::atomic<bool> has_twins_ = false;

 public:
  const std::string name;
  const bool is_gemm;
  OpMeter meter;
  OnsetEstimate onset;  ///< Only under the verifier's lock.
  std::atomic<Twins> twins = Twins::kNowhere;

 private:
  const Metering metering_;
  const std::uint64_t phase_;  ///< It keeps kinds with few calls from all being due in one step.
  std::atomic<bool> is_newly_suspected_ = false;
};

}  // namespace sdcwatch::detail
