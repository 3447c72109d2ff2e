#pragma once

// Attributes the judge's findings, which name ranks, to the cards and nodes that the ledger knows.

#include <sdcwatch/judge/detail/verdict/diagnoses.hpp>

#include "common/text.hpp"
#include "job/judging.hpp"
#include "trust.hpp"

namespace sdcwatch::fleet {

/// Builds the ledger's report on the admitted part of one attempt.
class Attribution {
 public:
  Attribution(const cli::AttemptJudge& judge, const detail::Attempt& runs,
              const Admission& admission, Time now)
      : judge_(judge),
        runs_(runs),
        diagnoses_(admission.diagnoses),
        refused_runs_(admission.refused_runs),
        now_(now) {}

  /// Moves the report out, so call it only once.
  AttemptReport report(detail::AttemptVerdict verdict) {
    const detail::Identity& first = runs_.at(0)->identity;
    report_.job = cli::as_utf8(first.job_key());
    report_.family = cli::as_utf8(first.job_name.empty() ? first.job_id : first.job_name);
    report_.ranks = first.world_size;
    report_.extent = 2 * std::ssize(diagnoses_);
    for (const detail::RankCursor& cursor : judge_.cursors()) add_run(cursor);
    add_diagnoses(verdict, runs_, diagnoses_);
    for (const Finding& finding : verdict.findings) {
      for (const int rank : suspects_of(finding)) attribute(finding, rank);
      const bool is_path = finding.component == Component::kPath;
      if (finding.kind == FindingKind::kNumeric &&
          (is_path || finding.component == Component::kSoftware)) {
        report_.other_causes.push_back(
            {std::string(is_path ? "" : to_string(finding.check)),
             static_cast<std::int64_t>(finding.first_step),
             static_cast<std::int64_t>(std::max(finding.first_step, finding.last_step))});
      }
    }
    return std::move(report_);
  }

 private:
  static constexpr std::size_t kMaxSuspects = 8;

  /// Clamps a time from a log to the present, so that a clock that runs ahead cannot keep evidence
  /// fresh.
  [[nodiscard]] Time moment(std::uint64_t unix_ms) const {
    return static_cast<Time>(
        std::clamp<std::uint64_t>(unix_ms, 1, static_cast<std::uint64_t>(now_)));
  }

  void add_run(const detail::RankCursor& cursor) {
    using detail::DropCause;
    const detail::Identity& who = cursor.identity();
    report_.extent +=
        2 * (std::clamp<detail::Step>(cursor.last_step(), -1, detail::Step{1} << 40) + 1);
    if (refused_runs_.contains(run_id(who))) {
      report_.is_whole = false;
      return;
    }
    cursors_.push_back(&cursor);
    const std::string node = cli::as_utf8(who.node_id);
    const Time started = moment(who.started_ns / 1'000'000);
    // A rank that has recorded nothing earns its card no exposure.
    const bool has_records = cursor.last_recorded_step() != detail::kNever;
    report_.runs.push_back(
        {run_id(who), cli::as_utf8(device_of(who)), node, cli::as_utf8(who.software), who.rank,
         started, has_records ? std::max(started, moment(cursor.timestamp().unix_ms)) : started,
         cli::as_utf8(who.gpu_model)});
    for (const DropCause cause :
         {DropCause::kSizeCap, DropCause::kDamaged, DropCause::kMissingSegment})
      report_.is_whole = report_.is_whole && !cursor.drops().contains(cause);
  }

  /// The ranks that the finding counts against. For an unplaced proof, those are the ranks on its
  /// smallest sides, unless there are more than `kMaxSuspects`.
  static std::vector<int> suspects_of(const Finding& finding) {
    if (finding.component == Component::kSoftware) return {};
    if (finding.kind != FindingKind::kNumeric && finding.component == Component::kUnplaced)
      return {};
    if (finding.rank) return {*finding.rank};
    std::vector<int> ranks;
    if (finding.component != Component::kUnplaced || finding.grade != Grade::kProof) return ranks;
    for (const std::vector<int>& side : finding.sides) {
      if (side.size() == finding.sides.back().size())
        ranks.insert(ranks.end(), side.begin(), side.end());
    }
    return ranks.size() <= kMaxSuspects ? ranks : std::vector<int>();
  }

  void attribute(const Finding& finding, int rank) {
    const auto run = std::ranges::lower_bound(report_.runs, rank, {}, &AttemptReport::Run::rank);
    if (run == report_.runs.end() || run->rank != rank) return;
    const auto index = static_cast<std::size_t>(run - report_.runs.begin());
    const detail::RankCursor& cursor = *cursors_[index];
    // A network path includes switches and other nodes, so a proof against it is only a suspicion
    // of this node.
    const bool is_path = finding.component == Component::kPath;
    const auto count = [](std::uint64_t number) {
      return static_cast<std::int64_t>(std::clamp<std::uint64_t>(number, 1, detail::kMaxCount));
    };
    const bool is_sampled =
        finding.check == Check::kRecompute || finding.check == Check::kCheckpointing;
    AttemptReport::Finding attributed{
        .run = index,
        .id = finding.id,
        .card = is_path || finding.component == Component::kNode ? run->node + '/' : run->card,
        .strength =
            finding.grade == Grade::kProof && !is_path ? Strength::kProof : Strength::kSuspicion,
        .is_placed = finding.rank &&
                     (finding.grade != Grade::kProof || finding.component != Component::kUnplaced),
        .events = count(finding.events),
        .trials = count(
            is_sampled ? cursor.verify_tally(finding.check == Check::kCheckpointing).checked
                       : static_cast<std::uint64_t>(cursor.last_step() - cursor.first_step() + 1)),
        .first_at = moment(judge_.unix_ms_at(finding.first_step)),
        .last_at = moment(judge_.unix_ms_at(std::max(finding.first_step, finding.last_step))),
        .grade = std::string(to_string(finding.grade)),
        .component = std::string(to_string(finding.component)),
        .check = std::string(to_string(finding.check)),
        .step = static_cast<std::int64_t>(finding.first_step),
        .site = cli::as_utf8(finding.site),
        .detail = cli::as_utf8(finding.detail),
        .kind = std::string(to_string(finding.kind))};
    for (const auto& [name, diagnosis] : diagnoses_) {
      if (finding.check != Check::kReplay ||
          diagnosis.verdict != detail::ReplayVerdict::kHardware ||
          diagnosis.run != cursor.identity().run || diagnosis.step != finding.first_step) {
        continue;
      }
      attributed.strength = Strength::kReplay;
      attributed.trials = count(diagnosis.runs / std::max<std::uint64_t>(1, diagnosis.failures));
      if (diagnosis.unix_ms != 0)
        attributed.first_at = attributed.last_at = moment(diagnosis.unix_ms);
    }
    report_.findings.push_back(std::move(attributed));
  }

  const cli::AttemptJudge& judge_;
  const detail::Attempt& runs_;
  const Diagnoses& diagnoses_;
  const std::set<std::string>& refused_runs_;
  Time now_;
  std::vector<const detail::RankCursor*> cursors_;  ///< One for each run of the report.
  AttemptReport report_;
};

}  // namespace sdcwatch::fleet
