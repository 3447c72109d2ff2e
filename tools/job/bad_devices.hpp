#pragma once

// Which hardware a job must not use again.

#include <sdcwatch/judge/verdict.hpp>
#include <set>

namespace sdcwatch::cli {

/// A proven card, or a whole node if `gpu_uuid` is empty.
struct BadDevice {
  std::string node_id;
  std::string gpu_uuid;
  std::string pci_address;

  friend auto operator<=>(const BadDevice&, const BadDevice&) = default;
};

/// A replica that went wrong once may be one flipped bit at rest, which any card has now and then.
/// So it takes a second such proof to convict a card, and one of any other check.
inline std::set<BadDevice> bad_devices_in(const std::vector<Finding>& findings) {
  std::map<BadDevice, std::map<std::string, std::uint64_t>> flips;  // By the finding's id.
  std::set<BadDevice> bad;
  for (const Finding& finding : findings) {
    if (!detail::proves_corruption(finding) || !finding.rank) continue;
    if (finding.component == Component::kNode) bad.insert({finding.node_id, {}, {}});
    if (finding.component != Component::kGpu) continue;
    const BadDevice device{finding.node_id, finding.gpu_uuid, finding.pci_address};
    auto& events = flips[device];
    events[finding.id] = finding.events;
    if (finding.check != Check::kReplica || events.size() > 1 || finding.events > 1)
      bad.insert(device);
  }
  return bad;
}

}  // namespace sdcwatch::cli
