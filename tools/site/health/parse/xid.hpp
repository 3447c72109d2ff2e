#pragma once

// Parses the NVIDIA driver's error lines in the kernel log, and says what each code means.

#include "input.hpp"

namespace sdcwatch::health {

/// One error line: an Xid from a GPU, or an SXid from an NVSwitch.
struct Xid {
  std::string pci;
  int code = 0;
  bool is_switch = false;
  std::string text{};
  std::optional<double> uptime_us{};
};

/// The position of the driver's first marker in `text`, or `npos`. Only the first counts, since the
/// rest of the line may hold a process's name, which a user chooses.
inline std::size_t driver_marker_in(std::string_view text) noexcept {
  return std::min(text.find("NVRM: "), text.find("SXid ("));
}

/// Whether `text`, which precedes the marker, is only what a log adds: time stamps, the host and
/// the kernel's tag. Otherwise the line merely quotes an Xid, as a segfault's line may in a file's
/// name.
inline bool is_preamble(std::string_view text) {
  if (const std::size_t device = text.rfind("nvidia-nvswitch");
      device != std::string::npos && text.find(": ", device) + 2 == text.size())
    text = text.substr(0, device);
  if (text.starts_with("kern  :")) text.remove_prefix(std::min(text.size(), text.find(": ") + 2));
  const std::size_t tag = text.find(": ");
  return tag == std::string::npos ||
         (text.substr(0, tag).ends_with("kernel") && tag == text.rfind(": "));
}

/// Parses a record of /dev/kmsg, or a line of dmesg, syslog or the journal. Returns nothing unless
/// the driver logged an error in it.
inline std::optional<Xid> parse_xid(std::string_view line) {
  constexpr int kOffTheBus = 79;
  constexpr double kFirstUserPriority = 8;
  Xid xid;
  const StringViews head = split(line.substr(0, line.find(';')), ",");
  if (head.size() >= 4 && parse_number(head[0]) && parse_number(head[1])) {
    if (parse_number(head[0]) >= kFirstUserPriority)  ///< Written from user space.
      return std::nullopt;                            // A process has written it.
    xid.uptime_us = parse_number(head[2]);
  } else if (line.starts_with('[')) {
    if (const auto seconds = parse_number(trimmed(line.substr(1, line.find(']') - 1))))
      xid.uptime_us = 1e6 * *seconds;
  }
  const std::size_t marker = driver_marker_in(line);
  if (marker == std::string::npos || !is_preamble(line.substr(0, marker))) return std::nullopt;
  line.remove_prefix(marker);
  xid.text = line.substr(0, 300);
  xid.is_switch = line.starts_with("SXid (");
  if (line.starts_with("NVRM: GPU ") && contains(line, "has fallen off the bus")) {
    const StringViews words = split(line, " ");
    xid.pci = canonical_pci(words.at(words.at(2) == "at" ? 3 : 2));
    xid.code = kOffTheBus;
  } else if (xid.is_switch || line.starts_with("NVRM: Xid (")) {
    const std::size_t open = line.find('(') + 1;
    const std::size_t close = line.find("): ");
    if (close == std::string_view::npos) return std::nullopt;
    std::string_view device = line.substr(open, std::min(close, line.find(' ', open)) - open);
    if (device.starts_with("PCI:")) device.remove_prefix(4);
    xid.pci = canonical_pci(device);
    const std::string_view code = line.substr(close + 3);
    std::from_chars(code.begin(), code.end(), xid.code);
  }
  return xid.pci.empty() || xid.code <= 0 ? std::nullopt : std::optional(xid);
}

/// The status that an Xid deserves, and a description. Codes that an application can cause on a
/// healthy GPU get `kPassed`.
inline std::pair<Status, std::string_view> meaning_of(const Xid& xid) {
  struct Meaning {
    std::vector<int> codes;
    Status status;
    std::string_view text;
  };
  static const Meaning meanings[] = {
      {{8, 11, 13, 25, 31, 43, 45, 68, 69}, Status::kPassed, "an application's own error"},
      {{63}, Status::kNoticed, "a row was remapped, or a page retired"},
      {{92}, Status::kNoticed, "many single-bit ECC errors"},
      {{94}, Status::kNoticed, "a memory error, which ended only its job"},
      {{109}, Status::kNoticed, "a context switch timed out"},
      {{48, 171, 172}, Status::kDegraded, "a double-bit ECC error; reset the GPU"},
      {{74}, Status::kDegraded, "an NVLink error"},
      {{54}, Status::kFailed, "the GPU's auxiliary power is missing"},
      {{64}, Status::kFailed, "a row could not be remapped"},
      {{79}, Status::kFailed, "the GPU has fallen off the bus; reboot the node"},
      {{95, 140}, Status::kFailed, "a memory error that was not contained; reset the GPU"},
      {{136, 155}, Status::kFailed, "an NVLink has failed; reset the GPU"},
      {{46, 62, 119, 120, 143, 158},
       Status::kFailed,
       "the GPU's firmware has stalled; reset the GPU"}};
  if (xid.is_switch || (xid.code >= 144 && xid.code <= 150)) {
    return contains(xid.text, " Fatal")
               ? std::pair(Status::kFailed, "a fatal NVLink or NVSwitch error")
               : std::pair(Status::kNoticed, "an NVLink or NVSwitch error");
  }
  if (xid.code == 154)
    return {contains(xid.text, "to 0x0 ") ? Status::kPassed : Status::kDegraded,
            "the driver asks for a recovery"};
  for (const Meaning& meaning : meanings) {
    if (std::ranges::count(meaning.codes, xid.code) != 0) return {meaning.status, meaning.text};
  }
  return {Status::kNoticed, "a code that sdcwatch does not know"};
}

}  // namespace sdcwatch::health
