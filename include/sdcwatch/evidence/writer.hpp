#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <sdcwatch/evidence/journal.hpp>
#include <vector>

namespace sdcwatch::detail {

/// Writes one rank's log in batches, and its journal. A failed write costs its batch, which the
/// next segment reports. Not thread-safe.
class LogWriter {
 public:
  using NameLookup = std::function<std::string(std::uint32_t)>;
  using ErrorHandler = std::function<void(const char*)>;

  static constexpr std::size_t kBatchBytes = 256 << 10;

  LogWriter(const std::filesystem::path& out, Identity identity, std::uint64_t max_bytes,
            NameLookup name_of, ErrorHandler on_error)
      : folder_(out / folder_name(identity.node_id)),
        header_{kFormatVersion, 0, std::move(identity)},
        journal_(folder_, header_),
        max_bytes_(max_bytes),
        name_of_(std::move(name_of)),
        on_error_(std::move(on_error)) {
    begin_segment();
  }

  void add(const GroupEntry& group) {
    groups_.push_back(group);
    define(group);
  }

  void add(const Drop& drop) {
    encode(batch_, drop);
    widen(unwritten_, drop);
    added();
  }

  void add(const Record& record) {
    const Label& label = record.label;
    if (is_named(label)) {
      if (label.site >= named_.size()) named_.resize(std::size_t{label.site} + 1);
      if (!named_[label.site]) define(NameEntry{label.site, name_of_(label.site)});
      named_[label.site] = true;
    }
    add_of_step(record, label.step);
  }

  /// These entries are no evidence, so a failed write does not count them as dropped.
  template <class Timing>
    requires std::same_as<Timing, Timestamp> || std::same_as<Timing, StepTiming> ||
             std::same_as<Timing, Heartbeat> || std::same_as<Timing, OverheadEntry> ||
             std::same_as<Timing, KernelEntry>
  void add(const Timing& timing) {
    encode(batch_, timing);
    added();
  }

  void add(const CheckEntry& check) {
    if (journal_.wants(check)) encode(unwritten_checks_, check);
    add_of_step(check, check.step);
  }
  void add(const CallDigest& call) { add_of_step(call, call.step); }
  void add(const SmEntry& sms) { add_of_step(sms, sms.step); }
  void add(const OnsetEntry& onset) { add_of_step(onset, onset.step); }
  void add(const ActEntry& act) { add_of_step(act, act.step); }
  void add(const VerifyStats& stats) { add_of_step(stats, stats.step); }
  void add(const WeightsEntry& weights) { journal_.add(weights); }

  /// The log has the saves too, since a rank that is saving is not hung.
  void add(const CheckpointEntry& checkpoint) {
    journal_.add(checkpoint);
    if (checkpoint.state != Saving::kLoaded) add_of_step(checkpoint, checkpoint.step);
  }

  /// Writes the batch. `durable` also waits until the disk has it.
  void flush(bool durable = false) {
    flush_journal(durable);
    if (batch_.empty() && !(durable && file_)) return;
    try {
      if (!file_) {
        std::filesystem::create_directories(folder_);
        file_.emplace(File::create(path_of(header_.segment)));
      }
      file_->append(batch_);
      if (durable) file_->sync();
    } catch (const std::system_error& error) {
      on_error_(error.what());
      return abandon_segment();
    }
    current_.bytes += batch_.size();
    current_.checks += std::exchange(unwritten_checks_, {});
    widen(written_, unwritten_);
    unwritten_ = failed_ = {DropCause::kWriteFailed};
    batch_.clear();
  }

  void close(bool has_crashed = false) { end_segment({true, has_crashed}); }

  /// Whether the log has grown to a quarter of its cap.
  [[nodiscard]] bool is_quarter_full() const noexcept { return 4 * kept_bytes_ >= max_bytes_; }

 private:
  struct Segment {
    std::uint64_t index = 0;
    std::uint64_t bytes = 0;
    std::string checks{};  ///< The frames that go to the journal when the segment is removed.
  };

  /// Definitions are written a second time this far on, so that no one bad disk block loses them.
  static constexpr std::uint64_t kRepeatDistance = 8 << 10;

