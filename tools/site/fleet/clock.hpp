#pragma once

// The wall clock, in the ledger's unit of milliseconds, and times as text.

#include <ctime>
#include <sdcwatch/detail/clock.hpp>

#include "site/fleet/policy/records.hpp"

namespace sdcwatch::fleet {

inline Time now() { return static_cast<Time>(detail::unix_ms()); }

constexpr Time seconds(double count) noexcept { return static_cast<Time>(count * 1000); }

/// Formats a time as RFC 3339 in UTC. The time 0, which means never, gives "".
inline std::string date_of(Time moment) {
  const std::time_t whole = moment / 1000;
  std::tm parts{};
  std::string text(32, '\0');
  if (moment == 0 || gmtime_r(&whole, &parts) == nullptr) return {};
  text.resize(std::strftime(text.data(), text.size(), "%FT%TZ", &parts));
  return text;
}

}  // namespace sdcwatch::fleet
