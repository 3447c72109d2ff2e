#pragma once

// Small text files that several hosts append to and poll. Each call opens the file anew, since only
// that makes NFS show what other hosts have written.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

namespace sdcwatch::detail {

/// Makes the file unless it exists, and returns its size, or 0 if that fails.
inline off_t make_file(const std::filesystem::path& path) noexcept {
  const int file = ::open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0666);
  if (file < 0) return 0;
  const off_t size = std::max<off_t>(0, ::lseek(file, 0, SEEK_END));
  ::close(file);
  return size;
}

/// The whole lines among `most` bytes from `start`. A file that cannot be read has none.
inline std::vector<std::string> lines_of(const std::filesystem::path& path, off_t start,
                                         off_t most) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  const off_t size = std::clamp<off_t>(::lseek(file, 0, SEEK_END) - start, 0, most);
  std::string text(static_cast<std::size_t>(size), '\0');
  const ssize_t got = ::pread(file, text.data(), text.size(), start);
  ::close(file);
  text.resize(static_cast<std::size_t>(std::max<ssize_t>(got, 0)));
  std::vector<std::string> all;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line) && !lines.eof();) all.push_back(line);
  return all;
}

/// Appends in a single write. Throws `std::system_error`.
inline void append_line(const std::filesystem::path& path, std::string line) {
  line += '\n';
  const int file = ::open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  bool done = file >= 0 && ::write(file, line.data(), line.size()) == std::ssize(line);
  done = file >= 0 && ::close(file) == 0 && done;
  if (!done) throw std::system_error(errno, std::generic_category(), path.string());
}

}  // namespace sdcwatch::detail
