// Colours status words, and draws the progress line, with ANSI escape codes.

#include "terminal.hpp"

#include <unistd.h>

#include <sdcwatch/detail/fmt.hpp>

#include "failure_modes.hpp"

namespace sdcwatch::cli {
namespace {

bool is_terminal(int file) {
  const char* kind = std::getenv("TERM");
  return isatty(file) != 0 && kind != nullptr && std::string_view(kind) != "dumb";
}

/// The SGR code for a status word, or "" for any other word.
std::string_view colour_of(std::string_view word) {
  if (is_among(word, {"corrupt", "hardware", "proof", "failed", "degraded", "missing", "open"}))
    return "1;31";
  if (is_among(word, {"suspect", "unknown", "incomplete", "suspicion", "slowdown", "hang", "gap",
                      "refusal", "warning", "noticed", "skipped", "waiting", "overdue"}))
    return "33";
  return is_among(word, {"clean", "passed", "done"}) ? "32" : "";
}

}  // namespace

void print_text(std::string_view given) {
  const std::string whole = with_urls(std::string(given));
  std::string_view text = whole;
  constexpr std::string_view kVerdict = "verdict: ";
  const char* refusal = std::getenv("NO_COLOR");
  if (!is_terminal(STDOUT_FILENO) || (refusal != nullptr && *refusal != '\0'))
    return fmt::print("{}", text);
  while (!text.empty()) {
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    const std::size_t from = line.starts_with(kVerdict) ? kVerdict.size() : 0;
    const std::string_view word = line.substr(from, line.find_first_of(" :\n", from) - from);
    const std::string_view colour = colour_of(word);
    fmt::print("{}", colour.empty() ? std::string(line)
                                    : fmt::format("{}\033[{}m{}\033[0m{}", line.substr(0, from),
                                                  colour, word, line.substr(from + word.size())));
    text.remove_prefix(line.size());
  }
}

Progress::Progress(std::string label) : label_(std::move(label)) {
  // A job in the background must not write over the prompt.
  const pid_t foreground = tcgetpgrp(STDERR_FILENO);
  if (is_terminal(STDERR_FILENO) && (foreground < 0 || foreground == getpgrp()))
    thread_ = std::jthread([this](const std::stop_token& stop) { show(stop); });
}

void Progress::set(std::string label) {
  const std::lock_guard lock(mutex_);
  label_ = std::move(label);
}

void Progress::show(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  int seconds = 0;
  while (!stopped_.wait_for(lock, stop, std::chrono::seconds(1),
                            [&] { return stop.stop_requested(); })) {
    std::fputs(fmt::format("\r\033[K[{:4} s] {:.70}", ++seconds, for_terminal(label_)).c_str(),
               stderr);
  }
  if (seconds != 0) std::fputs("\r\033[K", stderr);
}

}  // namespace sdcwatch::cli
