#pragma once

// A rank's journal: a small file beside its log, for what must outlast the size cap and a full
// disk. It has the frames of a segment, and holds
//
//   - the header, and all entries about checkpoints and weights;
//   - the first checks of each sort, but only once the log has lost them. From those the judge
//     names a faulty GPU, however long ago it failed.

#include <sdcwatch/evidence/paths.hpp>
#include <sdcwatch/evidence/segment.hpp>
#include <unordered_map>

namespace sdcwatch::detail {

/// Appends to a journal. What cannot be written now is kept, and written by a later `flush`.
class JournalWriter {
 public:
  JournalWriter(const std::filesystem::path& folder, const Header& header)
      : path_(folder / journal_name(header.identity)), waiting_(kFileMagic) {
    encode(waiting_, header);
  }

  template <class Type>
  void add(const Type& entry) {
    encode(waiting_, entry);
  }
  void add_frames(std::string_view frames) { waiting_ += frames; }

  /// Whether the journal would take this check, should the log lose it. Agreements, likely proofs
  /// and other mismatches each have room of their own, so that none crowds the others out.
  [[nodiscard]] bool wants(const CheckEntry& check) {
    const bool has_agreed = check.outcome == CheckOutcome::kAgreed;
    const bool may_prove = !check.may_be_rounding &&
                           (check.outcome == CheckOutcome::kTransient || check.is_conclusive);
    std::size_t& total = totals_[has_agreed ? 0 : may_prove ? 1 : 2];
    if (total == kMaxChecks) return false;
    std::size_t& alike = alike_[mix(check.test_key(), check.outcome, check.may_be_rounding)];
    if (alike == (has_agreed ? kMaxAgreementsAlike : kMaxMismatchesAlike)) return false;
    ++alike;
    ++total;
    return true;
  }

  /// Throws `std::system_error`.
  void flush(bool durable) {
    if (waiting_.empty()) return;
    if (!file_) {
      std::filesystem::create_directories(path_.parent_path());
      file_.emplace(File::create(path_));
    }
    // A failed write may have stored a part, which must not be stored twice.
    if (std::exchange(has_failed_, true)) {
      const std::uint64_t part = std::max(written_, file_size(path_)) - written_;
      waiting_.erase(0, part);
      written_ += part;
    }
    file_->append(waiting_);
    has_failed_ = false;
    written_ += std::exchange(waiting_, {}).size();
    if (written_ + kReserve / 2 > reserved_) file_->reserve(reserved_ = written_ + kReserve);
    if (durable) file_->sync();
  }

 private:
  static constexpr std::size_t kMaxChecks = 8192;
  static constexpr std::size_t kMaxAgreementsAlike = 7;  // They stand for 64 checks.
  static constexpr std::size_t kMaxMismatchesAlike = 16;
  static constexpr std::uint64_t kReserve = 16 << 10;  ///< Room for the time when the disk is full.

  std::filesystem::path path_;
  std::optional<File> file_;
  std::string waiting_;
  std::uint64_t written_ = 0;
  std::uint64_t reserved_ = 0;
  bool has_failed_ = false;
  std::size_t totals_[3] = {};
  std::unordered_map<std::uint64_t, std::size_t> alike_;
};

/// Calls `visit(Entry&)` for each intact entry of a journal. One that cannot be read has none.
template <class Visit>
void read_journal(const std::filesystem::path& path, Visit&& visit) {
  if (path.empty()) return;
  SegmentCursor cursor(path, 16 << 10);
  Entry entry;
  try {
    for (std::uint64_t skipped = 0; cursor.next(entry, skipped);) visit(entry);
  } catch (const std::system_error&) {
    return;
  }
}

}  // namespace sdcwatch::detail