  static void widen(Drop& total, const Drop& more) noexcept {
    if (more.count != 0) total.widen(more);
  }

  [[nodiscard]] std::filesystem::path path_of(std::uint64_t segment) const {
    return folder_ / segment_name(header_.identity, segment);
  }
  [[nodiscard]] std::uint64_t position() const noexcept { return current_.bytes + batch_.size(); }
  [[nodiscard]] std::uint64_t segment_bytes() const noexcept { return max_bytes_ / 8; }

  template <class Definition>
  void define(const Definition& definition) {
    const std::size_t start = batch_.size();
    encode(batch_, definition);
    to_repeat_.append(batch_, start);
    repeat_at_ = position() + kRepeatDistance;
  }

  template <class Type>
  void add_of_step(const Type& entry, std::uint64_t step) {
    encode(batch_, entry);
    widen(unwritten_, {DropCause::kWriteFailed, 1, step, step});
    added();
  }

  /// Call it after adding to the batch. It flushes, or ends the segment, when that is due.
  void added() {
    if (!to_repeat_.empty() && position() >= repeat_at_) batch_ += std::exchange(to_repeat_, {});
    if (position() + to_repeat_.size() + kMaxFrame >= segment_bytes()) {
      end_segment({});
    } else if (batch_.size() >= kBatchBytes) {
      flush();
    }
  }

  /// Starts a segment with all the definitions, since the size cap may remove the earlier ones.
  void begin_segment() {
    current_ = {header_.segment, 0};
    batch_ = kFileMagic;
    to_repeat_.clear();
    named_.clear();
    define(header_);
    for (const GroupEntry& group : groups_) define(group);
    for (const Drop& drop : {written_, failed_}) {
      if (drop.count != 0) encode(batch_, drop);
    }
  }

  void flush_journal(bool durable) {
    try {
      journal_.flush(durable);
    } catch (const std::system_error& error) {
      on_error_(error.what());
    }
  }

  void end_segment(Trailer trailer) {
    batch_ += std::exchange(to_repeat_, {});
    encode(batch_, trailer);
    flush(trailer.closed);
    if (file_ && !trailer.closed) next_segment();
  }

  void next_segment() {
    file_.reset();
    kept_.push_back(current_);
    kept_bytes_ += current_.bytes;
    while (!kept_.empty() && kept_bytes_ + segment_bytes() > max_bytes_) {
      journal_.add_frames(kept_.front().checks);
      flush_journal(false);
      remove(kept_.front().index);
      kept_bytes_ -= kept_.front().bytes;
      kept_.pop_front();
    }
    ++header_.segment;
    begin_segment();
  }

  /// Gives up a segment after a failed write. It may end in a torn batch, so it gets no more.
  void abandon_segment() {
    widen(failed_, std::exchange(unwritten_, {DropCause::kWriteFailed}));
    journal_.add_frames(std::exchange(unwritten_checks_, {}));
    flush_journal(false);
    if (current_.bytes != 0) return next_segment();
    if (file_) remove(header_.segment);  // A disk that stays full must not collect empty files.
    file_.reset();
    begin_segment();
  }

  void remove(std::uint64_t segment) const {
    std::error_code ignored;
    std::filesystem::remove(path_of(segment), ignored);
  }

  std::filesystem::path folder_;
  Header header_;
  JournalWriter journal_;
  std::uint64_t max_bytes_;
  NameLookup name_of_;
  ErrorHandler on_error_;
  std::vector<GroupEntry> groups_;

  std::optional<File> file_;
  Segment current_;
  std::string batch_;
  std::string unwritten_checks_;  ///< The frames in `batch_` that the journal wants.
  std::vector<bool> named_;
  std::string to_repeat_;
  std::uint64_t repeat_at_ = 0;

  std::deque<Segment> kept_;
  std::uint64_t kept_bytes_ = 0;
  Drop unwritten_{DropCause::kWriteFailed};  ///< What `batch_` holds.
  Drop failed_{DropCause::kWriteFailed};     ///< Lost, and not yet reported on disk.
  /// All that is on disk so far. Each segment starts with this, to say what is gone should the size
  /// cap remove those before it.
  Drop written_{DropCause::kSizeCap};
};

}  // namespace sdcwatch::detail
