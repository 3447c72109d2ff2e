#pragma once

// What a rank found by computing something twice. The values of the enumerations are stored in
// evidence logs.

#include <cstdint>
#include <sdcwatch/detail/bits.hpp>
#include <sdcwatch/detail/fmt.hpp>
#include <string>
#include <string_view>

namespace sdcwatch::detail {

/// What a check compared a result with.
enum class CheckMethod : std::uint8_t {
  kRepeat,       ///< The same operation, run again.
  kRescaled,     ///< A run with one operand negated, or scaled by a power of two.
  kRolled,       ///< A run with the rows moved.
  kProbe,        ///< A run with such a transform on synthetic operands, to learn if it is exact.
  kKnownAnswer,  ///< The exact product of synthetic operands.
  kBound,        ///< Sampled outputs, computed in double precision.
  kChecksum,     ///< The sums of the rows. No rank writes it now, but format 1 has it.
  kCheckpoint,   ///< The second forward pass of activation checkpointing.
  kTolerance,    ///< A second run, for results that do not repeat to the bit.
  kPeers,  ///< What peers got from the same bytes. The judge finds these, and no rank logs one.
};

/// How a check came out. A mismatch is classed by the reruns that followed it.
enum class CheckOutcome : std::uint8_t {
  kAgreed,       ///< There was no mismatch.
  kTransient,    ///< The reruns side with one of the two results, so the other was a fault.
  kRepeatable,   ///< The reruns give both results again.
  kScattered,    ///< The reruns disagree among themselves.
  kUnconfirmed,  ///< No rerun could be made, or they side with neither result.
};

/// One check, or several that came out alike. `sdcwatch dump` calls it a trial.
struct CheckEntry {
  std::uint64_t step = 0;
  /// A hash of the operation with its shapes, strides, types and platform. Calls with one signature
  /// run the same kernel.
  std::uint64_t signature = 0;
  std::uint64_t op_key = 0;  ///< The same hash without the shapes.
  CheckMethod method = CheckMethod::kRepeat;
  std::uint8_t transform = 0;  ///< The `Transform` of the second run's operands.
  std::uint8_t seed = 0;       ///< Of synthetic operands.
  CheckOutcome outcome = CheckOutcome::kAgreed;
  std::uint64_t count = 1;  ///< How many checks this entry stands for.

  // The rest is for a mismatch alone.

  /// A healthy device is known to pass this check, whatever the peers find. For activation
  /// checkpointing: the layer had agreed for a long time.
  bool is_conclusive = false;
  bool reached_job = false;    ///< The job went on with the wrong result.
  std::uint64_t elements = 0;  ///< How many differ. 0 if only digests were compared.
  std::uint64_t first_element = 0;
  std::uint64_t bits = 0;  ///< The bits that differ in any element.
  double largest = 0;      ///< The largest finite difference.
  std::string site{};
  std::string shape{};
  /// The kernel may sum or write in any order, and that could explain a difference of this size.
  bool may_be_rounding = false;
  /// How often this kind of kernel has been checked in a step. 0 if all operations count alike.
  double checks_per_step = 0;
  /// A layer's second pass ran other ops or constants than its first, as it never had before.
  bool is_other_work = false;

  /// A hash that is equal for checks which must all come out alike on healthy devices.
  [[nodiscard]] std::uint64_t test_key() const noexcept {
    return mix(signature, method, transform, seed);
  }
  [[nodiscard]] bool is_synthetic() const noexcept {
    return method == CheckMethod::kProbe || method == CheckMethod::kKnownAnswer;
  }
  /// False where a result was compared with a reference, and not with a second run.
  [[nodiscard]] bool compares_two_runs() const noexcept {
    return method != CheckMethod::kKnownAnswer && method != CheckMethod::kBound &&
           method != CheckMethod::kChecksum;
  }
  /// Whether the very same operands gave two results.
  [[nodiscard]] bool is_unsteady() const noexcept {
    return outcome == CheckOutcome::kTransient || outcome == CheckOutcome::kScattered ||
           (outcome == CheckOutcome::kUnconfirmed &&
            (method == CheckMethod::kRepeat || method == CheckMethod::kCheckpoint));
  }
};

/// What came of running a confirmed mismatch's operation on sets of SMs.
struct SmEntry {
  std::uint64_t step = 0;  ///< Of the mismatch.
  std::string outcome;     ///< In words.

