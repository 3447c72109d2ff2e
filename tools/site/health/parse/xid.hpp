#pragma once

// Parses the NVIDIA driver's messages in the kernel log, and says what each code means.
//
// The messages are those of driver 595.45.04. The severities follow the actions in NVIDIA's Xid
// catalog of October 2025, and for the codes that it gives none, their names in that driver's
// nverror.h.

#include "input.hpp"
#include "site/health/measurements.hpp"

namespace sdcwatch::health {

/// One error: an Xid from a GPU, an SXid from an NVSwitch, or a GPU that did not start.
struct Xid {
  static constexpr int kInitFailed = 0;  ///< The driver gives this error no code.
  static constexpr int kOffTheBus = 79;
  static constexpr int kRecoveryChanged = 154;

  std::string pci;  ///< Empty if the message has no address.
  int code = 0;
  bool is_switch = false;
  std::string text{};

  [[nodiscard]] std::string site() const {
    return (code == kInitFailed ? "RmInitAdapter"
                                : fmt::format("{} {}", is_switch ? "SXid" : "Xid", code)) +
           " at " + (pci.empty() ? "an unknown address" : pci);
  }
};

/// The position of the driver's first marker in `text`, or `npos`. Only the first counts, since the
/// rest of the line may hold a process's name, which a user chooses.
inline std::size_t driver_marker_in(std::string_view text) noexcept {
  return std::min(text.find("NVRM: "), text.find("SXid ("));
}

/// The first PCI address among the words of `text`, or an empty string.
inline std::string first_address_in(std::string_view text) {
  for (const std::string_view word : split(text, " \\#")) {
    if (std::ranges::count(word, ':') >= 2 && contains(word, ".") && !canonical_pci(word).empty())
      return canonical_pci(word);
  }
  return {};
}

/// Parses a message from its marker on. Returns nothing unless it reports an error. Throws
/// `InputError` for an Xid whose address or code is damaged or cut short.
inline std::optional<Xid> parse_xid(std::string_view message) {
  Xid xid{.pci = {},
          .is_switch = message.starts_with("SXid ("),
          .text = std::string(message.substr(0, 300))};
  if (xid.is_switch || message.starts_with("NVRM: Xid")) {
    const std::size_t open = message.find('(') + 1;
    const std::size_t close = message.find("): ");
    if (close != std::string_view::npos && open < close) {
      std::string_view device =
          message.substr(open, std::min(close, message.find(' ', open)) - open);
      if (device.starts_with("PCI:")) device.remove_prefix(4);
      xid.pci = canonical_pci(device);
      const char* end = std::from_chars(message.begin() + close + 3, message.end(), xid.code).ptr;
      if (!xid.pci.empty() && xid.code > 0 && end != message.end() && *end == ',') return xid;
    }
    throw InputError(fmt::format("a line of the driver is damaged or cut short: {}", xid.text));
  }
  const bool is_lost =
      contains(message, "fallen off the bus") && !contains(message, "BR04");  // A bridge.
  if (!is_lost && !contains(message, "RmInitAdapter failed")) return std::nullopt;
  xid.code = is_lost ? Xid::kOffTheBus : Xid::kInitFailed;
  xid.pci = first_address_in(message);
  return xid;
}

/// The recovery action to which an Xid 154 changes, if its text says.
inline std::optional<unsigned> recovery_action_of(const Xid& xid) {
  const std::size_t to = xid.text.rfind(" to 0x");
  unsigned action = 0;
  const bool is_read =
      to != std::string::npos &&
      std::from_chars(xid.text.data() + to + 6, xid.text.data() + xid.text.size(), action, 16).ec ==
          std::errc();
  return is_read ? std::optional(action) : std::nullopt;
}

/// The status that an Xid deserves, and a description. Codes that an application can cause on a
/// healthy GPU get `kPassed`.
inline std::pair<Status, std::string> meaning_of(const Xid& xid) {
  struct Meaning {
    std::vector<int> codes;
    Status status;
    const char* text;
  };
  using enum Status;
  static const Meaning meanings[] = {
      {{8, 11, 13, 25, 31, 32, 37, 43, 45, 68, 69, 80, 137}, kPassed, "an application's own error"},
      {{106, 107, 162}, kPassed, "a notice that needs no action"},
      {{39,  40,  41,  60,  70,  71,  72,  75,  76,  77,  82,  83,  84,
        85,  86,  88,  89,  96,  97,  98,  99,  100, 101, 102, 103, 104,
        105, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135, 139},
       kNoticed,
       "an engine's error, which ended only its job"},
      {{38, 44, 66, 67, 78, 93, 141, 142, 152, 153, 159},
       kNoticed,
       "an error to report to NVIDIA if it recurs"},
      {{63}, kNoticed, "a row was remapped, or a page retired"},
      {{92}, kNoticed, "many single-bit ECC errors"},
      {{94}, kNoticed, "a memory error, which ended only its job"},
      {{121, 176}, kNoticed, "corrected errors on the link to the host"},
      {{157, 161}, kNoticed, "a part of the GPU could not be retired"},
      {{160}, kNoticed, "a memory channel was retired"},
      {{163, 164, 165}, kNoticed, "power smoothing is off, or worn out"},
      {{166, 170}, kNoticed, "an error of NVLink's encryption"},
      {{Xid::kInitFailed}, kDegraded, "the driver could not start the GPU"},
      {{48, 171, 172}, kDegraded, "a double-bit ECC error; reset the GPU"},
      {{74}, kDegraded, "an NVLink error"},
      {{109}, kDegraded, "a context switch timed out; reset the GPU"},
      {{151}, kDegraded, "a key could not be rotated; restart the virtual machine"},
      {{156}, kDegraded, "a part of the GPU was retired; reset the GPU"},
      {{168}, kDegraded, "the GPU has less memory than it should"},
      {{54}, kFailed, "the GPU's auxiliary power is missing"},
      {{64}, kFailed, "a row could not be remapped"},
      {{79}, kFailed, "the GPU has fallen off the bus; reboot the node"},
      {{95, 140}, kFailed, "a memory error that was not contained; reset the GPU"},
      {{110}, kFailed, "a security fault; reset the GPU"},
      {{136, 155}, kFailed, "an NVLink has failed; reset the GPU"},
      {{167, 173}, kFailed, "the link to the host has failed"},
      {{175}, kFailed, "the memory subsystem has failed"},
      {{46, 62, 119, 120, 143, 158, 169},
       kFailed,
       "the GPU's firmware has stalled; reset the GPU"}};
  if (xid.is_switch || (xid.code >= 144 && xid.code <= 150)) {
    if (contains(xid.text, " Fatal")) return {kFailed, "a fatal NVLink or NVSwitch error"};
    return {kNoticed, "an NVLink or NVSwitch error"};
  }
  if (xid.code == Xid::kRecoveryChanged) {
    const std::optional<unsigned> action = recovery_action_of(xid);
    return action ? meaning_of_recovery(*action)
                  : std::pair(kNoticed, std::string("the driver's advice on recovery has changed"));
  }
  // The line of that error itself may have been lost, or be in an older part of the log.
  constexpr std::string_view kCause = "caused by previous Xid ";
  if (const std::size_t at = xid.text.rfind(kCause); xid.code == 45 && at != std::string::npos) {
    Xid cause{xid.pci};
    std::from_chars(&xid.text[at + kCause.size()], xid.text.data() + xid.text.size(), cause.code);
    if (cause.code > 0 && meaning_of(cause).first != kPassed)
      return {kNoticed, fmt::format("a job was ended by an earlier Xid {}", cause.code)};
  }
  for (const Meaning& meaning : meanings) {
    if (std::ranges::count(meaning.codes, xid.code) != 0) return {meaning.status, meaning.text};
  }
  return {kNoticed, "a code that sdcwatch does not know"};
}

}  // namespace sdcwatch::health
