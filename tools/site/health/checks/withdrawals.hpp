#pragma once

// Remembers the findings that the driver may take back, and withdraws them when it does.

#include "history.hpp"

namespace sdcwatch::health {

/// Takes one pass's results, whose ids are set. Returns the earlier findings at whose place a check
/// has now passed, marked as withdrawn, so that the fleet can stop counting them.
inline Results withdrawn_by(const Results& results, History& history) {
  constexpr std::size_t kMaxRemembered = 1024;
  Results withdrawn;
  for (const Result& result : results) {
    if (result.status != Status::kPassed || !result.is_withdrawable()) continue;
    std::erase_if(history.advice, [&](const History::Advice& old) {
      // A reset or a reboot ends a recovery action without an Xid, but NVML then says so.
      const bool is_same = old.check == result.check && old.site == result.site &&
                           (old.gpu == result.gpu || old.check == "xid");
      const bool is_its_xid = result.check == "recovery" && old.check == "xid" &&
                              !old.gpu.empty() && old.gpu == result.gpu;
      if (old.node != result.node || !(is_same || is_its_xid)) return false;
      withdrawn.push_back({.check = old.check,
                           .status = old.status,
                           .detail = old.detail,
                           .gpu = old.gpu,
                           .site = old.site,
                           .first_at = old.first_at,
                           .last_at = old.first_at,
                           .node = old.node,
                           .id = old.id,
                           .is_withdrawn = true});
      return true;
    });
  }
  for (const Result& result : results) {
    if (!result.is_finding() || !result.is_withdrawable() ||
        std::ranges::count(history.advice, result.id, &History::Advice::id) != 0)
      continue;
    if (history.advice.size() == kMaxRemembered) history.advice.erase(history.advice.begin());
    history.advice.push_back({result.node, result.check, result.gpu, result.site, result.detail,
                              result.id, result.status, result.first_at});
  }
  return withdrawn;
}

}  // namespace sdcwatch::health
