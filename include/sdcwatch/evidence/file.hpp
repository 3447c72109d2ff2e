#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>

namespace sdcwatch::detail {

/// An open file. Failures throw `std::system_error`, with the path.
class File {
 public:
  /// Never replaces a file that exists.
  static File create(const std::filesystem::path& path, mode_t mode = 0666) {
    return {path, O_WRONLY | O_CREAT | O_EXCL | O_APPEND, mode};
  }
  /// Does not wait for the writer of a pipe that stands in for the file.
  static File open(const std::filesystem::path& path) { return {path, O_RDONLY | O_NONBLOCK}; }

  File(File&& other) noexcept : path_(std::move(other.path_)), fd_(std::exchange(other.fd_, -1)) {}
  File& operator=(File&&) = delete;
  ~File() {
    if (fd_ >= 0) ::close(fd_);
  }

  /// Reads fewer than `size` bytes only at the end of the file.
  std::size_t read_at(std::uint64_t offset, char* to, std::size_t size) const {
    std::size_t done = 0;
    while (done < size) {
      const ssize_t got = ::pread(fd_, to + done, size - done, static_cast<off_t>(offset + done));
      if (got == 0) break;
      done += checked(got, "read");
    }
    return done;
  }

  /// Also starts the write-back, without which NFS shows other hosts nothing for half a minute.
  void append(std::string_view bytes) const {
    while (!bytes.empty()) {
      bytes.remove_prefix(checked(::write(fd_, bytes.data(), bytes.size()), "write"));
    }
#ifdef __linux__
    ::sync_file_range(fd_, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
  }

  /// Has the file system set room aside for the file to grow to `bytes`, if it can do that.
  void reserve([[maybe_unused]] std::uint64_t bytes) const noexcept {
#ifdef __linux__
    ::fallocate(fd_, FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(bytes));
#endif
  }

  void sync() const {
    if (::fdatasync(fd_) != 0 && errno != EINVAL) checked(-1, "write");
  }

 private:
  File(std::filesystem::path path, int flags, mode_t mode = 0)
      : path_(std::move(path)), fd_(::open(path_.c_str(), flags | O_CLOEXEC, mode)) {
    if (fd_ < 0) fail("open");
  }

  std::size_t checked(ssize_t result, const char* verb) const {
    if (result < 0 && errno != EINTR) fail(verb);
    return result < 0 ? 0 : static_cast<std::size_t>(result);
  }

  [[noreturn]] void fail(const char* verb) const {
    const int code = errno;
    throw std::system_error(code, std::generic_category(),
                            std::string("cannot ") + verb + " " + path_.string());
  }

  std::filesystem::path path_;
  int fd_;
};

/// Readers see all of the file or none of it. Throws `std::system_error`.
inline void write_whole(const std::filesystem::path& path, std::string_view bytes, mode_t mode) {
  const std::filesystem::path unfinished =
      path.parent_path() / ("." + path.filename().string() + "." + std::to_string(::getpid()));
  try {
    create_directories(path.parent_path());
    const File file = File::create(unfinished, mode);
    file.append(bytes);
    file.sync();
    rename(unfinished, path);
  } catch (const std::system_error&) {
    std::error_code ignored;
    remove(unfinished, ignored);
    throw;
  }
}

}  // namespace sdcwatch::detail