  [[nodiscard]] bool names_sms() const noexcept { return !outcome.starts_with("no SM"); }
};

/// The digests of a call that other ranks may have made on the same bytes.
struct CallDigest {
  std::uint64_t step = 0;
  std::uint64_t op_key = 0;
  std::uint64_t operands = 0;  ///< With all else that the result depends on.
  std::uint64_t result = 0;
  double checks_per_step = 0;  ///< See `CheckEntry`.
  std::string site;
};

/// What verifying covered and cost since the last such entry. `sdcwatch dump` calls it effort.
struct VerifyStats {
  std::uint64_t step = 0;
  bool checkpointing = false;  ///< It counts the layers that activation checkpointing ran again.
  std::uint64_t seen = 0;      ///< Operations that the job ran.
  std::uint64_t graphed = 0;   ///< Of those, the ones that ran inside a CUDA graph.
  std::uint64_t picked = 0;    ///< Operations that were sampled.
  std::uint64_t checked = 0;   ///< Of those, the ones that could be checked.
  std::uint64_t nanoseconds = 0;
};

constexpr std::string_view name_of(CheckMethod method) noexcept {
  constexpr std::string_view kNames[] = {"repeat",       "scaled", "rolled",   "probe",
                                         "known_answer", "bound",  "checksum", "checkpoint",
                                         "tolerance",    "peers"};
  return kNames[static_cast<int>(method)];
}

constexpr std::string_view name_of(CheckOutcome outcome) noexcept {
  constexpr std::string_view kNames[] = {"agreed", "transient", "repeatable", "scattered",
                                         "unconfirmed"};
  return kNames[static_cast<int>(outcome)];
}

/// A mismatch in words, for a finding or a warning.
inline std::string describe(const CheckEntry& check) {
  if (check.is_other_work)
    return "the layer's second forward pass ran other ops or constants than its first";
  if (check.method == CheckMethod::kCheckpoint)
    return "activation checkpointing got two results from the same input";
  if (check.method == CheckMethod::kPeers)
    return "the result differs from that of peers which had the same operands, and which agree";
  if (check.method == CheckMethod::kTolerance) {
    return fmt::format(
        "the result ({}) never repeats to the bit, but differs from a second run by {:.3g} times "
        "what rounding explains",
        check.shape, check.largest);
  }
  constexpr std::string_view kAgainst[] = {"a second run",
                                           "a run with an operand negated or scaled",
                                           "a run with the rows moved",
                                           "a second run on synthetic operands",
                                           "the exact answer for synthetic operands",
                                           "its value in double precision, beyond rounding",
                                           "its row sums, beyond rounding"};
  std::string text =
      fmt::format("in {} element{}, the result ({}) differs by up to {:.3g}", check.elements,
                  check.elements == 1 ? "" : "s", check.shape, check.largest);
  if (check.bits != 0) text += fmt::format(" (bits {:#x})", check.bits);
  text += fmt::format(" from {}", kAgainst[static_cast<int>(check.method)]);
  switch (check.outcome) {
    case CheckOutcome::kTransient:
      return text + (check.reached_job ? "; further runs show that the job's result was wrong"
                                       : "; the job's result was right, and the device erred in "
                                         "the run that checked it");
    case CheckOutcome::kRepeatable:
      return text + "; further runs repeat the error";
    case CheckOutcome::kScattered:
      return text + "; further runs all differ, which no peer has shown";
    default:
      return text + "; further runs could not confirm it";
  }
}

}  // namespace sdcwatch::detail
