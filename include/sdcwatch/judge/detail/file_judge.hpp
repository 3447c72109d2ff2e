#pragma once

#include <sdcwatch/evidence/reader.hpp>
#include <sdcwatch/judge/detail/judge.hpp>
#include <sdcwatch/judge/detail/verdict/judgement.hpp>

namespace sdcwatch::detail {

/// Opens an attempt's logs. Larger buffers mean fewer reads; together they take at most 256 MiB.
inline std::vector<RankLog> open_logs(const Attempt& attempt,
                                      std::size_t max_buffer_bytes = 256 << 10) {
  const std::size_t buffer_bytes = std::min((256 << 20) / attempt.size(), max_buffer_bytes);
  std::vector<RankLog> logs;
  for (const auto& log : attempt)
    logs.push_back(
        {log->identity, std::make_unique<LogReader>(log, buffer_bytes), !log->journal.empty()});
  return logs;
}

/// A `Judge` on files. It adds what earlier judges saw in the steps that the size cap has removed,
/// and stores what it sees itself for as long as the cap may remove more.
class FileJudge {
 public:
  FileJudge(const Attempt& logs, Workers& workers, std::size_t max_buffer_bytes = 256 << 10)
      : judge_(open_logs(logs, max_buffer_bytes), workers), judgements_(logs) {}

  [[nodiscard]] Judge& judge() noexcept { return judge_; }

  [[nodiscard]] std::vector<Finding> findings() {
    const auto is_capped = [](const RankCursor& cursor) {
      return cursor.drops().contains(DropCause::kSizeCap);
    };
    if (std::ranges::none_of(judge_.cursors(), is_capped)) return judge_.findings();
    AttemptVerdict verdict = judge_.so_far();
    judgements_.recall(verdict);
    return verdict.findings;
  }

  [[nodiscard]] AttemptVerdict as_if_closed() {
    AttemptVerdict verdict = judge_.as_if_closed();
    judgements_.recall(verdict);
    return verdict;
  }

  /// Call it now and then while the job runs. It does nothing unless more steps have been judged.
  void store() {
    if (std::exchange(stored_step_, judge_.step()) == judge_.step() || is_closed()) return;
    AttemptVerdict verdict = judge_.so_far();
    judgements_.recall(verdict);
    store(verdict);
  }

  /// Judges all that is left. Call it once.
  AttemptVerdict finish() {
    AttemptVerdict verdict = judge_.finish();
    judgements_.recall(verdict);
    // A judge that has followed the job may be the only one to have seen all of it.
    if (!is_closed() || stored_step_ != kNever) store(verdict);
    return verdict;
  }

  /// Why the last judgement could not be stored. Empty if it was.
  [[nodiscard]] const std::string& trouble() const noexcept { return trouble_; }

 private:
  [[nodiscard]] bool is_closed() const {
    return std::ranges::all_of(judge_.cursors(), &RankCursor::closed);
  }

  void store(const AttemptVerdict& verdict) {
    try {
      trouble_.clear();
      judgements_.store(verdict);
    } catch (const std::system_error& error) {
      trouble_ = error.what();
    }
  }

  Judge judge_;
  Judgements judgements_;
  Step stored_step_ = kNever;
  std::string trouble_;
};

}  // namespace sdcwatch::detail
