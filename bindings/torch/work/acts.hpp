#pragma once

#include <sdcwatch/monitor/detail/drain/check_log.hpp>
#include <unordered_map>

namespace sdcwatch::pytorch {

/// Puts what a rank does to its replicas into words, and logs what differs from the step before.
class Acts {
 public:
  /// Hashes that are equal on all ranks.
  struct Deed {
    std::uint64_t sort;         ///< Such as an op, or a setting's name.
    std::uint64_t subject = 0;  ///< Such as a tensor's name.
    std::uint64_t detail = 0;   ///< Such as the op's constants.
    bool lasts = false;         ///< Like a setting, it is not missed in a step without it.
  };

  /// `words()` is called only if the deed is new.
  template <class Words>
  void note(const Deed& deed, Words&& words) {
    const std::uint64_t key = detail::mix(deed.sort, deed.subject);
    if (acts_.size() == kMaxActs && !acts_.contains(key)) return;
    Act& act = acts_[key];
    if (!std::exchange(act.is_current, true)) {
      if (act.what.empty() || act.first.detail != deed.detail) act.what = words();
      act.first = deed;
      act.hash = key;
      current_.push_back(&act);
    }
    act.hash += detail::mix(deed.detail, 1);
  }

  /// Logs a few of each sort. New acts come first, in their order, so that a cause precedes its
  /// effects.
  void end_step(std::uint64_t step, detail::CheckLog& log) {
    std::unordered_map<std::uint64_t, int> logged;
    const auto add = [&](const Act& act, bool has_ceased) {
      if (++logged[act.first.sort] > kMaxOfASort) return;
      log.add(detail::ActEntry{step, static_cast<std::uint32_t>(act.hash), has_ceased,
                               act.what.substr(0, detail::kMaxTextBytes)});
    };
    for (Act* act : current_) {
      if (std::exchange(act->last_hash, act->hash) != act->hash) add(*act, false);
    }
    for (const Act* act : last_) {
      if (act->is_current || act->first.lasts) continue;
      add(*act, true);
      acts_.erase(detail::mix(act->first.sort, act->first.subject));
    }
    for (Act* act : current_) act->is_current = false;
    last_.swap(current_);
    current_.clear();
  }

 private:
  static constexpr std::size_t kMaxActs = 1 << 16;
  static constexpr int kMaxOfASort = 2;

  struct Act {
    Deed first{};  ///< Of this step.
    std::string what;
    std::uint64_t hash = 0;
    std::uint64_t last_hash = 0;
    bool is_current = false;
  };

  std::unordered_map<std::uint64_t, Act> acts_;
  std::vector<Act*> current_;
  std::vector<Act*> last_;  ///< Those of the step before.
};

}  // namespace sdcwatch::pytorch
