#pragma once

// Helpers for parsing other programs' output. That output is untrusted: the parsers in this folder
// accept any bytes, and throw nothing but `InputError`.

#include <charconv>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>

#include "common/text_file.hpp"
#include "site/health/results.hpp"

namespace sdcwatch::health {

using Json = nlohmann::json;
using cli::InputError;
using cli::lower_case;
using cli::read_text;
using cli::split;
using cli::StringViews;
using cli::trimmed;

inline StringViews lines_of(std::string_view text) { return split(text, "\r\n"); }

inline bool contains(std::string_view text, std::string_view part) noexcept {
  return text.find(part) != std::string_view::npos;
}

/// Returns nothing unless all of `text` is a number from 0 to 2^62. Larger numbers are DCGM's
/// markers for "no value".
inline std::optional<double> parse_number(std::string_view text) noexcept {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  const bool is_number = error == std::errc() && end == text.end() && value >= 0 && value <= 0x1p62;
  return is_number ? std::optional(value) : std::nullopt;
}

/// Brings a PCI address into the form `0000:1b:00`. The input may have any width and case, and may
/// lack the domain or the function. Returns an empty string if it is no address.
inline std::string canonical_pci(std::string_view text) {
  const StringViews parts = split(text.substr(0, text.find('.')), ":");
  if (parts.size() < 2 || parts.size() > 3) return {};
  unsigned numbers[3] = {};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (std::from_chars(parts[i].begin(), parts[i].end(), numbers[3 - parts.size() + i], 16).ptr !=
        parts[i].end())
      return {};
  }
  return fmt::format("{:04x}:{:02x}:{:02x}", numbers[0], numbers[1], numbers[2]);
}

/// Parses a JSON object of up to 32 levels, or throws `InputError`.
inline Json parse_json(std::string_view text) {
  const auto limit = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    return depth <= 32 ? true : throw InputError("the JSON is nested over 32 deep");
  };
  Json json = Json::parse(text, limit, false);
  if (!json.is_object()) throw InputError("the text is not a JSON object");
  return json;
}

/// The value at a path of keys, or null if there is none.
inline const Json& at(const Json& json, std::initializer_list<const char*> keys) {
  static const Json none;
  const Json* found = &json;
  for (const char* key : keys) {
    if (!found->contains(key)) return none;
    found = &found->at(key);
  }
  return *found;
}

/// The string at a path of keys, or an empty one.
inline std::string text_at(const Json& json, std::initializer_list<const char*> keys) {
  const Json& value = at(json, keys);
  return value.is_string() ? value.get<std::string>() : std::string();
}

/// The number at a path of keys, which may also be written as a string.
inline std::optional<double> number_at(const Json& json, std::initializer_list<const char*> keys) {
  const Json& value = at(json, keys);
  return value.is_number() ? parse_number(value.dump()) : parse_number(text_at(json, keys));
}

}  // namespace sdcwatch::health
