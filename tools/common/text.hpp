#pragma once

// String helpers: splitting, escaping for each kind of output, hiding secrets, and JSON. Names in
// evidence are users' text, so they are escaped wherever they are shown.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sdcwatch::cli {

using Json = nlohmann::ordered_json;

using StringViews = std::vector<std::string_view>;

inline std::string_view trimmed(std::string_view text) noexcept {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

/// Splits `text` at any of the characters in `separators`, and trims each part.
inline StringViews split(std::string_view text, std::string_view separators,
                         bool keeps_empty = false) {
  StringViews parts;
  for (std::size_t from = 0; from <= text.size();) {
    const std::size_t to = std::min(text.size(), text.find_first_of(separators, from));
    const std::string_view part = trimmed(text.substr(from, to - from));
    if (keeps_empty || !part.empty()) parts.push_back(part);
    from = to + 1;
  }
  return parts;
}

inline std::string replaced(std::string text, std::string_view old, std::string_view with) {
  for (std::size_t at = 0; (at = text.find(old, at)) != std::string::npos; at += with.size())
    text.replace(at, old.size(), with);
  return text;
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

/// Replaces no-break spaces, which text copied from a web page or a ticket often has, with spaces.
inline std::string with_plain_spaces(std::string text) {
  std::size_t end = text.find("\u00a0");
  if (end == std::string::npos) return text;
  for (std::size_t at = end; at < text.size(); ++at, ++end) {
    const bool is_space = text.compare(at, 2, "\u00a0") == 0;
    text[end] = is_space ? ' ' : text[at];
    at += is_space ? 1 : 0;
  }
  text.resize(end);
  return text;
}

/// Escapes control characters, so that no name can move the cursor or forge a line.
inline std::string for_terminal(std::string_view text) {
  std::string safe;
  for (std::size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<unsigned char>(text[i]);
    const bool c1 = byte == 0xc2 && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80;
    if (c1) byte = static_cast<unsigned char>(text[++i]);
    if (c1 || byte < 0x20 || byte == 0x7f) {
      safe += {'\\', 'x', "0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    } else {
      safe += text[i];
    }
  }
  return safe;
}

/// Makes one CSV field, quoted as in RFC 4180. Text that a spreadsheet would run as a formula gets
/// an apostrophe in front.
inline std::string for_csv(std::string_view text) {
  std::string field(text);
  if (field.find_first_of("=+-@\t\r") == 0) field.insert(0, "'");
  if (field.find_first_of(",;\"\r\n") == std::string::npos) return field;
  std::string quoted = "\"";
  for (const char c : field) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

/// Quotes `text` as one shell word, for a command that the user will copy.
inline std::string for_shell(std::string_view text) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.,/:=";
  if (!text.empty() && text.find_first_not_of(kPlain) == std::string::npos)
    return std::string(text);
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + '\'';
}

/// Quotes `text` as the value of a Prometheus label.
inline std::string for_prometheus(std::string_view text) {
  std::string word = "\"";
  for (const char c : text)
    word += c == '"' || c == '\\' ? std::string{'\\', c} : c == '\n' ? "\\n" : std::string(1, c);
  return word + '"';
}

/// Hides the passwords of URLs, and those of libpq's connection strings.
inline std::string without_secrets(std::string text) {
  for (std::size_t at = 0; (at = text.find("://", at)) != std::string::npos;) {
    at += 3;
    const std::size_t colon = text.find(':', at);
    const std::size_t end = text.rfind('@', text.find('\n', at));
    if (end != std::string::npos && colon < end) text.replace(colon + 1, end - colon - 1, "***");
  }
  for (std::size_t at = 0; (at = text.find("password=", at)) != std::string::npos;) {
    at += 9;
    text.replace(at, text.find_first_of("&\n", at) - at, "***");
  }
  return text;
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// The text as JSON, or null if it is empty.
inline Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

/// Writes JSON, and never throws: bytes that are not UTF-8 become U+FFFD.
inline std::string serialise(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// The text to show for a JSON value: a string as it is, "" for null, and JSON for anything else.
inline std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.is_null() ? "" : serialise(value);
}

/// Makes text that a database accepts, by replacing NUL and bytes that are not UTF-8 with U+FFFD.
inline std::string as_utf8(std::string text) {
  if (std::ranges::all_of(text, [](char c) { return static_cast<signed char>(c) > 0; }))
    return text;
  std::ranges::replace(text, '\0', '\xff');
  return Json::parse(serialise(text));
}

}  // namespace sdcwatch::cli
