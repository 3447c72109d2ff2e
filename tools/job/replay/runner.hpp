#pragma once

// Starts the Python package's replays, here or through a launcher.

#include <chrono>

#include "candidates.hpp"
#include "common/launcher.hpp"
#include "common/text.hpp"
#include "options.hpp"

namespace sdcwatch::cli {

/// From `[NODE/]DEVICE[,DEVICE...]`.
DeviceSet parse_device_set(const std::string& text);
std::string describe(const DeviceSet& device_set);

/// One replay cannot be made, as on a node that is down. Others may still succeed.
class ReplayFailure : public Error {
 public:
  using Error::Error;
};

class Runner {
 public:
  /// Its files go in a folder under `near`, which a launcher's nodes must see too.
  Runner(ReplayOptions options, const std::filesystem::path& near);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  [[nodiscard]] bool reaches(const std::string& node_id) const;
  /// The references that the user has named, less the suspect. Throws if it is the only one.
  [[nodiscard]] std::vector<DeviceSet> references_for(const DeviceSet& suspect) const;
  [[nodiscard]] std::size_t replays() const noexcept { return replays_; }

  /// With a `tile`, it runs the parts of a product around that element of the result.
  [[nodiscard]] Replayer replayer(const CaptureInfo& capture,
                                  std::optional<std::uint64_t> tile = {});

  /// On this host, or else on `node_id`.
  void run_request(Json request, const std::string& node_id);

  void report(std::string_view progress) const;

 private:
  [[nodiscard]] std::vector<std::string> command_for(const std::string& node_id) const;
  [[nodiscard]] std::uint64_t runs_for(const CaptureInfo& capture) const;

  ReplayOptions options_;
  Launcher launcher_;
  std::vector<DeviceSet> references_;
  std::filesystem::path work_;
  std::size_t replays_ = 0;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

}  // namespace sdcwatch::cli
