#pragma once

// Prints, stores and reads a `Report`. docs/health.md describes the stored format.

#include <filesystem>

#include "common/text.hpp"
#include "results.hpp"

namespace sdcwatch::health {

/// Turns the results of the checks in `ignored` into optional skips, and gives every result its
/// node, times and id. The same finding gets the same id each time.
void finalise(Report& report, const Strings& ignored);

cli::Json as_json(const Report& report);
cli::Json as_json(const Result& finding);
std::string as_text(const Result& result);
std::string as_text(const Report& report);

/// Writes the report under `out`, for the fleet to ingest. It replaces an earlier report with the
/// same findings, so that repeated runs do not fill the folder. Throws `std::system_error`.
void save(const Report& report, const std::filesystem::path& out);

/// Reads a stored report. Throws `EvidenceError` if the file is damaged or its format is too new.
Report read_report(const std::filesystem::path& path);

}  // namespace sdcwatch::health
