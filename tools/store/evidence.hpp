#pragma once

// Gives the commands a folder for evidence that is in an object store. See Note [Spools].
//
// The transfers are the work of the Python program in courier/, since boto3 is the client that
// finds every kind of credentials. Its source is compiled into this program.

#include <sys/types.h>

#include <filesystem>
#include <memory>
#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/stamp.hpp>

#include "common/spool_names.hpp"

namespace sdcwatch::cli {

/// The store does not answer, but may later. A store that refuses throws a plain `EvidenceError`.
class StoreOutage : public EvidenceError {
 public:
  using EvidenceError::EvidenceError;
};

/// What to download.
enum class Fetch : std::uint8_t {
  kNothing,
  kRulings,  ///< The statuses, decisions and diagnoses, and the markers of a run.
  kLogs,     ///< All but the tensors of captures.
  kAll,
};

/// A courier in the background, which ends with this object or with the process.
class Mirror {
 public:
  explicit Mirror(pid_t courier) noexcept : courier_(courier) {}
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

 private:
  pid_t courier_;
};

/// Evidence as the user names it: by a path, or by an `s3://` URL. For a path, the calls that would
/// transfer something do nothing.
class Evidence {
 public:
  /// Throws `ConfigError` for any other URL.
  explicit Evidence(const std::string& place);

  /// The evidence that holds a capture, or a replay's files. `path()` is then that of `place`.
  static Evidence around(const std::string& place);
  /// The URLs of the prefixes that match a shell pattern.
  static std::vector<std::string> matching(const std::string& pattern);
  /// Calls `sync` on many at once, and seldom on those that are idle. Returns the failures.
  static std::vector<std::string> sync_all(const std::vector<const Evidence*>& all);

  /// What stands for the place on this host.
  [[nodiscard]] const std::string& path() const noexcept { return path_; }
  [[nodiscard]] bool is_in_store() const noexcept { return !url_.empty(); }
  /// Whether the last transfer on this host has failed.
  [[nodiscard]] bool is_out() const;

  /// Throws unless the store answers, and takes writes.
  void check() const;
  /// Uploads what this host has written, and downloads what others have.
  void sync(Fetch what = Fetch::kNothing, const std::string& run_id = {}) const;
  /// Does that again and again. Null for a path.
  [[nodiscard]] std::unique_ptr<Mirror> follow(Fetch what, const std::string& run_id = {}) const;
  /// Starts the courier of this node's ranks, unless it runs. It outlives this process.
  void start_courier() const;
  /// Does `verb`, which is "put", "get" or "delete", to the file or folder at `path()`.
  void transfer(const std::string& verb) const;

 private:
  [[nodiscard]] Json order(const std::string& verb) const;

  std::string url_;
  std::filesystem::path spool_;
  std::string path_;
  std::shared_ptr<const int> lease_;  ///< A lock that keeps the spool from being cleared.
};

/// Runs `command` on the local stand-in for `arguments.folder`. If it `writes` there, that is then
/// uploaded.
template <auto command, Fetch what, bool writes, class Arguments>
int on_evidence(const Arguments& arguments) {
  const Evidence evidence(arguments.folder);
  Arguments local = arguments;
  local.folder = evidence.path();
  evidence.sync(what);
  const int status = command(local);
  if (writes) evidence.sync();
  return status;
}

}  // namespace sdcwatch::cli
