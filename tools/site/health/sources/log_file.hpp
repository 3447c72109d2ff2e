#pragma once

// Reads the lines of a log as it grows: /dev/kmsg, a pipe, a file that gets rotated, or a
// compressed file.

#include <sys/stat.h>

#include <functional>

#include "common/process.hpp"
#include "site/health/parse/input.hpp"

namespace sdcwatch::health {

class LogFile {
 public:
  using Visit = std::function<void(std::string_view line)>;

  explicit LogFile(std::string path) : path_(std::move(path)) {}
  LogFile(const LogFile&) = delete;
  LogFile& operator=(const LogFile&) = delete;
  ~LogFile() { close(); }

  /// Visits the lines that are new since the last call. An unfinished last line is left for the
  /// next call, unless `is_last`. If any text could not be read, it throws `InputError` after
  /// visiting the rest.
  void read(bool is_last, const Visit& visit) {
    struct stat now{};
    const int error = stat(path_.c_str(), &now) == 0 ? 0 : errno;
    if (file_ >= 0 && (error != 0 || now.st_ino != inode_)) {
      if (!is_compressed_) read_new(true, visit);  // What was written just before the rotation.
      close();
    }
    if (error != 0) fail(error);
    if (file_ >= 0 && S_ISREG(now.st_mode) && was_truncated()) close();
    if (file_ < 0) {
      // The last reading of a pipe waits for its writer to finish.
      file_ = open(path_.c_str(),
                   O_RDONLY | O_CLOEXEC | (is_last && S_ISFIFO(now.st_mode) ? 0 : O_NONBLOCK));
      if (file_ < 0) fail(errno);
      inode_ = now.st_ino;
      const char* program = S_ISREG(now.st_mode) ? decompressor() : nullptr;
      is_compressed_ = program != nullptr;
      if (is_compressed_) decompress(program, visit);
    }
    if (!is_compressed_) read_new(is_last, visit);
  }

  [[nodiscard]] const std::string& path() const noexcept { return path_; }

 private:
  static constexpr std::size_t kLongestLine = 1 << 16;

  [[noreturn]] void fail(int error) {
    close();
    throw InputError(fmt::format("cannot read {}: {}", path_, std::strerror(error)));
  }

  void close() noexcept {
    if (file_ >= 0) ::close(std::exchange(file_, -1));
    pending_.clear();
    last_read_.clear();
  }

  /// It may have grown past the old length again since.
  [[nodiscard]] bool was_truncated() const {
    std::string there(last_read_.size(), '\0');
    const off_t at = lseek(file_, 0, SEEK_CUR) - std::ssize(there);
    return pread(file_, there.data(), there.size(), at) != std::ssize(there) || there != last_read_;
  }

  /// The program that unpacks this file, or null if it is not compressed.
  [[nodiscard]] const char* decompressor() const {
    char start[4] = {};
    if (pread(file_, start, sizeof(start), 0) < 0) return nullptr;
    for (const auto& [magic, program] :
         {std::pair("\x1f\x8b", "gzip"), std::pair("\xfd\x37zX", "xz"),
          std::pair("\x28\xb5\x2f\xfd", "zstd"), std::pair("BZh", "bzip2")}) {
      if (std::string_view(start, sizeof(start)).starts_with(magic)) return program;
    }
    return nullptr;
  }

  void decompress(const char* program, const Visit& visit) {
    const cli::CommandResult ended = cli::execute({{program, "-dcf", "--", path_}});
    for (std::size_t at = 0; at < ended.out.size(); at += kLongestLine)
      take(std::string_view(ended.out).substr(at, kLongestLine), visit);
    take("\n", visit);
    if (ended.failure.empty() && ended.out.size() < cli::kMaxOutputBytes) return;
    close();
    throw InputError(fmt::format("cannot unpack all of {}: {}", path_,
                                 ended.failure.empty() ? "it holds over 256 MiB" : ended.failure));
  }

  void read_new(bool is_last, const Visit& visit) {
    std::string chunk(kLongestLine, '\0');
    bool has_lost_lines = false;
    for (;;) {
      const ssize_t got = ::read(file_, chunk.data(), chunk.size());
      if (got < 0 && errno == EPIPE) {
        has_lost_lines = true;
        continue;
      }
      if (got < 0 && errno != EAGAIN && errno != EINTR) fail(errno);
      if (got <= 0) break;
      const std::string_view bytes(chunk.data(), static_cast<std::size_t>(got));
      last_read_ = bytes.substr(bytes.size() - std::min<std::size_t>(bytes.size(), 256));
      take(bytes, visit);
    }
    if (is_last) take("\n", visit);
    if (has_lost_lines) throw InputError("the kernel has overwritten lines before they were read");
  }

  /// Adds to `pending_`, and visits the lines that are now whole. NULs are dropped, and a block of
  /// nothing else is skipped at once, since rotation by copytruncate may leave gigabytes of them.
  void take(std::string_view bytes, const Visit& visit) {
    if (bytes[0] == '\0' && bytes.starts_with(bytes.substr(1))) return;
    pending_ += bytes;
    if (bytes.find('\0') != std::string::npos) std::erase(pending_, '\0');
    pending_ = cli::with_plain_spaces(std::move(pending_));
    std::ranges::replace(pending_, '\r', '\n');
    if (pending_.size() > 2 * kLongestLine) pending_ += '\n';
    std::size_t from = 0;
    for (std::size_t end = 0; (end = pending_.find('\n', from)) != std::string::npos;
         from = end + 1) {
      if (end > from) visit(std::string_view(pending_).substr(from, end - from));
    }
    pending_.erase(0, from);
  }

  std::string path_;
  std::string pending_;    ///< Text that was read, and is not yet a whole line.
  std::string last_read_;  ///< The bytes just before the file's position.
  int file_ = -1;
  ino_t inode_ = 0;
  bool is_compressed_ = false;
};

}  // namespace sdcwatch::health
