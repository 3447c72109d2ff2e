#pragma once

// The checksum of a safetensors header. The header lists the digests of its tensors, so it vouches
// for the whole file. docs/captures.md has the format.

#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/scan/detail/host_scan.hpp>
#include <string>

namespace sdcwatch::detail {

inline constexpr std::string_view kSealStart = R"({"__metadata__":{"checksum":")";
inline constexpr std::size_t kSealDigits = 16;

inline std::string digest_text(std::string_view bytes) {
  const Tensor tensor(bytes.data(), bytes.size(), Dtype::kInt8);
  return fmt::format("{:016x}", scan_on_host(tensor, Parts::kDigest).totals.digest);
}

/// Fills in the digits that follow `kSealStart`.
inline std::string sealed(std::string header) {
  header.replace(kSealStart.size(), kSealDigits, kSealDigits, '0');
  return header.replace(kSealStart.size(), kSealDigits, digest_text(header));
}

inline bool is_sealed(const std::string& header) {
  return header.starts_with(kSealStart) && sealed(header) == header;
}

}  // namespace sdcwatch::detail
