#pragma once

// Follows the kernel log, and reports the NVIDIA driver's errors (Xids).
//
// Each line has a time stamp, so its hash identifies it. The history keeps the hashes, so that a
// line is reported once, even if the log is read again after a restart or a reboot.

#include <list>
#include <sdcwatch/detail/bits.hpp>
#include <unordered_set>

#include "history.hpp"
#include "site/health/parse/kernel_log.hpp"
#include "site/health/parse/log_time.hpp"
#include "site/health/sources/log_file.hpp"

namespace sdcwatch::health {

class KernelLogCheck {
 public:
  /// Several paths are the rotated parts of one log, and are read from the oldest on. `node` is
  /// this node's name.
  explicit KernelLogCheck(Strings paths, std::string node = {}) : node_(std::move(node)) {
    std::ranges::stable_sort(paths, {}, [](const std::string& path) {
      std::error_code ignored;
      return std::filesystem::last_write_time(path, ignored);
    });
    for (const std::string& path : paths) logs_.emplace_back(path);
  }

  /// Reports the Xids that were logged since the last call, with one result for each device and
  /// code. An unfinished last line is left for the next call, unless `is_last`.
  Results read(History& history, bool is_last) {
    Batch batch{history};
    is_working_ = false;
    for (Log& log : logs_) read(log, batch, is_last);
    while (history.log_lines.size() > kMaxRemembered) history.log_lines.pop_front();
    Results results;
    for (const std::string& why : batch.skips) results.push_back(skipped("xid", why));
    for (auto& [key, result] : batch.found) results.push_back(std::move(result));
    if (!results.empty()) return results;
    // An empty log is normal just after a rotation, but shows nothing.
    if (!is_working_) return {skipped("xid", "the kernel log is empty", true)};
    return {{"xid", Status::kPassed,
             batch.application_errors == 0
                 ? ""
                 : fmt::format("{} Xids were caused by applications", batch.application_errors)}};
  }

  /// Whether the last `read` could read a log that has the kernel's lines.
  [[nodiscard]] bool is_working() const noexcept { return is_working_; }

 private:
  static constexpr std::size_t kMaxRemembered = 1 << 16;

  struct Log {
    explicit Log(const std::string& path) : file(path) {}

    LogFile file;
    KernelLogParser parser;
  };

  /// What one call of `read` has found so far.
  struct Batch {
    History& history;
    std::unordered_set<std::uint64_t> known{history.log_lines.begin(), history.log_lines.end()};
    /// By node, address and code.
    std::map<std::tuple<std::string, std::string, int, Status>, Result> found{};
    std::set<std::string> skips{};
    std::size_t application_errors = 0;
  };

  void read(Log& log, Batch& batch, bool is_last) {
    std::vector<LoggedXid> errors;
    std::string damage;
    try {
      log.file.read(is_last, [&](std::string_view line) {
        try {
          if (auto error = log.parser.parse(line); error && is_news(*error, batch))
            errors.push_back(std::move(*error));
        } catch (const InputError& error) {
          damage = error.what();
        }
      });
      is_working_ = is_working_ || log.parser.is_kernel_log;
      if (log.parser.has_text && !log.parser.is_kernel_log)
        batch.skips.insert(fmt::format("{} has no line of a kernel log", log.file.path()));
    } catch (const InputError& error) {
      batch.skips.insert(error.what());
    }
    if (!damage.empty()) batch.skips.insert(damage);
    for (const LoggedXid& error : errors) {
      // One host in a log is this node, under whatever name it has for itself.
      const std::string& host = error.origin.host;
      const bool is_own = host.substr(0, host.find('.')) == node_.substr(0, node_.find('.'));
      add(batch, error,
          !is_own && (error.origin.is_relayed || log.parser.hosts.size() > 1) ? host : "");
    }
  }

  /// Whether the error matters, and was not reported before. If so, it is remembered.
  static bool is_news(const LoggedXid& error, Batch& batch) {
    if (error.xid.code != Xid::kRecoveryChanged && meaning_of(error.xid).first == Status::kPassed) {
      ++batch.application_errors;
      return false;
    }
    const std::uint64_t hash = detail::hash_text(error.line);
    if (!batch.known.insert(hash).second) return false;
    batch.history.log_lines.push_back(hash);
    return true;
  }

  /// `node` is empty for this node. A recovery action of "none" gives a result that has passed,
  /// which withdraws the earlier ones at its site.
  static void add(Batch& batch, const LoggedXid& error, const std::string& node) {
    const Xid& xid = error.xid;
    const auto [status, meaning] = meaning_of(xid);
    if (status == Status::kPassed) {
      for (const Status raised : {Status::kNoticed, Status::kDegraded})
        batch.found.erase({node, xid.pci, xid.code, raised});
    }
    const Time at = time_of(error, batch.history.now());
    const auto [entry, is_new] = batch.found.try_emplace({node, xid.pci, xid.code, status});
    Result& result = entry->second;
    if (is_new) {
      const auto uuid = batch.history.uuids.find(xid.pci);
      result = {.check = "xid",
                .status = status,
                .detail = fmt::format("{} ({})", meaning, xid.text),
                .gpu = node.empty() && uuid != batch.history.uuids.end() ? uuid->second : "",
                .site = xid.site(),
                .event_key = std::to_string(detail::hash_text(error.line)),
                .events = 0,
                .first_at = at,
                .node = node};
    }
    ++result.events;
    result.first_at = std::min(result.first_at, at);
    result.last_at = std::max(result.last_at, at);
  }

  /// When the line was written, from its date or else its uptime. An Xid from before a repair must
  /// not count against the repaired node.
  static Time time_of(const LoggedXid& error, Time now) {
    if (const auto written = written_at(error.prefix, now / 1000))
      return std::min<Time>(now, 1000 * *written);
    // Another host's uptime cannot be set against ours.
    if (!error.origin.uptime_us || error.origin.is_relayed) return now;
    return now - std::max<Time>(0, uptime() - static_cast<Time>(*error.origin.uptime_us / 1000));
  }

  std::string node_;
  std::list<Log> logs_;
  bool is_working_ = false;
};

}  // namespace sdcwatch::health
