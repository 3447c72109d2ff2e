#pragma once

// Note [A GPU as its own reference]
//
// A fault sits in one place on the die, usually in one SM. So an operation is run on each of some
// disjoint sets of SMs in turn. If one set's results differ while all the others agree, the fault
// is there, even if it gives the same wrong bits each time. A library may choose another algorithm
// for another number of SMs, so only sets of one size are held to the same bits.

#include <algorithm>
#include <cmath>
#include <map>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/monitor/detail/record/device.hpp>
#include <vector>

namespace sdcwatch::detail {

/// Splits a GPU into sets of SMs, of which one at a time is *open*. Its calls throw `Error`.
class SmSets {
 public:
  virtual ~SmSets() = default;

  /// All have one size, but for the last, which has what is left over.
  [[nodiscard]] virtual std::size_t count() const noexcept = 0;
  /// Returns a stream whose kernels get only that set. The last set's work must be done.
  virtual Stream open(std::size_t index) = 0;
  /// The open set's SMs, by `%smid`. Some work in its stream must be done.
  [[nodiscard]] virtual std::vector<int> sms() const = 0;
};

/// One set's runs of an operation.
struct SetRuns {
  std::vector<int> sms;
  std::vector<std::uint64_t> digests;
};

/// What the runs on all sets show.
struct SmEvidence {
  std::vector<int> sms{};  ///< Of the sets that failed. Empty if none did, or too many.
  std::uint64_t failures = 0;
  std::uint64_t runs = 0;  ///< Of those sets.
  std::uint64_t sound_sets = 0;
  double chance = 1;       ///< That so many failures would keep to so few sets, if all were alike.
  bool is_steady = false;  ///< The failing sets give one wrong result each time.
  bool is_everywhere = false;

  [[nodiscard]] bool names_sms() const noexcept { return chance <= 0.01; }
  [[nodiscard]] bool wants_more_runs() const noexcept { return !is_everywhere && chance > 1e-4; }
};

inline SmEvidence weigh(std::span<const SetRuns> sets) {
  const auto commonest = [](std::span<const SetRuns> some) {
    std::map<std::uint64_t, int> counts;
    for (const SetRuns& set : some) {
      for (const std::uint64_t digest : set.digests) ++counts[digest];
    }
    return counts.empty()
               ? 0
               : std::ranges::max_element(counts, {}, [](auto& c) { return c.second; })->first;
  };
  SmEvidence found;
  const bool has_rest = !sets.empty() && sets.back().sms.size() != sets[0].sms.size();
  const std::size_t alike = sets.size() - (has_rest ? 1 : 0);
  const std::uint64_t usual = commonest(sets.first(alike));
  std::uint64_t failing = 0;
  found.is_steady = true;
  for (std::size_t i = 0; i < sets.size(); ++i) {
    const std::vector<std::uint64_t>& digests = sets[i].digests;
    const auto others = [&](std::uint64_t right) {
      return digests.size() - static_cast<std::size_t>(std::ranges::count(digests, right));
    };
    const std::uint64_t own = commonest(sets.subspan(i, 1));
    const std::uint64_t failures = others(i < alike ? usual : own);
    found.sound_sets += others(usual) == 0 ? 1 : 0;
    if (failures == 0) continue;
    ++failing;
    found.failures += failures;
    found.runs += digests.size();
    found.is_steady = found.is_steady && others(own) == 0;
    found.sms.insert(found.sms.end(), sets[i].sms.begin(), sets[i].sms.end());
  }
  if (failing == 0) return {.sound_sets = found.sound_sets};
  if (found.sound_sets < 2 || (failing > 1 && 4 * failing > sets.size()))
    return {.is_everywhere = true};
  const auto all = static_cast<double>(sets.size());
  found.chance = std::pow(static_cast<double>(failing) / all, static_cast<double>(found.failures));
  for (std::uint64_t i = 0; i < failing; ++i)  // The ways to choose those sets.
    found.chance *= static_cast<double>(sets.size() - i) / static_cast<double>(i + 1);
  std::ranges::sort(found.sms);
  return found;
}

/// In words, for a finding.
inline std::string describe(const SmEvidence& found) {
  constexpr std::size_t kMostListed = 36;
  if (found.is_everywhere) return "no SM is named, since the result varies on many sets of them";
  if (!found.names_sms()) return "no SM is named, since no set of them failed again and again";
  std::string list;
  for (std::size_t i = 0; i < std::min(found.sms.size(), kMostListed); ++i)
    list += fmt::format("{}{}", i == 0 ? "" : ", ", found.sms[i]);
  return fmt::format(
      "the fault is among SMs {}{}, which failed {} of {} runs while {} other sets failed none",
      list, found.sms.size() > kMostListed ? " and more" : "", found.failures, found.runs,
      found.sound_sets);
}

}  // namespace sdcwatch::detail
