#pragma once

// The numeric findings of one attempt, and the ranks whose state each has made wrong.

#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <sdcwatch/judge/verdict.hpp>
#include <unordered_map>
#include <utility>

namespace sdcwatch::detail {

/// Merges repeated events into findings, and tracks which ranks are tainted by each. The checks ask
/// about taints so that they report a fault once, and not again for each of its effects.
class FindingSet {
 public:
  /// Further findings are only counted, unless they are proofs against a GPU.
  static constexpr std::size_t kMaxFindings = 1000;

  /// A finding, with what the judge needs for its id and for the last clean step.
  struct Episode {
    std::uint64_t key = 0;
    Finding finding;
    Step last_clean = kNever;  ///< The last step that this finding leaves clean.
    bool sampled = false;      ///< Its check skips some of the work, so the fault may be older.
    bool site_is_aggregate = false;
    bool may_be_in_weights = false;  ///< The update before it may have been the first thing wrong.
    std::vector<Step> events{};
    double checks_per_step = 0;    ///< On one rank, before the first event. 0 if that is unknown.
    std::uint64_t steps_back = 0;  ///< The rank's own bound. See `OnsetEntry`.

    /// Marks it as sampled, unless it is.
    void set_sampled(double rate) noexcept {
      if (!std::exchange(sampled, true)) checks_per_step = rate;
    }
  };

  /// Marks a rank whose state is known to be wrong. Further differences on it are not new faults.
  struct Taint {
    std::size_t episode = 0;
    std::uint64_t side = 0;  ///< Ranks that went wrong alike share it.
    Step last_active = kNever;
  };

  explicit FindingSet(std::uint32_t world_size) : taints_(world_size) {}

  /// Starts an episode, or counts an event of the one with the same `key`. Returns its index.
  std::size_t report(std::uint64_t key, Finding finding, Step last_clean) {
    key = mix(key, finding.check, finding.component, finding.grade, finding.rank.value_or(-1));
    finding.last_step = std::max(finding.last_step, finding.first_step);
    const auto step = static_cast<Step>(finding.first_step);
    if (const auto found = index_.find(key); found != index_.end()) {
      Finding& known = episodes_[found->second].finding;
      ++known.events;
      if (std::vector<Step>& events = episodes_[found->second].events; events.size() < kEventsKept)
        events.push_back(step);
      known.last_step = std::max(known.last_step, finding.last_step);
      return found->second;
    }
    const bool names_a_gpu = finding.grade == Grade::kProof && finding.component == Component::kGpu;
    if (episodes_.size() >= kMaxFindings && !names_a_gpu) {
      ++omitted_;
      return kUnlisted;
    }
    index_[key] = episodes_.size();
    episodes_.push_back(
        {.key = key, .finding = std::move(finding), .last_clean = last_clean, .events = {step}});
    return episodes_.size() - 1;
  }

  /// Taints the ranks of `sides` from `step` to `until`.
  void taint(const Partition& sides, std::size_t episode, Step step, Step until) {
    if (sides.empty()) return;
    explain_anomalies(step, until);
    for (const std::vector<int>& side : sides) {
      ++sides_;
      for (const int rank : side)
        taints_[static_cast<std::size_t>(rank)] = {episode, sides_, until};
    }
  }

  /// Has outliers and NaNs from `step` to `until` count as effects of a known fault.
  void explain_anomalies(Step step, Step until) noexcept {
    first_tainted_ = std::min(first_tainted_, step);
    last_tainted_ = std::max(last_tainted_, until);
  }

  void prolong(Taint& taint, Step step) noexcept {
    taint.last_active = std::max(taint.last_active, step);
    last_tainted_ = std::max(last_tainted_, step);
  }

  /// Whether some rank was tainted at `step`. It feeds the others, so it explains an outlier or a
  /// NaN on any rank.
  [[nodiscard]] bool explains_anomaly_at(Step step) const noexcept {
    return first_tainted_ <= step && step - 1 <= last_tainted_;
  }

  [[nodiscard]] bool has_taints_since(Step since) const noexcept {
    return last_tainted_ != kNever && last_tainted_ >= since;
  }

  /// The rank's taint, if it was active at or after `since`.
  [[nodiscard]] Taint* taint_of(std::uint32_t rank, Step since) noexcept {
    Taint& taint = taints_[rank];
    return taint.side != 0 && taint.last_active >= since ? &taint : nullptr;
  }

  [[nodiscard]] Episode& operator[](std::size_t index) noexcept {
    return index == kUnlisted ? unlisted_ : episodes_[index];
  }
  [[nodiscard]] const std::vector<Episode>& all() const noexcept { return episodes_; }
  [[nodiscard]] std::uint64_t omitted() const noexcept { return omitted_; }

 private:
  static constexpr std::size_t kUnlisted = ~std::size_t{0};

  std::vector<Episode> episodes_;
  Episode unlisted_;  ///< Stands for all that are omitted.
  std::unordered_map<std::uint64_t, std::size_t> index_;
  std::vector<Taint> taints_;
  std::uint64_t sides_ = 0;
  Step first_tainted_ = kForever;
  Step last_tainted_ = kNever;
  std::uint64_t omitted_ = 0;
};

/// Ends the text of a finding whose rank is named, but whose GPU is not charged.
inline constexpr std::string_view kReceiptsUnchecked =
    "; not all that it received was checked, so its GPU is not charged";

/// A finding about the record's step, for the caller to complete.
inline Finding finding_at(const GlobalRecord& record, std::string site, Check check, Grade grade,
                          Component component) {
  Finding finding;
  finding.check = check;
  finding.grade = grade;
  finding.component = component;
  finding.site = std::move(site);
  finding.first_step = record.label.step;
  return finding;
}

inline void name_device(Finding& finding, const Identity& who) {
  finding.node_id = who.node_id;
  finding.gpu_uuid = who.gpu_uuid;
  finding.pci_address = who.pci_address;
}

/// Takes the blame off the finding's rank, and appends the reason to its text.
inline void blame_software(Finding& finding, std::string_view why) {
  finding.component = Component::kSoftware;
  finding.rank.reset();
  name_device(finding, {});
  finding.detail += fmt::format("; {}", why);
}

}  // namespace sdcwatch::detail
