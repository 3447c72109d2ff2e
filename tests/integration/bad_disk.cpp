// Preloaded, this makes writes to evidence logs fail once they reach 20,000 bytes. BAD_DISK is
// "full" or "stalled".

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved.
extern "C" ssize_t write(int fd, const void* bytes, size_t size) {
  constexpr off_t kRoom = 20000;
  std::error_code ignored;
  struct stat file{};
  const char* mode = std::getenv("BAD_DISK");
  if (mode != nullptr && fstat(fd, &file) == 0 &&
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored).extension() ==
          ".sdcw") {
    while (file.st_size >= kRoom && std::string(mode) == "stalled") pause();
    if (file.st_size >= kRoom) return errno = ENOSPC, -1;
    size = std::min(size, static_cast<size_t>(kRoom - file.st_size));
  }
  return syscall(SYS_write, fd, bytes, size);
}
