#pragma once

// Findings and verdicts as JSON, which docs/judge.md specifies, and as text for a terminal.

#include <sdcwatch/judge/verdict.hpp>

#include "common/text.hpp"

namespace sdcwatch::cli {

inline std::string count_of(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

Json as_json(const Finding& finding);
Json as_json(const Verdict& verdict);
std::string as_text(const Finding& finding);
std::string as_text(const Verdict& verdict);
/// Prints a finding of a job that is being followed, as text or as a line of JSON.
void print_finding(const Finding& finding, bool as_json);
/// The line on how much each check has checked, from those shares by the checks' names.
std::string coverage_line(const std::map<std::string, double>& checked);
/// How rare a fault a clean verdict would have seen, as a sentence. Empty for other verdicts.
std::string what_is_ruled_out(const Verdict& verdict);
/// Such as "node n0, GPU-1f0c, 0000:12:00.0", without the parts that are unknown.
std::string describe_device(const std::string& node, const std::string& uuid,
                            const std::string& pci);

}  // namespace sdcwatch::cli
