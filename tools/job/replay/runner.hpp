#pragma once

// Runs replays. Each is a process of the Python package, on this host or through a launcher.

#include <chrono>
#include <map>

#include "candidates.hpp"
#include "common/launcher.hpp"
#include "common/text.hpp"
#include "job/commands.hpp"

namespace sdcwatch::cli {

/// Parses `[NODE/]DEVICE[,DEVICE...]`, which `describe` writes.
DeviceSet parse_device_set(const std::string& text);
std::string describe(const DeviceSet& device_set);

/// One replay cannot be made, as on a node that is down. Others may still succeed.
class ReplayFailure : public Error {
 public:
  using Error::Error;
};

/// Starts the replays of one command, and owns the temporary folder with their requests and traces.
class Runner {
 public:
  /// The temporary folder is made under `near`, which a launcher's nodes must see too.
  Runner(ReplayOptions options, const std::filesystem::path& near);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  [[nodiscard]] bool reaches(const std::string& node_id) const;
  /// The references that the user has named, less the suspect. Throws if it is the only one.
  [[nodiscard]] std::vector<DeviceSet> references_for(const DeviceSet& suspect) const;
  [[nodiscard]] std::size_t replays() const noexcept { return replays_; }

  /// Why there is no code to replay a capture with, or else "". On a terminal, it first asks
  /// whether the job's own command may be run.
  [[nodiscard]] std::string lack_of_code(const CaptureInfo& capture);

  /// A function that replays `capture`, which must outlive it. With a `tile`, it runs only the part
  /// of a matrix product around that element. Throws if the capture cannot be replayed.
  [[nodiscard]] Replayer replayer(const CaptureInfo& capture,
                                  std::optional<std::uint64_t> tile = {});

  /// Has a GPU that is faulty, or that no reference could judge, run the work on sets of its SMs,
  /// and adds what that shows to `outcome`. It may make the verdict `hardware`.
  void locate_sms(ReplayOutcome& outcome, const CaptureInfo& capture, const DeviceSet& suspect);

  /// Runs `python -m sdcwatch._replay` on `node_id`, or on this host if that is empty.
  void run_request(Json request, const std::string& node_id, double most_seconds = 1e9);

  /// Prints a line of progress on stderr.
  void report(std::string_view progress) const;

 private:
  [[nodiscard]] std::vector<std::string> command_for(const std::string& node_id) const;
  [[nodiscard]] Json request_for(const CaptureInfo& capture,
                                 const std::vector<std::string>& devices,
                                 const std::filesystem::path& out) const;
  [[nodiscard]] std::uint64_t runs_for(const CaptureInfo& capture) const;

  ReplayOptions options_;
  Launcher launcher_;
  std::vector<DeviceSet> references_;
  std::filesystem::path work_;
  std::map<std::string, bool> consents_;  ///< By command.
  bool has_used_store_ = false;
  std::size_t replays_ = 0;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

}  // namespace sdcwatch::cli
