#pragma once

#include <chrono>
#include <sdcwatch/evidence/line_file.hpp>
#include <sdcwatch/monitor/detail/drain/drop_counters.hpp>
#include <sdcwatch/monitor/detail/settings/spool.hpp>

namespace sdcwatch::detail {

/// Finds out whether a rank's evidence reaches the others', and warns if it does not. Only the
/// drain thread may use it, once it is made.
///
/// In a plain folder, rank 0 of each attempt adds a line to the file `.attempts`. A rank that never
/// sees that line is on another disk. In a spool, the courier tells how the store is doing.
class FolderCheck {
 public:
  FolderCheck(const std::filesystem::path& out, const Identity& who)
      : out_(out), who_(who), line_(fmt::format("1 attempt {}", who.attempt_key())) {}

  void start() {
    if (is_spool(out_)) return;
    make_file(out_ / kRoll);
    if (who_.rank != 0) return;
    try {
      append_line(out_ / kRoll, line_);
    } catch (const std::system_error&) {
      has_earlier_ = false;  // The log's writer has warned of the cause.
    }
  }

  void poll(bool has_ended_a_step) {
    const Clock::time_point now = Clock::now();
    if (!has_ended_a_step) first_step_ended_ = now;
    const bool is_overdue = now - first_step_ended_ > kPatience;
    if (is_spool(out_)) return poll_courier(is_overdue);
    if (!has_earlier_) read_roll();
    const bool is_apart = !has_earlier_ && is_overdue;
    if (!std::exchange(is_apart_, is_apart) && is_apart && speaks_) {
      warn(fmt::format(
          "node {} does not see rank 0's evidence in {}, so no judge can compare them: all nodes "
          "must share that folder, or else use s3://BUCKET/PREFIX",
          who_.node_id, out_.string()));
    }
  }

  /// Whether the folder may hold attempts from before this one. Empty until that is known.
  [[nodiscard]] std::optional<bool> has_earlier_attempts() const {
    return is_spool(out_) ? std::optional(outage_.empty()) : has_earlier_;
  }

  /// Whether rank 0 writes to another disk, so that its judge will not hear of this rank.
  [[nodiscard]] bool is_apart() const noexcept { return is_apart_; }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr const char* kRoll = ".attempts";
  static constexpr off_t kRollBytesRead = 1 << 20;
  /// By the end of a step rank 0 has started, so this is only for its disk.
  static constexpr std::chrono::seconds kPatience{3};

  void read_roll() {
    const off_t start = std::max<off_t>(0, make_file(out_ / kRoll) - kRollBytesRead);
    const std::vector<std::string> lines = lines_of(out_ / kRoll, start, kRollBytesRead);
    const auto own = std::find(lines.rbegin(), lines.rend(), line_);
    if (own != lines.rend()) has_earlier_ = std::next(own) != lines.rend();
  }

  void poll_courier(bool is_overdue) {
    const std::vector<std::string> note = lines_of(out_ / kOutageNote, 0, 1024);
    std::string outage = note.empty() ? "" : note[0];
    if (is_overdue && !has_courier())
      outage = "no courier runs here: a C++ job needs sdcwatch run on each node";
    if (speaks_ && outage_.empty() && !outage.empty()) {
      warn(fmt::format(
          "node {} cannot upload its evidence ({}); training goes on, and it is kept in {}",
          who_.node_id, outage, out_.string()));
    }
    outage_ = std::move(outage);
  }

  [[nodiscard]] bool has_courier() const {
    const int file = ::open((out_ / kCourierLock).c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    struct flock lock{};
    lock.l_type = F_RDLCK;
    const bool is_held = ::fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    ::close(file);
    return is_held;
  }

  const std::filesystem::path out_;
  const Identity who_;
  const std::string line_;
  const bool speaks_ = is_first_on_node();
  Clock::time_point first_step_ended_ = Clock::now();
  std::optional<bool> has_earlier_;
  bool is_apart_ = false;
  std::string outage_;
};

}  // namespace sdcwatch::detail
