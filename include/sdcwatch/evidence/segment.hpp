#pragma once

#include <optional>
#include <sdcwatch/evidence/codec.hpp>
#include <sdcwatch/evidence/file.hpp>

namespace sdcwatch::detail {

/// Finds the intact entries of one file. It holds no descriptor between reads, so any number of
/// cursors can exist, and each read sees what other hosts have written to NFS since the last.
class SegmentCursor {
 public:
  SegmentCursor(std::filesystem::path path, std::size_t buffer_bytes)
      : path_(std::move(path)), capacity_(std::max(buffer_bytes, 2 * kMaxFrame)) {}

  /// Decodes the next intact entry, and sets `skipped` to the number of bad bytes before it. If
  /// there is none it returns false and stays put: bad bytes at the end are not yet written.
  bool next(Entry& entry, std::uint64_t& skipped) {
    bool fresh = false;
    for (std::uint64_t at = offset_, optional = 0;;) {
      const std::string_view bytes = from(at);
      const std::string_view payload = frame_payload(bytes);
      const std::size_t size = kFrameHead + payload.size() + 4;
      if (!payload.empty() && decode(payload, entry)) {
        skipped = at - offset_ - optional;
        previous_ = offset_;
        offset_ = at + size;
        return true;
      }
      if (!payload.empty() && static_cast<std::uint8_t>(payload[0]) >= kFirstOptionalType) {
        at += size;
        optional += size;
        continue;
      }
      if (!fresh || (bytes.size() < kMaxFrame && buffer_.size() == capacity_)) {
        load(at);
        fresh = true;
      } else if (bytes.empty()) {
        return false;
      } else {
        at += std::min(bytes.find(kFrameMarker, 1), bytes.size());
      }
    }
  }

  /// Makes the next call read the last entry's stretch again, from the file.
  void step_back() noexcept {
    offset_ = previous_;
    buffer_.clear();
  }

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }

 private:
  [[nodiscard]] std::string_view from(std::uint64_t at) const noexcept {
    if (at < buffer_offset_ || at - buffer_offset_ >= buffer_.size()) return {};
    return std::string_view(buffer_).substr(at - buffer_offset_);
  }

  void load(std::uint64_t at) {
    const File file = File::open(path_);
    buffer_.resize(capacity_);
    buffer_offset_ = at;
    buffer_.resize(file.read_at(at, buffer_.data(), capacity_));
  }

  std::filesystem::path path_;
  std::size_t capacity_;
  std::string buffer_;
  std::uint64_t buffer_offset_ = 0;
  std::uint64_t offset_ = kFileMagic.size();
  std::uint64_t previous_ = kFileMagic.size();
};

/// The file's header, or its second copy if the first is damaged.
inline std::optional<Header> read_header(const std::filesystem::path& path) {
  SegmentCursor cursor(path, 0);
  Entry entry;
  for (std::uint64_t skipped = 0; cursor.next(entry, skipped);) {
    if (auto* header = std::get_if<Header>(&entry)) return std::move(*header);
  }
  return std::nullopt;
}

}  // namespace sdcwatch::detail
