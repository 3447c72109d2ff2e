#pragma once

// Runs sdcwatch-probe, the CUDA test program, and collects its output. It is a separate program
// because it needs CUDA, and because a faulty GPU may hang it.

#include "common/process.hpp"
#include "site/health/parse/input.hpp"

namespace sdcwatch::health {

/// The probe's path: `given` if that is set, or else the one beside this program, in its wheel,
/// or on the PATH.
inline std::string find_probe(const std::string& given) {
  constexpr const char* kName = "sdcwatch-probe";
  std::error_code ignored;
  const auto folder = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  if (!given.empty()) return given;
  if (exists(folder / kName, ignored)) return folder / kName;
  for (const auto& python : std::filesystem::directory_iterator(folder / "../lib", ignored)) {
    for (const char* packages : {"site-packages", "dist-packages"}) {
      const auto in_wheel = python.path() / packages / "sdcwatch/bin" / kName;
      if (exists(in_wheel, ignored)) return in_wheel;
    }
  }
  return kName;
}

/// What one run of the probe printed. probe/support.cuh describes the lines.
struct ProbeOutput {
  std::vector<Json> lines;        ///< Present even if the probe did not finish.
  std::string failure;            ///< Empty if the probe exited with status 0.
  double timed_out_after_ms = 0;  ///< 0 unless the probe ran out of time.

  ProbeOutput() = default;
  /// Runs `command`, and waits until it ends or times out.
  ProbeOutput(const Strings& command, double timeout_seconds) {
    // The grace is short: a process that is stuck in the driver ignores signals, and a Slurm prolog
    // cannot wait for it.
    const cli::CommandResult ended =
        cli::execute({.words = command, .timeout_seconds = timeout_seconds, .grace_seconds = 2});
    failure = ended.failure;
    if (ended.has_timed_out) timed_out_after_ms = 1000 * timeout_seconds;
    if (!ended.has_started) failure += "; build the probe with -DSDCWATCH_CUDA=ON";
    for (const std::string_view line : lines_of(ended.out)) {
      // NCCL and launchers print to the same stream.
      if (line.starts_with(R"({"test":)") && line.ends_with('}')) lines.push_back(parse_json(line));
    }
  }

  /// The lines of one test.
  [[nodiscard]] std::vector<Json> of(std::string_view test) const {
    std::vector<Json> found;
    std::ranges::copy_if(lines, std::back_inserter(found),
                         [&](const Json& line) { return text_at(line, {"test"}) == test; });
    return found;
  }
};

}  // namespace sdcwatch::health
