// Starts a child with fork and exec, and waits for it with a time limit.

#include "process.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <sdcwatch/detail/fmt.hpp>
#include <system_error>
#include <thread>

namespace sdcwatch::cli {
namespace {

/// An anonymous file in memory, for one of a child's streams. Unlike a pipe it never fills up, so
/// neither process waits for the other.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view text = {}) : fd_(memfd_create("sdcwatch", MFD_CLOEXEC)) {
    if (fd_ < 0 || pwrite(fd_, text.data(), text.size(), 0) != std::ssize(text))
      throw std::system_error(errno, std::generic_category(), "cannot make a file in memory");
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(fd_); }

  [[nodiscard]] int fd() const noexcept { return fd_; }

  [[nodiscard]] std::string text() const {
    const off_t size = std::clamp<off_t>(lseek(fd_, 0, SEEK_END), 0, kMaxOutputBytes);
    std::string bytes(static_cast<std::size_t>(size), '\0');
    const ssize_t got = pread(fd_, bytes.data(), bytes.size(), 0);
    bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(got, 0)));
    return bytes;
  }

 private:
  int fd_;
};

/// Our environment without the variables that hold secrets, since launchers copy their environment
/// into jobs.
std::vector<char*> environment_for_children() {
  std::vector<char*> variables;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string_view text = *each;
    if (!text.starts_with("SDCWATCH_LEDGER=") && !text.starts_with("SDCWATCH_WEBHOOK=") &&
        !text.starts_with("SDCWATCH_REDFISH_LOGIN=") && !text.starts_with("PGPASSWORD="))
      variables.push_back(*each);
  }
  variables.push_back(nullptr);
  return variables;
}

}  // namespace

std::string last_line_of(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(" \r\n") + 1);
  return std::string(text.substr(text.rfind('\n') + 1, 500));
}

pid_t fork_tied_to_parent() {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)) _exit(1);
  return child;
}

std::vector<char*> pointers_to(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::string default_python() {
  if (const char* caller = std::getenv("_SDCWATCH_PYTHON")) return caller;
  std::error_code ignored;
  const auto beside = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  return exists(beside / "python3", ignored) ? (beside / "python3").string() : "python3";
}

void install_signal_handlers() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP})
    std::signal(number, [](int /*number*/) { is_interrupted = true; });
}

void sleep_unless_interrupted(double seconds) {
  using namespace std::chrono;
  const auto end = steady_clock::now() + duration<double>(seconds);
  while (!is_interrupted && steady_clock::now() < end)
    std::this_thread::sleep_for(milliseconds(10));
}

CommandResult execute(const Command& command) {
  const std::vector<char*> words = pointers_to(command.words);
  const std::vector<char*> variables = environment_for_children();
  const MemoryFile in(command.input);
  const MemoryFile out;
  const MemoryFile err;
  const MemoryFile launch_error;

  std::signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot fork");
  if (child == 0) {
    std::signal(SIGTERM, SIG_DFL);
    std::signal(SIGPIPE, SIG_DFL);  // The HTTP libraries ignore it, and exec would pass that on.
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(in.fd(), STDIN_FILENO);
    dup2(command.is_shown ? STDERR_FILENO : out.fd(), STDOUT_FILENO);
    if (!command.is_shown) dup2(err.fd(), STDERR_FILENO);
    if (getppid() == parent) execvpe(words[0], words.data(), variables.data());
    const auto code = static_cast<char>(errno);
    _exit(write(launch_error.fd(), &code, 1) == 1 ? 127 : 126);
  }

  int status = 0;
  // Polls the child, and returns whether it has exited within that time.
  const auto ends_within = [&](double seconds, bool heeds_signals) {
    using namespace std::chrono;
    const auto end = steady_clock::now() + duration<double>(seconds);
    for (int pause = 1; waitpid(child, &status, WNOHANG) == 0; pause = std::min(pause + 1, 20)) {
      if (steady_clock::now() > end || (heeds_signals && is_interrupted)) return false;
      std::this_thread::sleep_for(milliseconds(pause));
    }
    return true;
  };
  CommandResult ended;
  if (!ends_within(command.timeout_seconds, true)) {
    kill(child, SIGTERM);
    if (!ends_within(command.grace_seconds, false) && kill(child, SIGKILL) == 0)
      ends_within(1, false);
    ended.has_timed_out = !is_interrupted;
    ended.failure = ended.has_timed_out ? fmt::format("it took over {} s", command.timeout_seconds)
                                        : "it was interrupted";
    ended.out = out.text();
    return ended;
  }
  ended.out = out.text();
  ended.err = err.text();
  if (const std::string code = launch_error.text(); !code.empty()) {
    ended.has_started = false;
    ended.failure = fmt::format("cannot run {}: {}", command.words[0], std::strerror(code[0]));
  } else if (WIFSIGNALED(status)) {
    ended.failure = fmt::format("signal {} ended it", WTERMSIG(status));
  } else if (ended.status = WEXITSTATUS(status); ended.status != 0) {
    const std::string said = command.is_shown ? "see above" : last_line_of(ended.err);
    ended.failure =
        fmt::format("its status was {}{}{}", ended.status, said.empty() ? "" : "; ", said);
  }
  return ended;
}

}  // namespace sdcwatch::cli
