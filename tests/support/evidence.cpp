#include "evidence.hpp"

#include <sdcwatch/judge/analyze.hpp>

namespace test {

using namespace sdcwatch;
using namespace sdcwatch::detail;

Verdict judge(const std::filesystem::path& folder, const std::string& job, unsigned threads,
              bool is_timed) {
  Verdict verdict = analyze(folder, {job, threads});
  if (!is_timed)
    std::erase_if(verdict.findings,
                  [](const Finding& each) { return each.kind == FindingKind::kSlow; });
  return verdict;
}

std::vector<Saved> checkpoints_of(const std::filesystem::path& folder, const std::string& job) {
  Analysis analysis(folder, job, 1);
  analysis.refresh();
  std::vector<Saved> list;
  for (const Checkpoint& each : analysis.finish().checkpoints)
    list.push_back(
        {std::filesystem::path(each.parts[0].last.path).filename(), each.doubts.empty(), each.why});
  return list;
}

std::string gaps_of(const Verdict& verdict) {
  std::string text;
  for (const Gap& gap : verdict.gaps) text += (text.empty() ? "" : "; ") + gap.kind;
  return text;
}

std::string findings_of(const Verdict& verdict) {
  std::string text;
  for (const Finding& f : verdict.findings) {
    text += fmt::format("{}{} {} {} {}@{}", text.empty() ? "" : "; ", to_string(f.grade),
                        to_string(f.check), to_string(f.component),
                        f.rank ? std::to_string(*f.rank) : "nobody", f.first_step);
  }
  return text;
}

std::uint64_t Log::lost(DropCause cause) const {
  std::uint64_t total = 0;
  for (const Drop& drop : losses) total += drop.cause == cause ? drop.count : 0;
  return total;
}

Log read_log(const std::filesystem::path& folder, std::uint32_t rank) {
  Log log;
  EvidenceFolder evidence(folder);
  if (!evidence.refresh()) return log;
  const Attempt latest = evidence.attempts().back();
  for (const auto& run : latest) {
    if (run->identity.rank != rank) continue;
    log.identity = run->identity;
    LogReader reader(run, 0);
    for (Entry entry; reader.next(entry, false) == EntrySource::Status::kEntry;) {
      if (const auto* record = std::get_if<Record>(&entry)) {
        record->label.kind == Kind::kStep ? log.ended_steps.push_back(record->label.step)
                                          : log.records.push_back(*record);
      }
      if (const auto* drop = std::get_if<Drop>(&entry)) log.losses.push_back(*drop);
      if (const auto* name = std::get_if<NameEntry>(&entry)) log.names[name->index] = name->name;
      if (const auto* group = std::get_if<GroupEntry>(&entry)) log.groups[group->index] = *group;
      if (const auto* stats = std::get_if<VerifyStats>(&entry)) log.operations += stats->seen;
      if (const auto* check = std::get_if<CheckEntry>(&entry))
        log.mismatches += check->outcome != CheckOutcome::kAgreed ? 1 : 0;
      log.closed = std::holds_alternative<Trailer>(entry);
    }
  }
  return log;
}

}  // namespace test
