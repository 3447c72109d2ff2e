#pragma once

// What a rank found by computing something twice. The values of the enumerations are stored in
// evidence logs.

#include <cstdint>
#include <sdcwatch/detail/bits.hpp>
#include <sdcwatch/detail/fmt.hpp>
#include <string>
#include <string_view>

namespace sdcwatch::detail {

/// What a result was compared with.
enum class CheckMethod : std::uint8_t {
  kRepeat,       ///< The same again.
  kRescaled,     ///< A run with one operand negated, or scaled by a power of two.
  kRolled,       ///< A run with the rows moved.
  kProbe,        ///< On made-up operands, a run with such changes. It shows whether they are exact.
  kKnownAnswer,  ///< On made-up operands, the exact product.
  kBound,        ///< Sampled outputs in a wider precision.
  kChecksum,     ///< The sums of the rows.
  kCheckpoint,   ///< The second forward pass of activation checkpointing.
};

/// What further runs made of a mismatch.
enum class CheckOutcome : std::uint8_t {
  kAgreed,      ///< There was none.
  kTransient,   ///< They side with one of the two results.
  kRepeatable,  ///< They give both results again.
  kScattered,   ///< They disagree among themselves.
  kUnconfirmed,
};

struct CheckEntry {
  std::uint64_t step = 0;
  /// The same on ranks that ran one operation alike: its shapes, strides, types and platform.
  std::uint64_t signature = 0;
  std::uint64_t op_key = 0;  ///< The same without the shapes.
  CheckMethod method = CheckMethod::kRepeat;
  std::uint8_t transform = 0;
  std::uint8_t seed = 0;  ///< Of made-up operands.
  CheckOutcome outcome = CheckOutcome::kAgreed;
  std::uint64_t count = 1;  ///< How many like it this entry stands for.

  // The rest is for a mismatch alone.
  /// A healthy result is known to pass, whatever other ranks find. Or the layer had long agreed.
  bool is_conclusive = false;
  bool reached_job = false;    ///< The job went on with the wrong result.
  std::uint64_t elements = 0;  ///< That differ. 0 if only digests were compared.
  std::uint64_t first_element = 0;
  std::uint64_t bits = 0;  ///< Those that differ in any element.
  double largest = 0;      ///< Of the finite differences.
  std::string site{};
  std::string shape{};

  /// The same for trials that must all come out alike.
  [[nodiscard]] std::uint64_t test_key() const noexcept {
    return mix(signature, method, transform, seed);
  }
  [[nodiscard]] bool compares_two_runs() const noexcept {
    return method <= CheckMethod::kProbe || method == CheckMethod::kCheckpoint;
  }
  /// Whether the same operands gave two results.
  [[nodiscard]] bool is_unsteady() const noexcept {
    return outcome == CheckOutcome::kTransient || outcome == CheckOutcome::kScattered ||
           (outcome == CheckOutcome::kUnconfirmed &&
            (method == CheckMethod::kRepeat || method == CheckMethod::kCheckpoint));
  }
};

/// What verifying covered and cost, since the last such entry. The counts are of operations.
struct VerifyStats {
  std::uint64_t step = 0;
  bool checkpointing = false;  ///< It counts the layers that checkpointing ran again.
  std::uint64_t seen = 0;
  std::uint64_t graphed = 0;  ///< Of those, the ones that a CUDA graph replays.
  std::uint64_t picked = 0;
  std::uint64_t checked = 0;  ///< Of those, the ones that could be.
  std::uint64_t nanoseconds = 0;
};

constexpr std::string_view name_of(CheckMethod method) noexcept {
  constexpr std::string_view kNames[] = {"repeat",       "scaled", "rolled",   "probe",
                                         "known_answer", "bound",  "checksum", "checkpoint"};
  return kNames[static_cast<int>(method)];
}

constexpr std::string_view name_of(CheckOutcome outcome) noexcept {
  constexpr std::string_view kNames[] = {"agreed", "transient", "repeatable", "scattered",
                                         "unconfirmed"};
  return kNames[static_cast<int>(outcome)];
}

/// A mismatch, in words.
inline std::string describe(const CheckEntry& trial) {
  if (trial.method == CheckMethod::kCheckpoint)
    return "activation checkpointing got two results from the same input";
  constexpr std::string_view kAgainst[] = {"a second run",
                                           "a run with an operand negated or scaled",
                                           "a run with the rows moved",
                                           "a second run on made-up operands",
                                           "the exact answer for made-up operands",
                                           "its value in double precision, beyond rounding",
                                           "its row sums, beyond rounding"};
  std::string text = fmt::format("the result ({}) differs from {} in {} place{}, by up to {:.3g}",
                                 trial.shape, kAgainst[static_cast<int>(trial.method)],
                                 trial.elements, trial.elements == 1 ? "" : "s", trial.largest);
  if (trial.bits != 0) text += fmt::format(" (bits {:#x})", trial.bits);
  switch (trial.outcome) {
    case CheckOutcome::kTransient:
      return text + (trial.reached_job
                         ? "; further runs show that the job's result was wrong"
                         : "; further runs show that the device got a run of the check wrong");
    case CheckOutcome::kRepeatable:
      return text + "; further runs repeat the error";
    case CheckOutcome::kScattered:
      return text + "; further runs all differ, which no peer has shown";
    default:
      return text + "; further runs could not confirm it";
  }
}

}  // namespace sdcwatch::detail
