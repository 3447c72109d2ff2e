#pragma once

// Reads captures and traces from their safetensors files. Bad files throw `EvidenceError`.

#include <filesystem>

#include "capture_info.hpp"
#include "traces.hpp"

namespace sdcwatch::cli {

/// Where a job writes its captures.
inline std::filesystem::path capture_folder(const std::filesystem::path& evidence) {
  return evidence / "captures";
}

/// `path` is a folder with a file for each member, or one file.
detail::CaptureInfo read_capture(const std::filesystem::path& path);

/// The capture at `path`, or else those in that folder, by name.
std::vector<std::filesystem::path> find_captures(const std::filesystem::path& path);

Trace read_trace(const std::filesystem::path& folder);

/// The file in which a replay has kept the first operation that differed. It may not exist.
std::filesystem::path kept_operation(const Trace& trace, std::size_t member);

}  // namespace sdcwatch::cli
