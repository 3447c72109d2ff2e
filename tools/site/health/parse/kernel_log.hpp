#pragma once

// Finds the NVIDIA driver's errors in the lines of a kernel log, in whichever form a tool has
// printed them.

#include <set>

#include "log_prefix.hpp"
#include "xid.hpp"

namespace sdcwatch::health {

/// An error, with what its line says of its origin.
struct LoggedXid {
  Xid xid;
  LogPrefix origin;
  std::string prefix;  ///< The text before the marker, which may hold a date.
  std::string line;    ///< It has a time stamp, and so identifies the event.
};

/// Takes one log's lines in order, since a message may span several.
class KernelLogParser {
 public:
  /// Returns the error that this line completes, if any. Throws `InputError` for a damaged one.
  std::optional<LoggedXid> parse(std::string_view given) {
    has_text = has_text || !trimmed(given).empty();
    std::string line = without_colours(given);
    if (!read_journal_json(line)) return std::nullopt;
    // dmesg and journalctl indent a message's further lines to the width of its prefix.
    const bool continues = line.starts_with(kIndent);
    if (!continues) first_line_ = line;
    const std::size_t marker = driver_marker_in(line);
    if (marker == std::string::npos) {
      is_kernel_log = is_kernel_log || parse_prefix(line).is_kernel_log;
      return std::nullopt;
    }
    std::string prefix = line.substr(0, marker);
    if (continues && trimmed(prefix).empty())
      prefix = first_line_.substr(0, driver_marker_in(first_line_));
    LogPrefix origin = parse_prefix(prefix);
    is_kernel_log = is_kernel_log || origin.is_kernel_log || !origin.is_quotation;
    if (origin.is_quotation) return std::nullopt;
    if (origin.host == "localhost") origin.host.clear();
    if (!origin.host.empty()) hosts.insert(origin.host);

    const std::string_view message = std::string_view(line).substr(marker);
    if (message.starts_with("NVRM: The NVIDIA GPU "))
      announced_[origin.host] = first_address_in(message);
    std::optional<Xid> xid = parse_xid(message);
    if (!xid) return std::nullopt;
    // A GPU that is lost when the driver loads has its address two lines earlier.
    if (xid->pci.empty() && xid->code == Xid::kOffTheBus)
      xid->pci = std::exchange(announced_[origin.host], {});
    return LoggedXid{*xid, origin, prefix,
                     (continues ? first_line_ : "") + std::string(trimmed(line))};
  }

  bool has_text = false;
  bool is_kernel_log = false;   ///< Whether any line so far was recognised as the kernel's.
  std::set<std::string> hosts;  ///< Those that the driver's lines name.

 private:
  static constexpr std::string_view kIndent = "            ";

  /// Drops a terminal's escape sequences, and a byte order mark.
  static std::string without_colours(std::string_view text) {
    while (!text.empty() && static_cast<signed char>(text[0]) < 0) text.remove_prefix(1);
    std::string plain;
    for (std::size_t start = 0; (start = text.find("\033[")) != std::string::npos;) {
      plain += text.substr(0, start);
      text.remove_prefix(
          std::min(text.size() - 1, text.find_first_not_of("0123456789;", start + 2)) + 1);
    }
    return plain += text;
  }

  /// Rewrites an entry of `journalctl -o json` or `json-pretty` as `short-unix` prints it. Returns
  /// false if the line is of such an entry, but gives nothing to read yet, or is not the kernel's.
  bool read_journal_json(std::string& line) {
    if (line == "{" || (!entry_.empty() && line.starts_with('\t') && entry_.size() < (1 << 20))) {
      entry_ = (line == "{" ? "" : std::move(entry_)) + line;
      return false;
    }
    if (!entry_.empty() && line == "}") line.insert(0, entry_);
    entry_.clear();
    const std::size_t brace = line.find('{');
    if (brace == std::string::npos || driver_marker_in(line) < brace ||
        !contains(line, "\"__REALTIME_TIMESTAMP\""))
      return true;
    if (!contains(line, "\"kernel\"") && line.ends_with('}')) return false;
    const Json entry = parse_json(std::string_view(line).substr(brace));
    if (text_at(entry, {entry.contains("_TRANSPORT") ? "_TRANSPORT" : "SYSLOG_IDENTIFIER"}) !=
        "kernel")
      return false;
    std::string message = text_at(entry, {"MESSAGE"});
    for (const Json& byte : at(entry, {"MESSAGE"})) {  // Text that is not UTF-8 is a list of bytes.
      if (byte.is_number_integer()) message += static_cast<char>(byte.get<int>());
    }
    std::ranges::replace(message, '\n', ' ');
    line = fmt::format("{}{:.6f} {} kernel: {}", line.substr(0, brace),
                       number_at(entry, {"__REALTIME_TIMESTAMP"}).value_or(0) / 1e6,
                       text_at(entry, {"_HOSTNAME"}), message);
    return true;
  }

  std::string first_line_;  ///< Of the message that is being read.
  std::string entry_;       ///< The lines so far of an entry in `json-pretty`.
  std::map<std::string, std::string> announced_;  ///< By host, the address in "The NVIDIA GPU ...".
};

}  // namespace sdcwatch::health
