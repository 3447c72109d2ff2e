#pragma once

// Reads environment variables.

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace sdcwatch::detail {

/// Without the blanks around it, such as the CR of a file saved on Windows.
inline std::string without_blanks(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1));
}

/// A variable's value, or the empty string if it is unset.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): read at set-up.
  return without_blanks(value != nullptr ? value : "");
}

/// Empty unless the whole text is a number from 0 up that fits the type.
template <class T>
std::optional<T> parse_whole_number(const std::string& text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool is_valid = error == std::errc() && *end == '\0' && text[0] != '-';
  return is_valid ? std::optional(value) : std::nullopt;
}

/// Reads a switch as shells and YAML write it. Empty for any other text.
inline std::optional<bool> parse_switch(const std::string& text) {
  const auto is_text = [&](const char* word) { return strcasecmp(text.c_str(), word) == 0; };
  if (std::ranges::any_of(std::array{"1", "true", "yes", "on"}, is_text)) return true;
  if (std::ranges::any_of(std::array{"0", "false", "no", "off"}, is_text)) return false;
  return std::nullopt;
}

/// Whether the site has turned watching off.
inline bool is_disabled() {
  const std::string value = environment("SDCWATCH_DISABLE");
  return !value.empty() && parse_switch(value).value_or(true);
}

/// Whether all streams share one hardware queue, as Megatron asks for.
inline bool has_one_queue() {
  static const bool has_one = environment("CUDA_DEVICE_MAX_CONNECTIONS") == "1";
  return has_one;
}

inline std::string host_name() {
  char name[256] = {};
  return gethostname(name, sizeof(name) - 1) == 0 ? name : "unknown";
}

/// Whether this is the rank that speaks for its node. Without a launcher's word, every rank is.
inline bool is_first_on_node() {
  for (const char* name : {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    if (const std::string rank = environment(name); !rank.empty()) return rank == "0";
  }
  return true;
}

/// The first candidate that is not empty.
inline std::string first_of(std::initializer_list<std::string> candidates) {
  for (const std::string& candidate : candidates) {
    if (!candidate.empty()) return candidate;
  }
  return {};
}

}  // namespace sdcwatch::detail
