#pragma once

// Fault injection, for drills and tests: makes results wrong in the ways that defective GPUs do. No
// detector includes this header. docs/faults.md is the manual.
//
// A `Fault` describes a kind of error. A `Defect` decides for each call whether the error occurs,
// and returns a `Strike`, which applies it to that call's result.

#include <algorithm>
#include <atomic>
#include <limits>
#include <sdcwatch/detail/bits.hpp>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <utility>

namespace sdcwatch::faults {

/// What happens to an affected element. The effects that name a bit flip it.
enum class Effect : std::uint8_t {
  kZero,
  kLowMantissaBit,
  kHighMantissaBit,
  kLowExponentBit,
  kHighExponentBit,
  kSignBit,
  kSeveralBits,  ///< Flips several bits of the mantissa.
  kStuckBit,     ///< Sets the lowest bit of the mantissa.
  kScale,        ///< Multiplies by 4.
  kNan,
  kInf,
};

/// Which elements of a result the fault reaches.
enum class Spread : std::uint8_t {
  kOne,
  kPeriodic,  ///< Every `period`th element.
  kTile,      ///< A block of 8 by 8 elements.
};

/// Which values the fault affects, among the elements that it reaches.
enum class Trigger : std::uint8_t {
  kAny,
  kSize,      ///< Magnitudes from 2 up.
  kExponent,  ///< One exponent in four.
  kMantissa,  ///< One pattern of the last four bits.
};

/// Describes a fault: what it does, where in a result, and how often.
struct Fault {
  Effect effect = Effect::kLowMantissaBit;
  Spread spread = Spread::kOne;
  Trigger trigger = Trigger::kAny;
  std::uint64_t period = 32;
  double rate = 1;    ///< The fraction of calls that are struck.
  double growth = 0;  ///< How much the rate rises with each call.
  std::uint64_t skipped_calls = 0;
  std::uint64_t max_strikes = std::numeric_limits<std::uint64_t>::max();
  /// Strikes the same elements in every call. At a rate of 1, the same data then gives the same
  /// error.
  bool fixed = false;
  std::uint64_t seed = 0;
};

/// The layout of a result's elements.
struct FloatType {
  int bytes;
  int mantissa_bits;
};
inline constexpr FloatType kFloat64{8, 52};
inline constexpr FloatType kFloat32{4, 23};
inline constexpr FloatType kFloat16{2, 10};
inline constexpr FloatType kBFloat16{2, 7};

/// The damage that a defect does to the result of one call. It is trivially copyable, so that a
/// kernel can take it by value.
class Strike {
 public:
  /// How many elements the strike reaches. 0 if this call is not struck.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t size() const noexcept { return size_; }

  /// Applies the fault to the `i`th of those elements, and returns whether its bits changed.
  SDCWATCH_HOST_DEVICE bool apply(void* result, std::uint64_t i) const noexcept {
    const std::uint64_t index = first_ + i / width_ * stride_ + i % width_;
    auto* element = static_cast<unsigned char*>(result) + index * type_.bytes;
    std::uint64_t bits = 0;
    for (int byte = 0; byte < type_.bytes; ++byte) bits |= std::uint64_t{element[byte]} << 8 * byte;
    const std::uint64_t wrong = is_triggered(bits) ? corrupted(bits, i) : bits;
    for (int byte = 0; byte < type_.bytes; ++byte)
      element[byte] = static_cast<unsigned char>(wrong >> 8 * byte);
    return wrong != bits;
  }

  /// Applies the fault to all of those elements, in host memory, and returns how many changed.
  std::uint64_t apply(void* result) const noexcept {
    std::uint64_t changed = 0;
    for (std::uint64_t i = 0; i < size_; ++i) changed += apply(result, i) ? 1 : 0;
    return changed;
  }

