#pragma once

// What a judge has concluded about an attempt, kept beside the logs for the time when the size cap
// has removed the steps themselves.
//
// While the logs are whole, a judgement has no say, so a verdict still depends on them alone. Each
// judge writes a new file, and then removes those that it has taken in. So two that run at once
// lose nothing of each other's.

#include <random>
#include <sdcwatch/evidence/attempts.hpp>
#include <sdcwatch/evidence/file.hpp>
#include <sdcwatch/evidence/paths.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>
#include <sdcwatch/judge/detail/verdict/judgement_file.hpp>

namespace sdcwatch::detail {

/// The judgements on one attempt: those that were on disk when it was opened, and this judge's.
class Judgements {
 public:
  explicit Judgements(Attempt logs) : logs_(std::move(logs)) {}

  /// Adds to a verdict what earlier judges saw in the steps that the logs no longer have, and a
  /// doubt for those that nobody saw.
  void recall(AttemptVerdict& verdict) {
    const auto removed = std::ranges::find(verdict.gaps, "size_cap", &Gap::kind);
    if (removed == verdict.gaps.end()) return;
    const auto lost = static_cast<Step>(removed->last_step.value_or(0));
    read_all();
    for (const auto& earlier : known_) take_in(verdict, earlier.second, lost);
    std::ranges::stable_sort(verdict.findings, {}, &Finding::first_step);

    std::ranges::sort(verdict.judged);
    Step unjudged = verdict.resumed_at;
    for (const auto& [first, last] : verdict.judged) {
      if (first <= unjudged) unjudged = std::max(unjudged, last + 1);
    }
    if (unjudged > lost) {
      std::erase_if(verdict.gaps, [](const Gap& gap) { return gap.kind == "size_cap"; });
    } else {
      verdict.add_unchecked(Doubt::Kind::kUnjudged, unjudged,
                            "steps that the size cap removed before anyone had judged them", lost);
    }
  }

  /// Stores a verdict that has been through `recall`. Throws `std::system_error`.
  void store(const AttemptVerdict& verdict) {
    // Without a journal, the logs are of a release whose folders have no judgements.
    if (logs_[0]->journal.empty()) return;
    std::random_device random;
    const std::filesystem::path path =
        folder() / fmt::format("{}{:08x}{}", prefix(), random(), kJudgementExtension);
    write_whole(path, encode_judgement(verdict), 0666);
    // One that covers steps which this judge has not seen may have been written a moment ago.
    read_all();
    for (auto at = known_.begin(); at != known_.end();) {
      std::error_code ignored;
      const bool is_outdated = at->first != path && covers(verdict, at->second);
      if (is_outdated) remove(at->first, ignored);
      at = is_outdated ? known_.erase(at) : std::next(at);
    }
  }

  /// The findings of the judges that have followed the attempt, or nothing if none has.
  [[nodiscard]] std::optional<std::vector<Finding>> stored_findings() {
    read_all();
    if (known_.empty()) return std::nullopt;
    std::vector<Finding> all;
    for (const auto& earlier : known_) {
      for (const Finding& finding : earlier.second.findings) all.push_back(with_device(finding));
    }
    return all;
  }

 private:
  /// A judge that starts in the middle of a log takes this long to learn what is usual.
  static constexpr Step kWarmUpSteps = 64;

  [[nodiscard]] std::filesystem::path folder() const {
    return logs_[0]->segments.rbegin()->second.parent_path();
  }
  [[nodiscard]] std::string prefix() const {
    return fmt::format("judged-{:016x}-", logs_[0]->identity.run);
  }

  static bool covers(const AttemptVerdict& later, const AttemptVerdict& earlier) {
    return std::ranges::all_of(earlier.judged, [&](const auto& range) {
      return std::ranges::any_of(joined(later.judged), [&](const auto& own) {
        return own.first <= range.first && range.second <= own.second;
      });
    });
  }

