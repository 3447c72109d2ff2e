#pragma once

// Which findings have a cure that needs no judgement. docs/remedies.md describes the cures.

#include "common/failure_modes.hpp"
#include "rules.hpp"

namespace sdcwatch::fleet {

inline constexpr std::string_view kRemedyActor = "remedy";

/// The driver says how to recover from another error, which has a finding of its own.
inline bool is_recovery_advice(std::string_view check, std::string_view site) {
  return check == "recovery" || cli::xid_at(site) == 154;
}

/// An uncorrectable ECC error that a reset clears. Memory that is worn out needs a new card.
inline bool is_fixed_by_reset(std::string_view check, std::string_view site, Strength strength) {
  return ((check == "ecc" || check == "row_remap") && strength == Strength::kWarning) ||
         cli::is_among(cli::xid_at(site), {48, 95, 140, 171, 172});
}

/// The card's last release that has ended such findings. A remedy's ends only what it cures, though
/// each leaves the node idle.
inline Time cleared_at(const Card& card, std::string_view kind, std::string_view check,
                       std::string_view site, Strength strength) {
  if (kind == "hang" || (kind == "health" && check == "throttling")) return card.released_at;
  const bool needs_reset = kind == "health" && (is_recovery_advice(check, site) ||
                                                is_fixed_by_reset(check, site, strength));
  return needs_reset ? card.reset_at : card.repaired_at;
}

inline bool is_current(const CardFinding& finding, const Card& card) {
  return finding.live_events() != 0 &&
         finding.last_at >
             cleared_at(card, finding.kind, finding.family, finding.site, finding.strength);
}

/// `ecc`, `timeout` or `throttling`, if the site has turned that on, or else nothing.
inline std::string_view remedy_for(const CardFinding& finding, const Rules& rules) {
  if (finding.kind == "hang") return rules.remedies_timeout ? "timeout" : "";
  if (finding.kind != "health") return {};
  if (finding.family == "throttling") return rules.remedies_throttling ? "throttling" : "";
  return rules.remedies_ecc && is_fixed_by_reset(finding.family, finding.site, finding.strength)
             ? "ecc"
             : "";
}

}  // namespace sdcwatch::fleet
