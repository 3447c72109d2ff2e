#pragma once

// The one way back into a running job: lines that are appended to a file which its ranks poll.
// docs/evidence.md has the format.

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <optional>
#include <sdcwatch/evidence/capture_quota.hpp>
#include <sdcwatch/evidence/paths.hpp>
#include <sstream>
#include <system_error>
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
  bool proof = false;
  std::uint32_t suspicions = 0;
  std::uint32_t scans = 0;  ///< How often whole scans were asked for.
  std::optional<double> verify;
  std::vector<std::pair<std::uint64_t, CaptureReason>>
      requests;  ///< Captures that a rank is to make.
  std::vector<ScheduledCapture> scheduled;
  CaptureQuota quota;
};

/// Reads and appends to one job's control file. Each call opens the file anew, as NFS needs.
class ControlFile {
 public:
  static constexpr std::uint64_t kParts = 1'000'000;  ///< A share is written in millionths.

  ControlFile(const std::filesystem::path& out, const std::string& job_id)
      : path_(out / fmt::format(".control-{:016x}", hash_text(job_id))) {}

  /// Makes the file, since NFS remembers for a minute that one is absent, and passes over what an
  /// earlier attempt of the job was told.
  void start() noexcept {
    const int file = ::open(path_.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0) return;
    start_ = std::max<off_t>(0, ::lseek(file, 0, SEEK_END));
    ::close(file);
  }

  /// Reads all lines since `start`. It skips those of another version, and damaged ones.
  [[nodiscard]] ControlState read() const {
    ControlState state;
    const int file = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) return state;
    const off_t size = std::clamp<off_t>(::lseek(file, 0, SEEK_END) - start_, 0, kMaxBytes);
    std::string text(static_cast<std::size_t>(size), '\0');
    const ssize_t got = ::pread(file, text.data(), text.size(), start_);
    ::close(file);
    text.resize(static_cast<std::size_t>(std::max<ssize_t>(got, 0)));
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line) && !lines.eof();) take(line, state);
    return state;
  }

  /// Appends one line, in a single write. Throws `std::system_error`.
  template <class... More>
  void append(std::string_view order, std::uint64_t value = 0, More... more) const {
    std::string line = fmt::format("1 {} {}", order, value);
    ((line += fmt::format(" {}", static_cast<std::uint64_t>(more))), ...);
    line += '\n';
    const int file = ::open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    bool done = file >= 0 && ::write(file, line.data(), line.size()) == std::ssize(line);
    done = file >= 0 && ::close(file) == 0 && done;
    if (!done) throw std::system_error(errno, std::generic_category(), path_.string());
  }

 private:
  static constexpr off_t kMaxBytes = 1 << 20;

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
    state.proof = state.proof || order == "proof";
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
  off_t start_ = 0;
};

}  // namespace sdcwatch::detail
