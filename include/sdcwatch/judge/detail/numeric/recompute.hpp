#pragma once

// Judges what ranks found by computing twice. A rank cannot tell a faulty card from an operation
// that is not exact, but its peers ran the same operations. Findings are worked out when asked for,
// so one is withdrawn if the same later happens on most ranks.

#include <functional>
#include <sdcwatch/judge/detail/verdict/findings.hpp>
#include <set>

namespace sdcwatch::detail {

class RecomputeCheck {
 public:
  /// Whether something else accounts for a rank's two forward passes differing in a step.
  using Excuse = std::function<bool(std::uint32_t rank, Step step)>;

  /// `last_unscanned` is the last step in which the rank left a collective unscanned.
  void add(std::uint32_t rank, const CheckEntry& trial, std::uint64_t round,
           Step last_unscanned = kNever) {
    const bool agreed = trial.outcome == CheckOutcome::kAgreed;
    if (trial.compares_two_runs() || !agreed) {
      note(trial.signature, rank, trial);
      note(trial.op_key, rank, trial);
    }
    note(trial.test_key(), rank, trial);
    if (agreed) {
      const auto earlier =
          claims_.find({trial.op_key, trial.signature, rank, CheckOutcome::kUnconfirmed});
      if (earlier != claims_.end()) earlier->second.has_recovered = true;
      return;
    }
    const std::uint64_t key = trial.is_unsteady() ? trial.signature : trial.test_key();
    const std::tuple place(trial.op_key, key, rank, trial.outcome);
    if (!claims_.contains(place) && !admits(key, trial)) return;
    Claim& claim = claims_.try_emplace(place, Claim{trial, key, rank, 0, round}).first->second;
    claim.events += trial.count;
    // A layer's two passes may each receive their weights, or reduce their results. The step's own
    // count of unscanned calls may not have been read yet.
    claim.is_placed = claim.is_placed || !claim.is_twin() || last_unscanned == kNever ||
                      last_unscanned < static_cast<Step>(trial.step) - 1;
    claim.last_step = std::max(claim.last_step, trial.step);
  }

  /// The first step with a mismatch that there was no room to weigh.
  [[nodiscard]] Step first_unweighed() const noexcept { return first_unweighed_; }

  /// Peers may log the same trial a little later, so claims after `last_round` are held back.
  [[nodiscard]] std::vector<FindingSet::Episode> episodes(std::uint64_t last_round,
                                                          const Excuse& excuse) const {
    std::map<std::uint64_t, std::set<std::uint32_t>> claimants;
    std::map<std::uint64_t, std::set<std::uint32_t>> onsets;
    for (const auto& [place, claim] : claims_) {
      claimants[claim.key].insert(claim.rank);
      if (claim.is_twin()) onsets[claim.first.step].insert(claim.rank);
    }

    // What is usual for an operation says nothing about its family.
    std::vector<const Claim*> unusual;
    std::map<std::uint64_t, std::map<std::uint32_t, std::uint64_t>> families;
    for (const auto& [place, claim] : claims_) {
      if (is_usual(claim, claimants[claim.key].size())) {
        if (has_set_in(claim)) unusual.push_back(&claim);
        continue;
      }
      if (claim.is_twin()) {
        // The job's code has changed, or the layer never was repeatable.
        if (onsets[claim.first.step].size() > 1 ||
            (!claim.first.is_conclusive && !claim.has_recovered))
          continue;
        if (excuse(claim.rank, static_cast<Step>(claim.first.step))) continue;
      }
      if (claim.is_doubtful() && (claim.is_made_up() || claim.events < kRecurring)) continue;
      unusual.push_back(&claim);
      families[claim.first.op_key][claim.rank] += claim.events;
    }

    std::map<std::tuple<std::uint32_t, Check, Grade>, FindingSet::Episode> found;
    for (const Claim* claim : unusual) {
      const auto grade = grade_of(*claim, claimants[claim->key], families[claim->first.op_key]);
      if (!grade || claim->round > last_round) continue;
      const Check check = claim->is_twin() ? Check::kCheckpointing : Check::kRecompute;
      const auto [entry, is_new] = found.try_emplace({claim->rank, check, *grade});
      FindingSet::Episode& episode = entry->second;
      const std::uint64_t events = claim->events + (is_new ? 0 : episode.finding.events);
      const std::uint64_t last_step = std::max(claim->last_step, episode.finding.last_step);
      const bool is_placed =
          claim->is_placed || (!is_new && episode.finding.component == Component::kGpu);
      if (is_new || claim->first.step < episode.finding.first_step)
        episode = episode_of(*claim, check, *grade);
      episode.finding.component = is_placed ? Component::kGpu : Component::kUnplaced;
      episode.finding.events = events;
      episode.finding.last_step = last_step;
    }
    std::vector<FindingSet::Episode> list;
    for (const auto& [place, episode] : found) {
      const auto& [rank, check, grade] = place;
      const auto proof = found.find({rank, check, Grade::kProof});
      // A suspicion adds nothing to a proof, unless it shows the fault earlier.
      if (grade == Grade::kProof || proof == found.end() ||
          episode.finding.first_step < proof->second.finding.first_step) {
        list.push_back(episode);
        if (episode.finding.component == Component::kUnplaced)
          list.back().finding.detail += kReceiptsUnchecked;
      }
    }
    return list;
  }

