#pragma once

// Which findings an automatic remedy can fix, and which findings a release ends. docs/fleet.md
// describes the remedies.

#include "common/failure_modes.hpp"
#include "rules.hpp"

namespace sdcwatch::fleet {

/// The journal's `actor` for what a remedy does.
inline constexpr std::string_view kRemedyActor = "remedy";

/// Whether the finding is only the driver's advice on how to recover from another error, which has
/// a finding of its own.
inline bool is_recovery_advice(std::string_view check, std::string_view site) {
  return check == "recovery" || cli::xid_at(site) == 154;
}

/// Whether the finding is an uncorrectable ECC error that a GPU reset clears. Worn-out memory is
/// not: it needs a new card.
inline bool is_fixed_by_reset(std::string_view check, std::string_view site, Strength strength) {
  return ((check == "ecc" || check == "row_remap") && strength == Strength::kWarning) ||
         cli::is_among(cli::xid_at(site), {48, 95, 140, 171, 172});
}

/// The time of the card's last release that ended findings like this one. A person's release ends
/// all findings. Any remedy's release ends hangs and throttling, because the node stood idle, but
/// only the ECC remedy's ends what needs a reset.
inline Time cleared_at(const Card& card, std::string_view kind, std::string_view check,
                       std::string_view site, Strength strength) {
  if (kind == "hang" || (kind == "health" && check == "throttling")) return card.released_at;
  const bool needs_reset = kind == "health" && (is_recovery_advice(check, site) ||
                                                is_fixed_by_reset(check, site, strength));
  return needs_reset ? card.reset_at : card.repaired_at;
}

/// Whether a release of the card has ended the finding.
inline bool is_cleared(const CardFinding& finding, const Card& card) {
  return finding.last_at <=
         cleared_at(card, finding.kind, finding.family, finding.site, finding.strength);
}

/// Whether the finding still counts: it is not suppressed, and no release has ended it.
inline bool is_current(const CardFinding& finding, const Card& card) {
  return finding.live_events() != 0 && !is_cleared(finding, card);
}

/// The remedy for the finding (`ecc`, `timeout` or `throttling`), or "" if it has none or the site
/// has not turned that remedy on.
inline std::string_view remedy_for(const CardFinding& finding, const Rules& rules) {
  if (finding.kind == "hang") return rules.remedies_timeout ? "timeout" : "";
  if (finding.kind != "health") return {};
  if (finding.family == "throttling") return rules.remedies_throttling ? "throttling" : "";
  return rules.remedies_ecc && is_fixed_by_reset(finding.family, finding.site, finding.strength)
             ? "ecc"
             : "";
}

}  // namespace sdcwatch::fleet