 private:
  friend class Defect;

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t sign() const noexcept {
    return std::uint64_t{1} << (8 * type_.bytes - 1);
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE bool is_triggered(std::uint64_t bits) const noexcept {
    switch (trigger_) {
      case Trigger::kSize:
        return (bits & sign() >> 1) != 0;
      case Trigger::kExponent:
        return (bits >> type_.mantissa_bits & 3) == (pattern_ & 3);
      case Trigger::kMantissa:
        return (bits & 15) == (pattern_ & 15);
      default:
        return true;
    }
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t corrupted(std::uint64_t bits,
                                                             std::uint64_t i) const noexcept {
    const std::uint64_t exponent_one = std::uint64_t{1} << type_.mantissa_bits;
    const std::uint64_t infinity = sign() - exponent_one;
    const std::uint64_t magnitude = bits & (sign() - 1);
    switch (effect_) {
      case Effect::kZero:
        return 0;
      case Effect::kLowMantissaBit:
        return bits ^ 1;
      case Effect::kHighMantissaBit:
        return bits ^ exponent_one >> 1;
      case Effect::kLowExponentBit:
        return bits ^ exponent_one;
      case Effect::kHighExponentBit:
        return bits ^ sign() >> 1;
      case Effect::kSignBit:
        return bits ^ sign();
      case Effect::kSeveralBits:
        return bits ^ ((detail::mix(random_, i) | 3) & (exponent_one - 1));
      case Effect::kStuckBit:
        return bits | 1;
      case Effect::kScale:
        return magnitude >= exponent_one && magnitude + 2 * exponent_one < infinity
                   ? bits + 2 * exponent_one
                   : bits;
      case Effect::kNan:
        return infinity | exponent_one >> 1;
      default:
        return (bits & sign()) | infinity;
    }
  }

  FloatType type_ = kFloat32;
  Effect effect_ = Effect::kZero;
  Trigger trigger_ = Trigger::kAny;
  std::uint64_t pattern_ = 0;
  std::uint64_t random_ = 0;
  // The elements form runs of `width_`, which start at `first_` and lie `stride_` apart.
  std::uint64_t first_ = 0;
  std::uint64_t width_ = 1;
  std::uint64_t stride_ = 1;
  std::uint64_t size_ = 0;
};

/// Simulates one defective unit. Use it at the end of a backend's kernel, so that it strikes a
/// check's second run just as it does the job's own. Thread-safe.
class Defect {
 public:
  /// Throws `ConfigError` if the rate, the growth or the period is out of range.
  explicit Defect(const Fault& fault) : fault_(fault) {
    for (const auto& [name, share] :
         {std::pair("rate", fault.rate), std::pair("growth", fault.growth)}) {
      if (!(share >= 0 && share <= 1))
        throw ConfigError(fmt::format("a fault's {} must be from 0 to 1, but is {}", name, share));
    }
    if (fault.period == 0) throw ConfigError("a fault's period must be 1 or more, but is 0");
  }

  /// Decides what happens to the next call, whose result is `count` contiguous elements in rows of
  /// `row_length`.
  [[nodiscard]] Strike next(FloatType type, std::uint64_t count,
                            std::uint64_t row_length) noexcept {
    Strike strike;
    const std::uint64_t call = calls_++;
    if (count == 0 || call < fault_.skipped_calls) return strike;
    const double rate =
        fault_.rate + fault_.growth * static_cast<double>(call - fault_.skipped_calls);
    if (static_cast<double>(detail::mix(fault_.seed, call, 0) >> 11) >= rate * 0x1p53)
      return strike;
    if (strikes_++ >= fault_.max_strikes) return strike;

    const std::uint64_t random = detail::mix(fault_.seed, fault_.fixed ? 0 : call, 1);
    strike.type_ = type;
    strike.effect_ = fault_.effect;
    strike.trigger_ = fault_.trigger;
    strike.pattern_ = detail::mix(fault_.seed);
    strike.random_ = random;
    if (fault_.spread == Spread::kTile) {
      const std::uint64_t columns = std::clamp<std::uint64_t>(row_length, 1, count);
      const std::uint64_t height = std::min(count / columns, kTile);
      strike.width_ = std::min(columns, kTile);
      strike.stride_ = columns;
      strike.size_ = height * strike.width_;
      strike.first_ = random % (count / columns / height) * height * columns +
                      (random >> 32) % (columns / strike.width_) * strike.width_;
    } else {
      strike.stride_ = fault_.spread == Spread::kOne ? count : std::min(fault_.period, count);
      strike.first_ = random % strike.stride_;
      strike.size_ = detail::ceil_div(count - strike.first_, strike.stride_);
    }
    return strike;
  }

  /// How many calls have been struck.
  [[nodiscard]] std::uint64_t strikes() const noexcept {
    return std::min(strikes_.load(), fault_.max_strikes);
  }

 private:
  static constexpr std::uint64_t kTile = 8;

  Fault fault_;
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<std::uint64_t> strikes_ = 0;
};

}  // namespace sdcwatch::faults
