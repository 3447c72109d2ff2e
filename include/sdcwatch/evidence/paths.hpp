#pragma once

#include <filesystem>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/evidence/entry.hpp>

namespace sdcwatch::detail {

inline constexpr std::string_view kSegmentExtension = ".sdcw";
inline constexpr std::string_view kJournalExtension = ".sdcj";
inline constexpr std::string_view kJudgementExtension = ".sdcv";
inline constexpr std::string_view kDecisionExtension = ".sdca";
inline constexpr std::string_view kHealthExtension = ".sdch";
inline constexpr std::string_view kStatusExtension = ".sdcs";
inline constexpr std::string_view kSpoolExtension = ".spool";

/// Whether an evidence folder is the local side of an object store. See Note [Spools].
inline bool is_spool(const std::filesystem::path& folder) {
  return folder.extension() == kSpoolExtension;
}

/// The folder of a node's logs. A node id is the user's text, and must not lead out of the evidence
/// folder.
inline std::string folder_name(std::string node_id) {
  for (char& c : node_id) {
    const bool letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    if (!letter && (c < '0' || c > '9') && c != '-' && c != '.') c = '_';
  }
  if (node_id.empty() || node_id[0] == '.') node_id.replace(0, 1, "_");
  return node_id;
}

/// The file name of a segment. The random run id keeps a restarted rank from meeting its own
/// earlier files.
inline std::string segment_name(const Identity& who, std::uint64_t segment) {
  return fmt::format("rank{:05}-{:016x}-{:06}{}", who.rank, who.run, segment, kSegmentExtension);
}

inline std::string journal_name(const Identity& who) {
  return fmt::format("journal{:05}-{:016x}{}", who.rank, who.run, kJournalExtension);
}

}  // namespace sdcwatch::detail
