#pragma once

// Starts commands on other nodes, through a template such as `ssh {node}`.

#include <strings.h>

#include <algorithm>
#include <cctype>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <utility>
#include <vector>

#include "text.hpp"

namespace sdcwatch::cli {

/// Whether `name` is safe to pass to ssh or a scheduler as one node. Any other text could be read
/// as an option, a list of hosts, shell syntax, or Slurm's ALL.
inline bool is_host_name(std::string_view name) {
  const auto is_plain = [](unsigned char c) { return c < 128 && std::isalnum(c) != 0; };
  const bool is_all = name.size() == 3 && strncasecmp(name.data(), "all", name.size()) == 0;
  return !name.empty() && name.size() <= 253 && is_plain(name[0]) && !is_all &&
         std::ranges::all_of(
             name, [&](char c) { return is_plain(c) || c == '-' || c == '.' || c == '_'; });
}

/// A parsed command template, in which `{node}` stands for a node's name.
class Launcher {
 public:
  /// Splits `text` into words. Quotes and backslashes work as in a shell, but no shell runs. Throws
  /// `ConfigError` if a quote is not closed.
  explicit Launcher(const std::string& text) {
    bool in_word = false;
    char quote = 0;
    for (std::size_t i = 0; i < text.size(); ++i) {
      const char c = text[i];
      if (quote == 0 && std::isspace(static_cast<unsigned char>(c)) != 0) {
        in_word = false;
        continue;
      }
      if (!std::exchange(in_word, true)) words_.emplace_back();
      if (c == '\\' && quote != '\'' && i + 1 < text.size()) {
        words_.back() += text[++i];
      } else if (c == quote || (quote == 0 && (c == '\'' || c == '"'))) {
        quote = quote == 0 ? c : '\0';
      } else {
        words_.back() += c;
      }
    }
    if (quote != 0) throw ConfigError(fmt::format("--launcher has a {} that is not closed", quote));
  }

  [[nodiscard]] bool empty() const noexcept { return words_.empty(); }

  /// The words to put before a command, so that it runs on `node`. Throws `ConfigError` if `node`
  /// is not a host name.
  [[nodiscard]] std::vector<std::string> to(const std::string& node) const {
    if (!empty() && !is_host_name(node))
      throw ConfigError(
          fmt::format("'{}' is not a host name, so it cannot be passed to the launcher", node));
    std::vector<std::string> command = words_;
    for (std::string& word : command) word = replaced(word, "{node}", node);
    return command;
  }

 private:
  std::vector<std::string> words_;
};

}  // namespace sdcwatch::cli
