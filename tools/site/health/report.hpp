#pragma once

// A report as people, programs and the ledger read it. docs/health.md has the format.

#include <filesystem>

#include "common/text.hpp"
#include "results.hpp"

namespace sdcwatch::health {

/// Sets aside the checks in `ignored`, and gives each finding its node, times and id.
void finalise(Report& report, const Strings& ignored);

cli::Json as_json(const Report& report);
cli::Json as_json(const Result& finding);
std::string as_text(const Result& result);
std::string as_text(const Report& report);

/// One that has the same findings, or none, is replaced. Throws `std::system_error`.
void save(const Report& report, const std::filesystem::path& out);

/// Throws `EvidenceError` if it is damaged or too new.
Report read_report(const std::filesystem::path& path);

}  // namespace sdcwatch::health
