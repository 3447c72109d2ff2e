#pragma once

// Runs other programs from argument vectors, without a shell, and handles the signals that end this
// program.

#include <sys/types.h>

#include <atomic>
#include <string>
#include <vector>

namespace sdcwatch::cli {

/// A program to run, with its input and its time limit.
struct Command {
  std::vector<std::string> words;
  std::string input{};
  double timeout_seconds = 60;
  bool is_shown = false;      ///< Sends its output to our stderr, and captures none.
  double grace_seconds = 10;  ///< After a timeout, the wait from SIGTERM to SIGKILL.
};

/// How much of each output stream is captured.
inline constexpr std::size_t kMaxOutputBytes = 256 << 20;

/// The result of running a `Command`.
struct CommandResult {
  int status = -1;  ///< The exit status, or -1 if it did not start or did not exit by itself.
  std::string out;
  std::string err;
  std::string failure;  ///< What went wrong, for a message. Empty if the status was 0.
  bool has_started = true;
  bool has_timed_out = false;
};

/// Set by SIGINT, SIGTERM and SIGHUP once `install_signal_handlers` has installed their handler. A
/// running command or HTTP request is then ended.
inline std::atomic<bool> is_interrupted = false;
void install_signal_handlers();
void sleep_unless_interrupted(double seconds);

/// Forks a child that is killed when this thread dies, since SIGKILL cannot be forwarded.
pid_t fork_tied_to_parent();

/// The words as `exec` takes them.
std::vector<char*> pointers_to(const std::vector<std::string>& words);

/// The Python that has started this program, or else the python3 beside it, as in a virtual
/// environment, or else the one on the PATH.
std::string default_python();

/// The last line of `text` that is not blank, cut to 500 bytes.
std::string last_line_of(std::string_view text);

/// Runs a command until it ends or times out, and captures `kMaxOutputBytes` of each output stream.
/// A failure of the command is reported in the result, not thrown. The child gets SIGTERM if the
/// calling thread dies.
CommandResult execute(const Command& command);

}  // namespace sdcwatch::cli
