#pragma once

// The innermost loop of a pass. Each kind of lanes runs it in the way that its hardware likes.

#include <algorithm>
#include <sdcwatch/verify/detail/passes/transforms.hpp>
#include <type_traits>

namespace sdcwatch::detail {

/// `value % period`, which mostly needs no division.
SDCWATCH_HOST_DEVICE constexpr std::uint64_t wrapped(std::uint64_t value,
                                                     std::uint64_t period) noexcept {
  return value < period ? value : value % period;
}

/// Elements `first` to `end` of one line, and where their counterparts are. Offsets count elements.
struct Sweep {
  std::uint64_t first;
  std::uint64_t end;
  std::uint64_t step;
  std::uint64_t own_start;    ///< The offset of the line's element 0.
  std::uint64_t other_start;  ///< The same for the line of the counterparts.
  std::uint64_t shift;
  std::uint64_t period;

  /// Which element of its line the counterpart of element `i` is.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t counterpart(std::uint64_t i) const noexcept {
    return wrapped(i + shift, period);
  }

  /// If `own` points to const, calls `visit(element, counterpart, i)`. Else the element becomes
  /// `visit(counterpart, i)`. A pass that needs no counterparts gives `nullptr` for `other`.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <class Word, class Own, class Other, class Visit>
  SDCWATCH_HOST_DEVICE static void visit_one(Words<Word> words, Own* own, std::uint64_t own_at,
                                             Other other, std::uint64_t other_at, std::uint64_t i,
                                             Visit& visit) {
    Word counterpart = 0;
    if constexpr (!std::is_null_pointer_v<Other>) counterpart = words.load(other, other_at);
    if constexpr (std::is_const_v<Own>) {
      visit(words.load(own, own_at), counterpart, i);
    } else {
      words.store(own, own_at, visit(counterpart, i));
    }
  }
};

/// Has `Lanes` take an element each, in turn. It suits any strides, and makes the least code.
template <class Lanes>
struct OneByOne {
  SDCWATCH_HOST_DEVICE explicit OneByOne(Lanes /*lanes*/) {}

#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <class Word, class Own, class Other, class Visit>
  SDCWATCH_HOST_DEVICE static void run(const Sweep& s, Words<Word> words, Own* own, Other other,
                                       Visit& visit) {
    for (std::uint64_t i = s.first + Lanes::index(); i < s.end; i += Lanes::count()) {
      Sweep::visit_one(words, own, s.own_start + i * s.step, other,
                       s.other_start + s.counterpart(i) * s.step, i, visit);
    }
  }
};

/// The lanes of a CPU.
struct OneLane {
  SDCWATCH_HOST_DEVICE static constexpr std::uint64_t count() noexcept { return 1; }
  SDCWATCH_HOST_DEVICE static constexpr std::uint64_t index() noexcept { return 0; }
  SDCWATCH_HOST_DEVICE static constexpr double sum(double value) noexcept { return value; }
  SDCWATCH_HOST_DEVICE static constexpr bool any(bool value) noexcept { return value; }

  /// It takes the sweep by value, and stops wherever the counterparts wrap round, so that a
  /// compiler can vectorise the inner loop.
  template <class Word, class Own, class Other, class Visit>
  static void run(const Sweep s, Words<Word> words, Own* own, Other other, Visit& visit) {
    if (s.step != 1) return OneByOne<OneLane>::run(s, words, own, other, visit);
    for (std::uint64_t i = s.first, from = s.counterpart(i); i < s.end; from = 0) {
      const std::uint64_t end = std::min(s.end, i + s.period - from);
      for (const std::uint64_t other_start = s.other_start + from - i; i < end; ++i)
        Sweep::visit_one(words, own, s.own_start + i, other, other_start + i, i, visit);
    }
  }
};

}  // namespace sdcwatch::detail
