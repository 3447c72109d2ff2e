#pragma once

// Sorts findings into failure modes. Each mode has a runbook of the same name, and the ledger
// stores the names.

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <string_view>

namespace sdcwatch::cli {

inline constexpr std::string_view kFailureModes[] = {
    "silent-corruption", "ecc-errors",      "nccl-timeout", "thermal-throttling",
    "nvlink-fault",      "infiniband-flap", "straggler",    "gpu-fault",
    "host-hardware",     "storm-guard",     "fleet-service"};

template <class T>
constexpr bool is_among(const T& value, std::initializer_list<std::type_identity_t<T>> values) {
  return std::ranges::find(values, value) != values.end();
}

/// The Xid code in a health finding's site, such as "Xid 48", or 0 if the site is not an Xid.
inline int xid_at(std::string_view site) noexcept {
  int code = 0;
  if (site.starts_with("Xid ")) std::from_chars(site.begin() + 4, site.end(), code);
  return code;
}

/// The failure mode of a finding, from its kind (numeric, slow, hang or health) and, for a health
/// finding, its check and site.
inline std::string_view mode_of(std::string_view kind, std::string_view check = {},
                                std::string_view site = {}) {
  const int xid = xid_at(site);
  if (kind == "slow") return "straggler";
  if (kind == "hang" || check == "ib_timeout") return "nccl-timeout";
  if (kind == "numeric" ||
      is_among(check, {"arithmetic", "tensor_cores", "gemm", "memory", "captures"}))
    return "silent-corruption";
  if (is_among(check, {"ecc", "ecc_mode", "ecc_trend", "sram", "row_remap", "spare_rows"}) ||
      is_among(xid, {48, 63, 64, 92, 94, 95, 140, 171, 172}))
    return "ecc-errors";
  if (is_among(check, {"temperature", "throttling", "power"})) return "thermal-throttling";
  if (check.starts_with("nvlink") ||
      is_among(check, {"nvswitch", "peers", "peer_speed", "node_fabric"}) ||
      site.starts_with("SXid ") || is_among(xid, {74, 136, 155}) || (xid >= 144 && xid <= 150))
    return "nvlink-fault";
  if (check.starts_with("ib_") || check == "fabric") return "infiniband-flap";
  if (is_among(check, {"power_supply", "fan", "disk", "dimm", "sensor"})) return "host-hardware";
  return "gpu-fault";
}

}  // namespace sdcwatch::cli