  /// `lost` is the last step that some rank's log lacks.
  void take_in(AttemptVerdict& verdict, const AttemptVerdict& earlier, Step lost) const {
    const auto is_lost = [&](Step step) { return step <= lost + kWarmUpSteps; };
    const auto forget = [&](const std::string& id) {
      std::erase_if(verdict.doubts,
                    [&](const Doubt& doubt) { return fmt::format("{:016x}", doubt.id) == id; });
    };
    for (Finding finding : earlier.findings) {
      const auto first = static_cast<Step>(finding.first_step);
      const auto same = std::ranges::find(verdict.findings, finding.id, &Finding::id);
      // Where the evidence is still there, it may have withdrawn the finding.
      const bool needs_a_past =
          finding.check == Check::kStatistics || finding.check == Check::kReplica;
      if (first > lost && !(needs_a_past && is_lost(first) && same == verdict.findings.end()))
        continue;
      if (same != verdict.findings.end()) {
        finding.events = std::max(finding.events, same->events);
        finding.last_step = std::max(finding.last_step, same->last_step);
      }
      // Replicas that a fault has parted look as if they had never agreed.
      const bool parts_replicas =
          finding.check == Check::kReplica || finding.check == Check::kConservation;
      std::erase_if(verdict.findings, [&](const Finding& fresh) {
        const bool is_effect = parts_replicas && fresh.check == Check::kReplica &&
                               fresh.first_step > finding.first_step &&
                               is_lost(static_cast<Step>(fresh.first_step)) &&
                               !is_remembered(fresh);
        if (is_effect || fresh.id == finding.id) forget(fresh.id);
        return is_effect || fresh.id == finding.id;
      });
      for (const auto& other : known_) {
        for (Doubt doubt : other.second.doubts) {
          if (fmt::format("{:016x}", doubt.id) != finding.id) continue;
          doubt.until = static_cast<Step>(finding.last_step);
          add_doubt(verdict, std::move(doubt));
        }
      }
      verdict.findings.push_back(with_device(std::move(finding)));
    }
    for (const Doubt& doubt : earlier.doubts) {
      if (doubt.kind == Doubt::Kind::kUnchecked && doubt.seen_at <= lost) add_doubt(verdict, doubt);
    }
    for (const Gap& gap : earlier.gaps) {
      const auto is_same = [&](const Gap& other) {
        return other.kind == gap.kind && (gap.kind != "unwatched" || other.detail == gap.detail);
      };
      if (static_cast<Step>(gap.first_step.value_or(0)) <= lost &&
          std::ranges::none_of(verdict.gaps, is_same))
        verdict.gaps.push_back(gap);
    }
    if (earlier.replicas_agreed != kForever && verdict.replicas_agreed < earlier.replicas_agreed) {
      verdict.replicas_agreed = earlier.replicas_agreed;
      for (Doubt& doubt : verdict.doubts) {
        if (doubt.rests_on_replicas && doubt.kind == Doubt::Kind::kUnfinished)
          doubt.clear_up_to(earlier.replicas_agreed);
      }
    }
    verdict.judged.insert(verdict.judged.end(), earlier.judged.begin(), earlier.judged.end());
  }

  /// A judgement has only the rank, since the logs say which device that was.
  [[nodiscard]] Finding with_device(Finding finding) const {
    const auto log = std::ranges::find_if(logs_, [&](const auto& each) {
      return std::cmp_equal(each->identity.rank, finding.rank.value_or(-1));
    });
    if (log == logs_.end()) finding.rank.reset();
    if (log != logs_.end()) name_device(finding, (*log)->identity);
    return finding;
  }

  [[nodiscard]] bool is_remembered(const Finding& finding) const {
    return std::ranges::any_of(known_, [&](const auto& each) {
      return std::ranges::count(each.second.findings, finding.id, &Finding::id) != 0;
    });
  }

  /// Of two versions of one doubt, the one that reaches further back stays.
  static void add_doubt(AttemptVerdict& verdict, Doubt doubt) {
    const auto same = std::ranges::find_if(verdict.doubts, [&](const Doubt& other) {
      return other.id == doubt.id && other.what == doubt.what;
    });
    if (same == verdict.doubts.end()) return verdict.doubts.push_back(std::move(doubt));
    same->last_clean = std::min(same->last_clean, doubt.last_clean);
    same->until = std::max(same->until, doubt.until);
  }

  void read_all() {
    std::error_code error;
    for (std::filesystem::directory_iterator at(folder(), error), end; !error && at != end;
         at.increment(error)) {
      const std::filesystem::path& path = at->path();
      if (!path.filename().native().starts_with(prefix()) ||
          path.extension() != kJudgementExtension || known_.contains(path))
        continue;
      try {
        std::string bytes(std::min<std::uintmax_t>(file_size(path), 256 << 20), '\0');
        bytes.resize(File::open(path).read_at(0, bytes.data(), bytes.size()));
        known_.emplace(path, decode_judgement(bytes));
      } catch (const std::system_error&) {
        continue;  // Another judge has replaced it. Otherwise its steps count as not judged.
      }
    }
  }

  Attempt logs_;
  std::map<std::filesystem::path, AttemptVerdict> known_;
};

}  // namespace sdcwatch::detail
