#pragma once

// The one way back into a running job: lines that are appended to a file which its ranks poll.
// docs/formats.md has the format.

#include <charconv>
#include <optional>
#include <sdcwatch/evidence/capture_quota.hpp>
#include <sdcwatch/evidence/line_file.hpp>
#include <sdcwatch/evidence/paths.hpp>
#include <vector>

namespace sdcwatch::detail {

/// A step that the ranks of a group have agreed to capture.
struct ScheduledCapture {
  std::uint64_t step = 0;
  std::uint64_t group = 0;
  CaptureReason reason = CaptureReason::kRequest;
};

/// What the lines ask for, taken together.
struct ControlState {
  std::optional<std::uint64_t>
      stop_after;     ///< The first `stop` line holds, so that all ranks agree.
  bool halt = false;  ///< Someone who does not know the step wants a stop.
  std::uint32_t proofs = 0;
  std::uint32_t suspicions = 0;
  std::uint32_t scans = 0;  ///< How often whole scans were asked for.
  std::optional<double> verify;
  std::vector<std::pair<std::uint64_t, CaptureReason>>
      requests;  ///< Captures that a rank is to make.
  std::vector<ScheduledCapture> scheduled;
  CaptureQuota quota;
  std::map<std::uint64_t, bool> is_admitted;  ///< By `Identity::attempt_key`.
};

/// Reads and appends to one job's control file. Each call opens the file anew, as NFS needs.
///
/// In a spool, lines are appended to an *outbox*. The courier puts those of all nodes in one order,
/// and appends them to the file itself.
class ControlFile {
 public:
  static constexpr std::uint64_t kParts = 1'000'000;  ///< A share is written in millionths.

  ControlFile(const std::filesystem::path& out, const std::string& job_id)
      : ControlFile(out, hash_text(job_id)) {}

  /// A store may deliver a line after its attempt has ended, so there each attempt has a file.
  ControlFile(const std::filesystem::path& out, const Identity& who)
      : ControlFile(out, is_spool(out) ? who.attempt_key() : hash_text(who.job_key())) {}

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }
  [[nodiscard]] bool is_relayed() const noexcept { return outbox_ != path_; }

  /// Makes the file, since NFS remembers for a minute that one is absent, and passes over what an
  /// earlier attempt of the job was told.
  void start() noexcept {
    start_ = make_file(path_);
    outbox_start_ = make_file(outbox_);
  }

  /// Reads all lines since `start`. It skips those of another version, and damaged ones.
  [[nodiscard]] ControlState read() const {
    ControlState state;
    read_into(state, path_, start_);
    return state;
  }

  /// The same, and then this node's lines that the store may not have yet.
  [[nodiscard]] ControlState read_with_outbox() const {
    ControlState state = read();
    if (is_relayed()) read_into(state, outbox_, outbox_start_);
    return state;
  }

  /// Appends one line, in a single write. Throws `std::system_error`.
  template <class... More>
  void append(std::string_view order, std::uint64_t value = 0, More... more) const {
    std::string line = fmt::format("1 {} {}", order, value);
    ((line += fmt::format(" {}", static_cast<std::uint64_t>(more))), ...);
    append_line(outbox_, line);
  }

 private:
  static constexpr off_t kMaxBytes = 1 << 20;

  ControlFile(const std::filesystem::path& out, std::uint64_t key)
      : path_(out / fmt::format(".control-{:016x}", key)),
        outbox_(path_.native() + (is_spool(out) ? ".out" : "")) {}

  static void read_into(ControlState& state, const std::filesystem::path& path, off_t start) {
    for (const std::string& line : lines_of(path, start, kMaxBytes)) take(line, state);
  }

  static void take(const std::string& line, ControlState& state) {
    std::istringstream words(line);
    std::string version;
    std::string order;
    words >> version >> order;
    std::vector<std::uint64_t> numbers;
    for (std::string word; words >> word;) {
      const auto [end, error] =
          std::from_chars(word.data(), word.data() + word.size(), numbers.emplace_back());
      if (error != std::errc() || *end != '\0') return;
    }
    if (version != "1" || numbers.empty()) return;
    const std::uint64_t value = numbers[0];
    take_capture(order, numbers, state);
    if (order == "stop" && !state.stop_after) state.stop_after = value;
    if (order == "verify" && value <= kParts) state.verify = static_cast<double>(value) / kParts;
    state.halt = state.halt || order == "halt";
    state.proofs += order == "proof" ? 1 : 0;
    if (order == "admit" || order == "refuse") state.is_admitted[value] = order == "admit";
    state.suspicions += order == "suspicion" ? 1 : 0;
    state.scans += order == "scan" ? 1 : 0;
  }

  static void take_capture(std::string_view order, const std::vector<std::uint64_t>& numbers,
                           ControlState& state) {
    if (order == "capture") state.requests.emplace_back(numbers[0], CaptureReason::kRequest);
    if (order == "suspect") state.requests.emplace_back(numbers[0], CaptureReason::kFinding);
    if (numbers.size() < 3 || numbers[2] > static_cast<std::uint64_t>(CaptureReason::kRequest))
      return;
    const auto reason = static_cast<CaptureReason>(numbers[2]);
    if (order == "book") state.scheduled.push_back({numbers[0], numbers[1], reason});
    if (order == "claim" && numbers.size() >= 6)
      state.quota.add({numbers[0], numbers[1], reason, numbers[3], numbers[4], numbers[5]});
  }

  std::filesystem::path path_;
  std::filesystem::path outbox_;
  off_t start_ = 0;
  off_t outbox_start_ = 0;
};

}  // namespace sdcwatch::detail
