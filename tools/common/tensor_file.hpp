#pragma once

// Reads the safetensors files that hold captures, traces and operands, for the program and for the
// Python package. evidence/safetensors.hpp writes them.

#include <nlohmann/json.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/file.hpp>
#include <sdcwatch/evidence/safetensors.hpp>

namespace sdcwatch::cli {

using detail::kOperandsFormat;

/// An open file. Opening checks the header and the file's length, and `read` checks that tensor's
/// digest. Both throw `EvidenceError`.
class TensorFile {
 public:
  /// Objects are sorted, since an ordered one takes linear time to find a key in.
  using Tree = nlohmann::json;

  TensorFile(std::filesystem::path path, const std::vector<std::string_view>& formats)
      : path_(std::move(path)) {
    const detail::File file = detail::File::open(path_);
    std::error_code error;
    const std::uint64_t file_bytes = std::filesystem::file_size(path_, error);
    char start[9] = {};
    if (error || file.read_at(0, start, sizeof(start)) < sizeof(start) || start[8] != '{')
      refuse("is not a safetensors file");
    std::uint64_t size = 0;
    std::memcpy(&size, start, sizeof(size));
    if (size > std::min(detail::kMaxHeaderBytes, file_bytes - 8))
      refuse("is cut short, inside its header");
    std::string header(size, '\0');
    file.read_at(8, header.data(), size);
    data_ = 8 + size;
    parse([&] { check(header, formats, file_bytes); });
  }

  [[nodiscard]] const std::string& format() const noexcept { return format_; }
  [[nodiscard]] const Tree& metadata() const noexcept { return metadata_; }
  [[nodiscard]] const Tree& manifest() const noexcept { return manifest_; }

  /// Each tensor's type, shape and offsets, by its name.
  [[nodiscard]] const Tree& table() const noexcept { return table_; }

  [[nodiscard]] std::string read(const std::string& key) const {
    const Tree& offsets = table_.at(key).at("data_offsets");
    std::string bytes(offsets.at(1).get<std::uint64_t>() - offsets.at(0).get<std::uint64_t>(),
                      '\0');
    read_into(key, bytes);
    return bytes;
  }

  /// `bytes` has the size of the tensor.
  void read_into(const std::string& key, std::span<char> bytes) const {
    const auto begin = table_.at(key).at("data_offsets").at(0).get<std::uint64_t>();
    detail::File::open(path_).read_at(data_ + begin, bytes.data(), bytes.size());
    if (detail::digest_text({bytes.data(), bytes.size()}) != digests_.value(key, ""))
      refuse(fmt::format("has been altered or damaged: tensor '{}' has a wrong digest", key));
  }

  /// Runs `take`, for which a missing or mistyped field is a refusal of this file.
  template <class Take>
  void parse(Take&& take) const {
    try {
      take();
    } catch (const Tree::exception&) {
      refuse("has been altered or damaged: its header is invalid");
    }
  }

  [[noreturn]] void refuse(std::string_view why) const {
    throw EvidenceError(fmt::format("{} {}", path_.string(), why));
  }

 private:
  static constexpr int kMaxDepth = 64;

  /// Parses JSON of limited depth. The parser does not recurse, but copying a tree does.
  [[nodiscard]] Tree tree_of(const std::string& text) const {
    int depth = 0;
    bool quoted = false;
    for (std::size_t i = 0; i < text.size(); ++i) {
      if (text[i] == '\\')
        ++i;
      else if (text[i] == '"')
        quoted = !quoted;
      else if (!quoted && (text[i] == ']' || text[i] == '}'))
        --depth;
      else if (!quoted && (text[i] == '[' || text[i] == '{') && ++depth > kMaxDepth)
        refuse(fmt::format("has a header that is nested over {} deep", kMaxDepth));
    }
    return Tree::parse(text);
  }

  /// Where a tensor's bytes end. Refuses one whose offsets do not fit its type and shape.
  [[nodiscard]] std::uint64_t end_of(const Tree& entry) const {
    std::uint64_t bytes = detail::safetensors_element_bytes(entry.at("dtype").get<std::string>());
    bool is_valid = bytes != 0;
    for (const std::int64_t size : entry.at("shape").get<std::vector<std::int64_t>>())
      is_valid = is_valid && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
    const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
    if (!is_valid || begin > end || end - begin != bytes)
      refuse("has been altered or damaged: its header is invalid");
    return end;
  }

  void check(const std::string& header, const std::vector<std::string_view>& formats,
             std::uint64_t file_bytes) {
    table_ = tree_of(header);
    metadata_ = table_.value("__metadata__", Tree::object());
    table_.erase("__metadata__");
    format_ = metadata_.value("format", "");
    if (std::ranges::count(formats, format_) == 0)
      refuse(fmt::format("is no {} file: its format is '{}'", *formats.begin(), format_));
    if (const auto version = metadata_.at("version").get<std::string>();
        version != detail::kTensorFileVersion) {
      refuse(fmt::format(
          "has format '{}', but this sdcwatch reads formats up to 1; use a newer release",
          version));
    }
    if (!header.starts_with(detail::kHeaderStart) || detail::with_checksum(header) != header)
      refuse("has been altered or damaged: its checksum is wrong");
    std::uint64_t end = 0;
    for (const Tree& entry : table_) end = std::max(end, end_of(entry));
    if (file_bytes - data_ != end) {
      refuse(fmt::format("{}: it has {} bytes, not {}",
                         file_bytes - data_ < end ? "is cut short" : "has been added to",
                         file_bytes, data_ + end));
    }
    digests_ = tree_of(metadata_.at("digests"));
    manifest_ = tree_of(metadata_.value("manifest", "{}"));
  }

  std::filesystem::path path_;
  std::uint64_t data_ = 0;
  std::string format_;
  Tree table_;
  Tree metadata_;
  Tree digests_;
  Tree manifest_;
};

}  // namespace sdcwatch::cli
