#pragma once

// Follows the kernel log, and reports the NVIDIA driver's errors (Xids).
//
// Each line has a time stamp, so its hash identifies it. The history keeps the hashes, so that a
// line is reported once, even if the log is read again after a restart or a reboot.

#include <sys/stat.h>

#include <ctime>
#include <sdcwatch/detail/bits.hpp>
#include <unordered_set>

#include "history.hpp"
#include "site/health/parse/log_time.hpp"
#include "site/health/parse/xid.hpp"

namespace sdcwatch::health {

class KernelLogCheck {
 public:
  explicit KernelLogCheck(std::string path) : path_(std::move(path)) {}
  KernelLogCheck(const KernelLogCheck&) = delete;
  KernelLogCheck& operator=(const KernelLogCheck&) = delete;
  ~KernelLogCheck() { close(); }

  /// Reports the Xids that were logged since the last call, with one result for each device and
  /// code. An unfinished last line is left for the next call, unless `is_last`.
  Results read(History& history, bool is_last) {
    Batch batch{history};
    try {
      open();
      read_lines(batch, is_last);
    } catch (const InputError& error) {
      batch.skips.push_back(skipped("xid", error.what()));
      close();
    }
    while (history.log_lines.size() > kMaxRemembered) history.log_lines.pop_front();
    Results results = std::move(batch.skips);
    for (auto& [key, result] : batch.found) results.push_back(std::move(result));
    if (results.empty())
      results.push_back(
          {"xid", Status::kPassed,
           batch.application_errors == 0
               ? ""
               : fmt::format("{} Xids were caused by applications", batch.application_errors)});
    return results;
  }

  [[nodiscard]] bool is_open() const noexcept { return file_ >= 0; }

 private:
  static constexpr std::size_t kMaxRemembered = 1 << 16;
  static constexpr std::size_t kLongestLine = 1 << 16;

  /// What one call of `read` has found so far.
  struct Batch {
    History& history;
    std::unordered_set<std::uint64_t> known{history.log_lines.begin(), history.log_lines.end()};
    std::map<std::tuple<std::string, int, Status>, Result> found{};
    Results skips{};
    std::size_t application_errors = 0;
  };

  [[noreturn]] void fail() const {
    throw InputError(fmt::format("cannot read {}: {}", path_, std::strerror(errno)));
  }

  void close() noexcept {
    if (file_ >= 0) ::close(std::exchange(file_, -1));
    pending_.clear();
  }

  /// Opens the log if it is closed. A file that was rotated or truncated is opened anew.
  void open() {
    struct stat now{};
    if (stat(path_.c_str(), &now) != 0) fail();
    if (is_open() && S_ISREG(now.st_mode) &&
        (now.st_ino != inode_ || now.st_size < lseek(file_, 0, SEEK_CUR)))
      close();
    inode_ = now.st_ino;
    if (!is_open()) file_ = ::open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (!is_open()) fail();
  }

  void read_lines(Batch& batch, bool is_last) {
    std::string chunk(kLongestLine, '\0');
    for (;;) {
      const ssize_t got = ::read(file_, chunk.data(), chunk.size());
      if (got < 0 && errno == EPIPE) {
        if (batch.skips.empty())
          batch.skips.push_back(
              skipped("xid", "the kernel has overwritten lines before they were read"));
        continue;
      }
      if (got < 0 && errno != EAGAIN && errno != EINTR) fail();
      if (got <= 0) break;
      append_without_nuls({chunk.data(), static_cast<std::size_t>(got)});
      pending_ = cli::with_plain_spaces(std::move(pending_));
      const std::size_t end =
          pending_.size() > 2 * kLongestLine ? pending_.size() : pending_.find_last_of("\r\n") + 1;
      if (driver_marker_in(pending_) != std::string::npos) {
        for (const std::string_view line : lines_of(std::string_view(pending_).substr(0, end)))
          check_line(batch, line);
      }
      pending_.erase(0, end);
    }
    if (is_last) check_line(batch, trimmed(pending_));
  }

  /// Adds to `pending_`. Dropping NULs makes UTF-16 read as ASCII. A block of nothing but NULs is
  /// skipped at once, since rotation by copytruncate may leave gigabytes of them.
  void append_without_nuls(std::string_view bytes) {
    if (bytes.find('\0') == std::string::npos) {
      pending_ += bytes;
    } else if (bytes[0] != '\0' || !bytes.starts_with(bytes.substr(1))) {
      std::ranges::remove_copy(bytes, std::back_inserter(pending_), '\0');
    }
  }

  static void check_line(Batch& batch, std::string_view line) {
    while (!line.empty() && static_cast<signed char>(line[0]) < 0)
      line.remove_prefix(1);  // A byte-order mark.
    const std::optional<Xid> xid = parse_xid(line);
    if (!xid) return;
    const auto [status, meaning] = meaning_of(*xid);
    batch.application_errors += status == Status::kPassed ? 1 : 0;
    const std::uint64_t hash = detail::hash_text(line);
    if (status == Status::kPassed || !batch.known.insert(hash).second) return;
    batch.history.log_lines.push_back(hash);

    const Time at = time_of(*xid, line, batch.history.now());
    const auto [entry, is_new] = batch.found.try_emplace({xid->pci, xid->code, status});
    Result& result = entry->second;
    if (is_new) {
      const auto uuid = batch.history.uuids.find(xid->pci);
      result = {
          .check = "xid",
          .status = status,
          .detail = fmt::format("{} ({})", meaning, xid->text),
          .gpu = uuid != batch.history.uuids.end() ? uuid->second : "",
          .site = fmt::format("{} {} at {}", xid->is_switch ? "SXid" : "Xid", xid->code, xid->pci),
          .event_key = std::to_string(hash),
          .events = 0,
          .first_at = at};
    }
    ++result.events;
    result.last_at = at;
  }

  /// When the line was written, from its date or else its uptime. An Xid from before a repair must
  /// not count against the repaired node.
  static Time time_of(const Xid& xid, std::string_view line, Time now) {
    if (const auto written = written_at(line, now / 1000))
      return std::min<Time>(now, 1000 * *written);
    timespec uptime{};
    clock_gettime(CLOCK_MONOTONIC, &uptime);
    const Time age =
        xid.uptime_us ? uptime.tv_sec * 1000 - static_cast<Time>(*xid.uptime_us / 1000) : 0;
    return now - std::max<Time>(0, age);
  }

  std::string path_;
  std::string pending_;  ///< Text that was read, and is not yet a whole line.
  int file_ = -1;
  ino_t inode_ = 0;
};

}  // namespace sdcwatch::health
