#pragma once

// Prints results and progress. Colour and the progress line appear only on a terminal.

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "spool_names.hpp"

namespace sdcwatch::cli {

/// Prints to stdout. On a terminal, a verdict or a status word at the start of a line is coloured
/// by its severity.
void print_text(std::string_view given);

/// Prints one line on stderr, after the program's name.
inline void say(const std::string& text) {
  std::fputs(("sdcwatch: " + for_terminal(with_urls(text)) + '\n').c_str(), stderr);
}

/// Prints a command's result, as JSON or as text.
inline void print_answer(bool as_json, const Json& json, std::string_view text) {
  if (as_json) {
    std::fputs((with_urls(serialise(json, 2)) + '\n').c_str(), stdout);
  } else {
    print_text(text);
  }
}

/// Shows a label and the elapsed time on one line of stderr, for as long as it lives. The line
/// first appears after a second, so quick commands show none.
class Progress {
 public:
  explicit Progress(std::string label);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void set(std::string label);

 private:
  void show(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any stopped_;
  std::string label_;
  std::jthread thread_;
};

}  // namespace sdcwatch::cli