 private:
  static constexpr std::size_t kMaxRecords = 1 << 18;
  static constexpr std::size_t kMaxClaims = 1 << 16;
  static constexpr std::size_t kMaxRanksKept = 64;
  static constexpr std::size_t kMaxAlike = 4 * (kMaxRanksKept / 2 + 1);  // Of 4 rulings each.
  static constexpr std::uint64_t kSteady = 16;                           // Trials that agreed.
  static constexpr std::uint64_t kRecurring = 3;

  /// Of a kind, a family or a setup.
  struct Record {
    std::vector<std::uint32_t> ranks;
    std::uint64_t agreed = 0;
    std::uint64_t unsteady = 0;
    std::uint64_t scattered = 0;
    std::uint64_t agreed_at_first = 0;  ///< Before any was unsteady.
  };

  /// One rank's mismatches of one sort.
  struct Claim {
    CheckEntry first;
    std::uint64_t key;  ///< Of the trials that it is compared with.
    std::uint32_t rank;
    std::uint64_t events;
    std::uint64_t round;
    std::uint64_t last_step = 0;
    bool has_recovered = false;  ///< The same has agreed on this rank since.
    bool is_placed = false;      ///< Transport cannot have caused them all.

    /// A change that is not exact may be the cause, and no further run has told.
    [[nodiscard]] bool is_doubtful() const noexcept {
      return first.outcome == CheckOutcome::kUnconfirmed && !first.is_unsteady();
    }
    [[nodiscard]] bool is_made_up() const noexcept {
      return first.method == CheckMethod::kProbe || first.method == CheckMethod::kKnownAnswer;
    }
    [[nodiscard]] bool is_twin() const noexcept { return first.method == CheckMethod::kCheckpoint; }
  };

  /// Past `kMaxAlike` claims, so many ranks have one that the mismatch is usual.
  bool admits(std::uint64_t key, const CheckEntry& trial) {
    const auto known = alike_.find(key);
    if (known != alike_.end() && known->second == kMaxAlike) return false;
    if (claims_.size() == kMaxClaims) {
      first_unweighed_ = std::min(first_unweighed_, static_cast<Step>(trial.step));
      return false;
    }
    ++alike_[key];
    return true;
  }

  void note(std::uint64_t key, std::uint32_t rank, const CheckEntry& trial) {
    const std::size_t most = trial.outcome == CheckOutcome::kAgreed ? kMaxRecords : 2 * kMaxRecords;
    if (records_.size() >= most && !records_.contains(key)) return;
    Record& record = records_[key];
    if (record.ranks.size() < kMaxRanksKept && std::ranges::count(record.ranks, rank) == 0)
      record.ranks.push_back(rank);
    record.agreed += trial.outcome == CheckOutcome::kAgreed ? trial.count : 0;
    if (record.unsteady == 0) record.agreed_at_first = record.agreed;
    record.unsteady += trial.is_unsteady() ? trial.count : 0;
    record.scattered += trial.outcome == CheckOutcome::kScattered ? trial.count : 0;
  }

  [[nodiscard]] const Record& record_of(std::uint64_t key) const {
    static const Record none;
    const auto found = records_.find(key);
    return found != records_.end() ? found->second : none;
  }

