#pragma once

#include <map>
#include <sdcwatch/monitor/detail/drain/check_log.hpp>

namespace sdcwatch::pytorch {

/// Puts what a rank does to its replicas into words, and logs what differs from the step before.
class Acts {
 public:
  /// `key` is the sort of act, and `detail` its constants. `words()` is called for the step's first
  /// of a sort. An act that `lasts`, such as a setting, is not missed in a step without it.
  template <class Words>
  void note(std::uint64_t key, std::uint64_t detail, Words&& words, bool lasts = false) {
    if (acts_.size() == kMaxSorts && !acts_.contains(key)) return;
    Act& act = acts_[key];
    if (!std::exchange(act.is_current, true)) {
      act.what = words();
      act.hash = key;
      act.lasts = lasts;
    }
    act.hash += detail::mix(detail);
  }

  /// New acts come first, since they say more than those that have ceased.
  void end_step(std::uint64_t step, detail::CheckLog& log) {
    const auto add = [&](const Act& act, bool has_ceased) {
      log.add(detail::ActEntry{step, static_cast<std::uint32_t>(act.hash), has_ceased,
                               act.what.substr(0, detail::kMaxTextBytes)});
    };
    for (auto& [key, act] : acts_) {
      if (act.is_current && std::exchange(act.logged, act.hash) != act.hash) add(act, false);
    }
    std::erase_if(acts_, [&](const auto& each) {
      const bool has_ceased = !each.second.is_current && !each.second.lasts;
      if (has_ceased) add(each.second, true);
      return has_ceased;
    });
    for (auto& [key, act] : acts_) act.is_current = false;
  }

 private:
  static constexpr std::size_t kMaxSorts = 128;

  struct Act {
    std::string what;
    std::uint64_t hash = 0;
    std::uint64_t logged = 0;
    bool is_current = false;
    bool lasts = false;
  };

  std::map<std::uint64_t, Act> acts_;
};

}  // namespace sdcwatch::pytorch
