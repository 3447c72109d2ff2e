#pragma once

// Works out who wrote a line of a log, on which host and when, from the text before its message.
//
// Any tool may put any text there, so a prefix counts as the kernel's unless it shows that a
// process wrote the message or chose its text. Otherwise a user could drain a node with `logger`,
// or with a file's name.

#include "common/launcher.hpp"
#include "input.hpp"

namespace sdcwatch::health {

struct LogPrefix {
  bool is_kernel_log = false;  ///< It has the kernel's tag or time stamp.
  bool is_quotation = false;   ///< The message is a process's, or stands within another message.
  std::string host{};
  bool is_relayed = false;  ///< `host` is the label that pdsh or the like gave the line.
  std::optional<double> uptime_us{};
};

namespace prefixes {

inline bool has_time_of_day(std::string_view word) noexcept {
  const std::size_t colon = word.find(':');
  return colon != std::string::npos && colon >= 2 && colon + 5 < word.size() &&
         word[colon + 3] == ':' && parse_number(word.substr(colon - 2, 2)) &&
         parse_number(word.substr(colon + 4, 2));
}

inline bool is_kernel_tag(std::string_view word) noexcept {
  return word == "kernel:" || word == "kernel" || word == "kernel[0]:" || word == "kern" ||
         word == "kern:" || word.starts_with("kern.");
}

/// Whether these are words of a sentence, as in `dmesg: read kernel buffer failed`.
inline bool is_prose(std::string_view word, std::string_view next) noexcept {
  return word == "kernel" && next[0] >= 'a' && next[0] <= 'z' && !next.starts_with("nvidia");
}

/// What the driver itself puts before its marker: `nvidia-nvswitch0:`, or `nvidia 0000:1b:00.0:`.
inline bool is_device(std::string_view word) {
  return word.starts_with("nvidia-nvswitch") || word == "nvidia" ||
         (word.ends_with(':') && contains(word, ".") && !canonical_pci(word).empty());
}

/// Splits at spaces, but keeps what is in square brackets together.
inline StringViews words_of(std::string_view text) {
  StringViews words;
  while (!(text = trimmed(text)).empty()) {
    const std::size_t close = text[0] == '[' ? text.find(']') : std::string::npos;
    words.push_back(
        text.substr(0, close != std::string::npos ? close + 1 : text.find_first_of(" \t")));
    text.remove_prefix(words.back().size());
  }
  return words;
}

/// Parses `PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;`, which starts a record of /dev/kmsg.
inline bool read_kmsg_header(std::string_view word, LogPrefix& prefix) {
  constexpr double kFirstUserPriority = 8;
  const StringViews fields = split(word.substr(0, word.find(';')), ",");
  if (!contains(word, ";") || fields.size() < 4 || !parse_number(fields[0]) ||
      !parse_number(fields[1]))
    return false;
  const std::string_view after = word.substr(word.find(';') + 1);
  prefix.uptime_us = parse_number(fields[2]);
  prefix.is_quotation |=
      parse_number(fields[0]) >= kFirstUserPriority || !(after.empty() || is_device(after));
  return true;
}

}  // namespace prefixes

inline LogPrefix parse_prefix(std::string_view text) {
  using namespace prefixes;
  const StringViews words = words_of(text.substr(0, 4096));
  LogPrefix prefix;
  bool is_in_message = false;  // From here on, only the kernel may have written.
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string_view word = words[i];
    const std::string_view bare = word.substr(0, word.size() - 1);
    if (word.starts_with('[') && word.ends_with(']')) {
      const std::optional<double> seconds = parse_number(trimmed(bare.substr(1)));
      if (seconds && contains(word, ".")) prefix.uptime_us = 1e6 * *seconds;
      is_in_message |= prefix.uptime_us || has_time_of_day(word);
    } else if (is_kernel_tag(word) && (i + 1 == words.size() || !is_prose(word, words[i + 1]))) {
      prefix.is_kernel_log = true;
      if (!word.starts_with("kernel") || is_in_message) continue;
      is_in_message = true;
      if (!prefix.is_relayed && i > 1 && cli::is_host_name(words[i - 1]))
        prefix.host = words[i - 1];
    } else if (is_device(word) || word == ":" || word == "-") {
      continue;
    } else if (is_in_message) {
      prefix.is_quotation = true;
    } else if (read_kmsg_header(word, prefix)) {
      is_in_message = true;
    } else if (has_time_of_day(word)) {
      prefix.is_kernel_log |= contains(word, ",");  // `dmesg --time-format iso`
    } else if (word.ends_with(':')) {
      // A process's tag is `NAME[PID]:`, or any word that follows syslog's time and host.
      prefix.is_quotation |= word.ends_with("]:") ||
                             (i >= 2 && has_time_of_day(words[i - 2]) &&
                              !words[i - 1].ends_with(':') && !is_kernel_tag(words[i - 1])) ||
                             (i >= 3 && has_time_of_day(words[i - 3]) && !prefix.is_kernel_log);
      if (i == 0 && !parse_number(bare) && cli::is_host_name(bare)) {
        prefix.host = bare;
        prefix.is_relayed = true;
      }
    }
  }
  prefix.is_kernel_log |= is_in_message;
  return prefix;
}

}  // namespace sdcwatch::health
