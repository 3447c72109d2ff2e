#pragma once

// The header of the safetensors files that hold captures, traces and the operands of mismatches.
// It lists the digests of its tensors and has a checksum of its own, so it vouches for the whole
// file. docs/formats.md has the format. The one reader is tools/common/tensor_file.hpp, since it
// needs a JSON parser and this library has none.

#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/scan/detail/host_scan.hpp>
#include <string>
#include <vector>

namespace sdcwatch::detail {

inline constexpr std::string_view kOperandsFormat = "sdcwatch-operands";
inline constexpr std::string_view kTensorFileVersion = "1";
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  ///< The format's own limit.

/// Every header starts with this, and then the digits of its checksum.
inline constexpr std::string_view kHeaderStart = R"({"__metadata__":{"checksum":")";
inline constexpr std::size_t kChecksumDigits = 16;

/// The format's name for a type.
constexpr std::string_view safetensors_name(Dtype dtype) noexcept {
  constexpr std::string_view kNames[] = {"F32", "BF16", "F16", "F8_E4M3", "F8_E5M2",
                                         "F64", "I8",   "I16", "I32",     "I64"};
  return kNames[static_cast<int>(dtype)];
}

/// The size of an element of the type with this name, or 0 if no file of ours has that type.
constexpr std::uint64_t safetensors_element_bytes(std::string_view name) noexcept {
  for (int code = 0; code <= static_cast<int>(Dtype::kInt64); ++code) {
    if (name == safetensors_name(static_cast<Dtype>(code)))
      return size_of(static_cast<Dtype>(code));
  }
  return name == "U8" || name == "BOOL" ? 1 : 0;
}

/// The digest of some bytes, in 16 hexadecimal digits.
inline std::string digest_text(std::string_view bytes) {
  const Tensor tensor(bytes.data(), bytes.size(), Dtype::kInt8);
  return fmt::format("{:016x}", scan_on_host(tensor, Parts::kDigest).totals.digest);
}

/// Fills in the checksum of a header's JSON, which is its digest with those digits taken as 0.
inline std::string with_checksum(std::string json) {
  json.replace(kHeaderStart.size(), kChecksumDigits, kChecksumDigits, '0');
  return json.replace(kHeaderStart.size(), kChecksumDigits, digest_text(json));
}

/// Quotes text for JSON. Unless it `is_utf8`, each byte past ASCII becomes the code point of the
/// same value, so that any bytes give valid JSON.
inline std::string json_string(std::string_view text, bool is_utf8 = false) {
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || (byte >= 0x7f && !is_utf8)) {
      quoted += fmt::format("\\u{:04x}", byte);
      continue;
    }
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + '"';
}

/// A tensor to write.
struct StoredTensor {
  std::string name;  ///< In UTF-8.
  std::string_view type;
  std::vector<std::int64_t> shape;
  std::string_view bytes;
};

using Metadata = std::vector<std::pair<std::string, std::string>>;

/// The start of a file, which the tensors' bytes must follow in their order. Throws `Error` if the
/// header would be too long.
inline std::string safetensors_header(std::string_view format, const Metadata& metadata,
                                      std::span<const StoredTensor> tensors) {
  std::string table;
  std::string digests;
  std::uint64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    const std::string name = json_string(tensor.name, true);
    std::string shape;
    for (const std::int64_t size : tensor.shape)
      shape += fmt::format("{}{}", shape.empty() ? "" : ",", size);
    end += tensor.bytes.size();
    table += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name,
                         tensor.type, shape, end - tensor.bytes.size(), end);
    digests +=
        fmt::format(R"({}{}:"{}")", digests.empty() ? "" : ",", name, digest_text(tensor.bytes));
  }
  std::string json =
      fmt::format(R"({}{:016}","format":"{}","version":"{}","digests":{})", kHeaderStart, 0, format,
                  kTensorFileVersion, json_string('{' + digests + '}', true));
  for (const auto& [key, value] : metadata)
    json += ',' + json_string(key) + ':' + json_string(value);
  json += '}' + table + '}';
  json.resize(ceil_div(json.size(), 8) * 8, ' ');
  const std::uint64_t length = json.size();
  if (length > kMaxHeaderBytes)
    throw Error(fmt::format("the file would have a header of over {} bytes", kMaxHeaderBytes));
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + with_checksum(json);
}

}  // namespace sdcwatch::detail
