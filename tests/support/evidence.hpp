#pragma once

// Reads evidence back. It is compiled once, so that each test need not compile the judge.

#include <filesystem>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/judge/verdict.hpp>
#include <vector>

namespace test {

/// Judges a folder. Ranks that take turns in one thread do keep each other waiting, so slowdowns
/// are dropped unless `is_timed`.
sdcwatch::Verdict judge(const std::filesystem::path& folder, const std::string& job = "",
                        unsigned threads = 1, bool is_timed = false);

/// A checkpoint of the job, the newest first.
struct Saved {
  std::string name;  ///< Of its first file.
  bool is_cleared;
  std::string why;
};
std::vector<Saved> checkpoints_of(const std::filesystem::path& folder, const std::string& job = "");

/// Lists of the kinds of the gaps, and of the findings as "grade check component rank@step".
std::string gaps_of(const sdcwatch::Verdict& verdict);
std::string findings_of(const sdcwatch::Verdict& verdict);

/// The entries of one rank's log.
struct Log {
  sdcwatch::detail::Identity identity;
  std::vector<sdcwatch::detail::Record> records;  ///< Without the ends of steps.
  std::vector<std::uint64_t> ended_steps;
  std::vector<sdcwatch::detail::Drop> losses;
  std::map<std::uint32_t, std::string> names;
  std::map<std::uint32_t, sdcwatch::detail::GroupEntry> groups;
  std::uint64_t operations = 0;  ///< How many a verifier has seen.
  std::uint64_t mismatches = 0;
  bool closed = false;

  [[nodiscard]] std::uint64_t lost(sdcwatch::detail::DropCause cause) const;
};

/// The latest log of a rank. Empty if the folder holds none yet.
Log read_log(const std::filesystem::path& folder, std::uint32_t rank = 0);

}  // namespace test
