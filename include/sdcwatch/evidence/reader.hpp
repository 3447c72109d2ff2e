#pragma once

#include <sdcwatch/evidence/folder.hpp>
#include <sdcwatch/evidence/journal.hpp>

namespace sdcwatch::detail {

/// Reads one run through its segments. Whatever it cannot read comes as a `Drop`. Names and groups
/// may come more than once; headers and trailers stay inside, but for the one that closes the log.
/// The checks that the log has lost come first, from the journal.
class LogReader final : public EntrySource {
 public:
  LogReader(std::shared_ptr<const RunLog> run, std::size_t buffer_bytes)
      : run_(std::move(run)),
        buffer_bytes_(buffer_bytes),
        first_segment_(run_->segments.begin()->first),
        segment_(first_segment_),
        missing_(segment_),
        cursor_(run_->segments.begin()->second, buffer_bytes) {
    if (!run_->journal.empty()) journal_.emplace(run_->journal, 0);
  }

  Status next(Entry& entry, bool live) override {
    if (next_lost_check(entry)) return Status::kEntry;
    while (!ended_) {
      if (next_definition(entry)) return Status::kEntry;
      std::uint64_t skipped = 0;
      if (!read(cursor_, entry, skipped)) {
        if (leave_unfinished_segment()) continue;
        if (live) return Status::kNotYet;
        ended_ = true;
      } else if (skipped != std::exchange(reported_, 0)) {
        cursor_.step_back();
        // Parts of one write can reach another host out of order, so a hole may yet be filled.
        if (live && ++looks_ <= kLooksAtAHole) return Status::kNotYet;
        return report_damage(entry, skipped);
      } else if (accept(entry)) {
        return Status::kEntry;
      }
    }
    return Status::kEnd;
  }

 private:
  static constexpr int kLooksAtAHole = 3;

  bool read(SegmentCursor& cursor, Entry& entry, std::uint64_t& skipped) {
    try {
      return cursor.next(entry, skipped);
    } catch (const std::system_error&) {
      return false;  // It is missing or unreadable, which shows as an unfinished segment.
    }
  }

  bool next_lost_check(Entry& entry) {
    for (std::uint64_t skipped = 0; journal_ && read(*journal_, entry, skipped);) {
      if (std::holds_alternative<CheckEntry>(entry)) return true;
    }
    journal_.reset();
    return false;
  }

  /// False for entries that only the reader needs.
  bool accept(Entry& entry) {
    looks_ = 0;
    if (std::holds_alternative<Header>(entry)) return false;
    if (std::holds_alternative<GroupEntry>(entry) || std::holds_alternative<NameEntry>(entry))
      return true;
    // These tell what the earlier segments held, which is lost only if we started after them.
    const auto* drop = std::get_if<Drop>(&entry);
    if (drop != nullptr && drop->cause == DropCause::kSizeCap)
      return segment_ == first_segment_ && std::exchange(missing_, 0) != 0;
    if (drop != nullptr && drop->cause == DropCause::kRemovedProof)
      return segment_ == first_segment_;
    if (missing_ != 0) {
      cursor_.step_back();
      const auto* record = std::get_if<Record>(&entry);
      entry = Drop{DropCause::kMissingSegment, std::exchange(missing_, 0), step_,
                   record != nullptr ? std::max(step_, record->label.step) : step_};
      return true;
    }
    if (const auto* record = std::get_if<Record>(&entry)) step_ = record->label.step;
    if (const auto* trailer = std::get_if<Trailer>(&entry)) {
      ended_ = trailer->closed;
      if (!ended_) open(segment_ + 1);
      return ended_;
    }
    return true;
  }

  /// Replaces `entry` by a `Drop` for the damage before it. The cursor will give the entry again.
  Status report_damage(Entry& entry, std::uint64_t skipped) {
    const auto* record = std::get_if<Record>(&entry);
    const std::uint64_t next_step = record != nullptr ? record->label.step : step_;
    entry =
        Drop{DropCause::kDamaged, skipped, std::min(step_, next_step), std::max(step_, next_step)};
    reported_ = skipped;
    if (!std::exchange(searched_, true)) search_.emplace(cursor_.path(), buffer_bytes_);
    return Status::kEntry;
  }

  /// After damage, the second copies of the names and groups are fetched from further on.
  bool next_definition(Entry& entry) {
    for (std::uint64_t skipped = 0; search_ && read(*search_, entry, skipped);) {
      if (std::holds_alternative<NameEntry>(entry) || std::holds_alternative<GroupEntry>(entry)) {
        return true;
      }
    }
    search_.reset();
    return false;
  }

  /// A segment without a trailer is over once a later one exists.
  bool leave_unfinished_segment() {
    const auto later = run_->segments.upper_bound(segment_);
    if (later == run_->segments.end()) return false;
    missing_ += later->first - segment_;
    open(later->first);
    return true;
  }

  /// The next segment's name is known, so following a job needs no listing to find it.
  void open(std::uint64_t segment) {
    const auto listed = run_->segments.find(segment);
    cursor_ = {listed != run_->segments.end()
                   ? listed->second
                   : cursor_.path().parent_path() / segment_name(run_->identity, segment),
               buffer_bytes_};
    segment_ = segment;
    searched_ = false;
  }

  std::shared_ptr<const RunLog> run_;
  std::size_t buffer_bytes_;
  std::uint64_t first_segment_;
  std::uint64_t segment_;
  std::uint64_t missing_;  ///< Segments not read to their end, and not yet reported.
  SegmentCursor cursor_;
  std::optional<SegmentCursor> search_;
  std::optional<SegmentCursor> journal_;
  std::uint64_t step_ = 0;
  std::uint64_t reported_ = 0;  ///< Bad bytes before the next entry that were reported already.
  int looks_ = 0;
  bool searched_ = false;
  bool ended_ = false;
};

}  // namespace sdcwatch::detail
