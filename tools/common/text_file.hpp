#pragma once

// Reads text files. All text is UTF-8: no other encoding is detected or converted.

#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/file.hpp>

#include "text.hpp"

namespace sdcwatch::cli {

/// A file, or another program's output, that cannot be read or understood.
class InputError : public Error {
 public:
  using Error::Error;
};

/// Reads up to 64 MiB that a program or the kernel wrote, such as a log or a file in /proc. A UTF-8
/// byte order mark is dropped. Bytes that are not UTF-8 are kept, so that one garbled line does not
/// hide the rest. Throws `InputError`, also for UTF-16, of which no line could be understood.
inline std::string read_text(const std::filesystem::path& path) {
  constexpr std::size_t kMaxBytes = 64 << 20;
  std::string bytes;
  try {
    // Files in /proc and /sys do not know their size, so read until a read comes up short.
    const detail::File file = detail::File::open(path);
    std::size_t size = 0;
    for (std::size_t step = 4096; size == bytes.size(); step *= 2) {
      bytes.resize(size + step);
      size += file.read_at(size, bytes.data() + size, step);
      if (size > kMaxBytes) throw InputError(fmt::format("{} is over 64 MiB", path.string()));
    }
    bytes.resize(size);
  } catch (const std::system_error& error) {
    throw InputError(error.what());
  }
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    throw InputError(fmt::format("{} is in UTF-16; save it as UTF-8", path.string()));
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.erase(0, 3);
  return bytes;
}

/// Reads a file that a person saved. It is like `read_text`, but throws `InputError` with the line
/// unless all of it is UTF-8 text. `format` names what to save it as.
inline std::string read_utf8(const std::filesystem::path& path, std::string_view format = "text") {
  std::string text = read_text(path);
  const std::string valid = as_utf8(text);
  if (valid == text) return text;
  const auto line = 1 + std::count(text.begin(), std::ranges::mismatch(text, valid).in1, '\n');
  throw InputError(fmt::format("{}, line {}: this is not UTF-8 text; save the file as {} in UTF-8",
                               path.string(), line, format));
}

}  // namespace sdcwatch::cli
