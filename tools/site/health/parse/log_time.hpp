#pragma once

// Parses the dates that syslog, the journal, `dmesg` and kubectl put before a message.

#include <cstring>
#include <ctime>
#include <optional>
#include <string>

namespace sdcwatch::health {

/// The date at the very start of `text`, in the terms of `written_at`.
inline std::optional<std::time_t> date_at_start(const char* text, std::time_t now) {
  constexpr std::time_t kDay = 86'400;
  std::tm time{};
  const auto read = [&](const char* format) {
    localtime_r(&now, &time);
    time.tm_isdst = -1;
    return strptime(text, format, &time);
  };
  for (const char* format : {"%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S"}) {
    const char* rest = read(format);
    if (rest == nullptr) continue;
    if (*rest == '.' || *rest == ',') rest += 1 + std::strspn(rest + 1, "0123456789");
    std::tm zone{};
    const bool has_zone =
        std::string_view(rest).starts_with(" UTC") || strptime(rest, "%z", &zone) != nullptr;
    return has_zone ? timegm(&time) - zone.tm_gmtoff : mktime(&time);
  }
  if (std::strspn(text, "0123456789") == 10 && text[10] == '.')
    return std::strtoll(text, nullptr, 10);  // short-unix
  if (read("%b %d %H:%M:%S %Y]") != nullptr) return mktime(&time);
  if (read("%b %d %H:%M:%S") == nullptr) return std::nullopt;
  if (std::tm copy = time; mktime(&copy) > now + kDay) --time.tm_year;
  return mktime(&time);
}

/// The last date in `prefix`, since whatever relays a line puts its own date in front. Returns
/// seconds since the epoch, or nothing. A time without a zone is local, and a date without a year
/// is its last occurrence before `now`.
inline std::optional<std::time_t> written_at(std::string_view prefix, std::time_t now) {
  const std::string text(prefix.substr(0, 512));
  for (std::size_t at = text.size(); at-- > 0;) {
    if (text[at] == ' ' || (at > 0 && std::strchr(" [>\"", text[at - 1]) == nullptr)) continue;
    if (const auto date = date_at_start(&text[at], now)) return date;
  }
  return std::nullopt;
}

}  // namespace sdcwatch::health