  /// A bound is tested in every trial of its kind, and only a failure is logged.
  [[nodiscard]] const Record& record_of(const Claim& claim) const {
    if (claim.first.method == CheckMethod::kChecksum) return record_of(claim.first.test_key());
    const bool is_bound = claim.first.method == CheckMethod::kBound;
    return record_of(is_bound ? claim.first.signature : claim.key);
  }

  [[nodiscard]] bool is_usual(const Claim& claim, std::size_t claimants) const {
    const Record& record = record_of(claim);
    if (record.ranks.size() >= 2) return 2 * claimants > record.ranks.size();
    // No peer ran it, so the rank's own past must speak.
    if (claim.first.outcome == CheckOutcome::kRepeatable) return !claim.first.is_conclusive;
    // Now and then a sticky fault strikes most of the further runs too.
    if (kSteady * record.scattered > record.agreed) return true;
    return claim.first.outcome == CheckOutcome::kTransient ? record.unsteady > record.agreed + 1
                                                           : 2 * record.unsteady > record.agreed;
  }

  /// Whether what no peer runs had agreed for too long to have been so unsteady all along. Other
  /// data can do that too, so it proves nothing.
  [[nodiscard]] bool has_set_in(const Claim& claim) const {
    const Record& record = record_of(claim);
    if (record.ranks.size() >= 2 || claim.is_twin() || record.unsteady < kRecurring) return false;
    const auto since = static_cast<double>(record.agreed - record.agreed_at_first);
    const double steadiness = (since + 1) / (since + 1 + static_cast<double>(record.unsteady));
    return record.agreed_at_first >= kSteady &&
           std::pow(steadiness, static_cast<double>(record.agreed_at_first)) < 1e-4;
  }

  [[nodiscard]] std::optional<Grade> grade_of(
      const Claim& claim, const std::set<std::uint32_t>& claimants,
      const std::map<std::uint32_t, std::uint64_t>& family) const {
    if (is_usual(claim, claimants.size())) return Grade::kSuspicion;
    const CheckEntry& trial = claim.first;
    const std::uint64_t events = family.at(claim.rank);
    if (family.size() > 1) {
      // An operation that is seldom inexact spreads a few mismatches over many ranks.
      const bool stands_out = std::ranges::all_of(family, [&](const auto& other) {
        return other.first == claim.rank || events >= 8 * other.second;
      });
      if (!stands_out && 2 * family.size() > record_of(trial.op_key).ranks.size())
        return std::nullopt;
      if (events < kRecurring) return Grade::kSuspicion;
    }
    const Record& record = record_of(claim);
    const auto clean_peers = std::ranges::count_if(
        record.ranks, [&](std::uint32_t rank) { return !claimants.contains(rank); });
    bool proven = false;
    if (claim.is_twin()) {
      proven = trial.is_conclusive && claim.has_recovered && clean_peers >= 1;
    } else if (trial.outcome == CheckOutcome::kTransient) {
      proven = clean_peers >= 2 || record_of(trial.op_key).agreed >= kSteady;
    } else if (trial.outcome == CheckOutcome::kScattered) {
      proven = events >= kRecurring && (clean_peers >= 2 || record.agreed >= kRecurring);
    } else if (trial.outcome == CheckOutcome::kRepeatable) {
      // Peers had the very same made-up operands, but each has its own for a bound.
      proven = trial.is_conclusive || (claim.is_made_up() && clean_peers >= 2);
    }
    return proven ? Grade::kProof : Grade::kSuspicion;
  }

  static FindingSet::Episode episode_of(const Claim& claim, Check check, Grade grade) {
    FindingSet::Episode episode;
    episode.key = mix(claim.rank, check, grade);
    episode.last_clean = static_cast<Step>(claim.first.step) - 1;
    episode.sampled = true;
    Finding& finding = episode.finding;
    finding.grade = grade;
    finding.check = check;
    finding.rank = static_cast<int>(claim.rank);
    finding.site = claim.first.site;
    finding.first_step = claim.first.step;
    finding.detail = describe(claim.first);
    return episode;
  }

  std::unordered_map<std::uint64_t, Record> records_;
  std::map<std::tuple<std::uint64_t, std::uint64_t, std::uint32_t, CheckOutcome>, Claim> claims_;
  std::unordered_map<std::uint64_t, std::size_t> alike_;  ///< How many claims have each key.
  Step first_unweighed_ = kForever;
};

}  // namespace sdcwatch::detail
