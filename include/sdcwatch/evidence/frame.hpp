#pragma once

// Each entry is a frame of its own: a marker byte, a 16-bit length, the payload and a CRC-32C. So
// a cut file gives up every whole entry, and a reader finds its way back after damage. The framing
// is the same in all format versions.

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace sdcwatch::detail {

inline constexpr std::string_view kFileMagic = "SDCWATCH";
inline constexpr char kFrameMarker = '\xa7';
inline constexpr std::size_t kFrameHead = 3;
inline constexpr std::size_t kMaxPayload = 2040;
inline constexpr std::size_t kMaxFrame = kFrameHead + kMaxPayload + 4;

inline std::uint32_t crc32c_portable(std::string_view bytes) noexcept {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82f63b78 : 0);
      table[byte] = crc;
    }
    return table;
  }();
  std::uint32_t crc = ~0U;
  for (const char c : bytes) crc = (crc >> 8) ^ kTable[(crc ^ static_cast<unsigned char>(c)) & 255];
  return ~crc;
}

/// CRC-32C, by the CPU's instruction where there is one.
inline std::uint32_t crc32c(std::string_view bytes) noexcept {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  if (__builtin_cpu_supports("sse4.2")) {
    std::uint64_t crc = ~0U;
    for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes.data(), 8);
      asm("crc32q %1, %0" : "+r"(crc) : "r"(word));
    }
    for (const char c : bytes) asm("crc32b %1, %k0" : "+r"(crc) : "r"(c));
    return ~static_cast<std::uint32_t>(crc);
  }
#endif
  return crc32c_portable(bytes);
}

inline void append_frame(std::string& out, std::string_view payload) {
  const std::size_t start = out.size();
  out += kFrameMarker;
  out += static_cast<char>(payload.size() & 255);
  out += static_cast<char>(payload.size() >> 8);
  out += payload;
  const std::uint32_t crc = crc32c(std::string_view(out).substr(start));
  out.append(reinterpret_cast<const char*>(&crc), 4);
}

/// The payload of the whole, intact frame that `bytes` starts with. Empty if there is none.
inline std::string_view frame_payload(std::string_view bytes) noexcept {
  if (bytes.size() < kFrameHead || bytes[0] != kFrameMarker) return {};
  std::uint16_t size = 0;
  std::memcpy(&size, bytes.data() + 1, 2);
  if (size > kMaxPayload || bytes.size() < kFrameHead + size + 4) return {};
  std::uint32_t crc = 0;
  std::memcpy(&crc, bytes.data() + kFrameHead + size, 4);
  if (crc != crc32c(bytes.substr(0, kFrameHead + size))) return {};
  return bytes.substr(kFrameHead, size);
}

}  // namespace sdcwatch::detail
