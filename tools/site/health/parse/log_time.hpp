#pragma once

// Parses the date at the start of a line of syslog, the journal or `dmesg -T`.

#include <cstring>
#include <ctime>
#include <optional>
#include <string>

namespace sdcwatch::health {

/// Returns seconds since the epoch, or nothing if the line has no date. A time without a zone is
/// local, and a date without a year is its last occurrence before `now`.
inline std::optional<std::time_t> written_at(std::string_view line, std::time_t now) {
  constexpr std::time_t kDay = 86'400;
  const std::string start(line.substr(0, 48));
  std::tm time{};
  const auto read = [&](const char* format) {
    localtime_r(&now, &time);
    time.tm_isdst = -1;
    return strptime(start.c_str(), format, &time);
  };
  if (const char* rest = read("%Y-%m-%dT%H:%M:%S")) {
    if (*rest == '.' || *rest == ',') rest += 1 + std::strspn(rest + 1, "0123456789");
    std::tm zone{};
    return strptime(rest, "%z", &zone) != nullptr ? timegm(&time) - zone.tm_gmtoff : mktime(&time);
  }
  if (read("[%a %b %d %H:%M:%S %Y]") != nullptr) return mktime(&time);
  if (read("%b %d %H:%M:%S") == nullptr) return std::nullopt;
  if (std::tm copy = time; mktime(&copy) > now + kDay) --time.tm_year;
  return mktime(&time);
}

}  // namespace sdcwatch::health
