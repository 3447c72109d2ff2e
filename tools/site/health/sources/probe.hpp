#pragma once

// Runs sdcwatch-probe. It is a program apart, since it needs CUDA, and since a GPU may hang it.

#include "common/process.hpp"
#include "site/health/parse/input.hpp"

namespace sdcwatch::health {

/// `given`, or else the one beside this program, or else the one on the path.
inline std::string find_probe(const std::string& given) {
  constexpr const char* kName = "sdcwatch-probe";
  std::error_code ignored;
  const auto beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / kName;
  return !given.empty() ? given : exists(beside, ignored) ? beside.string() : kName;
}

struct ProbeOutput {
  std::vector<Json> lines;  ///< What it has measured, even if it did not finish.
  std::string failure;
  double timed_out_after_ms = 0;  ///< 0 unless it ran out of time.

  ProbeOutput() = default;
  ProbeOutput(const Strings& command, double timeout_seconds) {
    // One that is stuck in the driver heeds no signal, and a prolog cannot wait for it.
    const cli::Ended ended =
        cli::execute({.words = command, .timeout_seconds = timeout_seconds, .grace_seconds = 2});
    failure = ended.failure;
    if (failure.starts_with("it took over")) timed_out_after_ms = 1000 * timeout_seconds;
    if (failure.starts_with("cannot run")) failure += "; it is built with -DSDCWATCH_CUDA=ON";
    for (const std::string_view line : lines_of(ended.out)) {
      // NCCL and launchers print here too.
      if (line.starts_with(R"({"test":)") && line.ends_with('}')) lines.push_back(parse_json(line));
    }
  }

  [[nodiscard]] std::vector<Json> of(std::string_view test) const {
    std::vector<Json> found;
    std::ranges::copy_if(lines, std::back_inserter(found),
                         [&](const Json& line) { return text_at(line, {"test"}) == test; });
    return found;
  }
};

}  // namespace sdcwatch::health
