#pragma once

// Runs other programs, from argument vectors. No shell sees them.

#include <atomic>
#include <string>
#include <vector>

namespace sdcwatch::cli {

struct Command {
  std::vector<std::string> words;
  std::string input{};
  double timeout_seconds = 60;
  bool is_shown = false;      ///< All that it prints goes to our stderr, and is not kept.
  double grace_seconds = 10;  ///< From SIGTERM to SIGKILL.
};

struct Ended {
  int status = -1;  ///< -1 if it did not exit by itself.
  std::string out;
  std::string err;
  std::string failure;  ///< Empty if its status was 0.
};

/// Set by SIGINT, SIGTERM and SIGHUP, once `heed_signals` has been called. It ends all commands.
inline std::atomic<bool> is_interrupted = false;
void heed_signals();

/// That of the environment which has this program, if it has one.
std::string default_python();

/// Up to 500 bytes of it.
std::string last_line_of(std::string_view text);

/// The child gets SIGTERM if the calling thread dies. Up to 256 MiB of its output is kept.
Ended execute(const Command& command);

}  // namespace sdcwatch::cli
