#pragma once

// Runs the programs with which the fleet tests a card or a node: the site's own commands, and
// replays.

#include <fnmatch.h>

#include "common/exit_status.hpp"
#include "common/text.hpp"
#include "site/fleet/dispatch/scheduler.hpp"

namespace sdcwatch::fleet {

/// How a site's command has ended.
struct SiteCommandResult {
  int status = -1;
  std::string summary;  ///< Its last line of output, and what went wrong, if anything.
};

/// Runs a site's command, with `{node}`, `{gpu}` and `{job}` filled in.
inline SiteCommandResult run_site_command(const Settings& settings, Words words,
                                          const std::string& node, const std::string& card,
                                          const std::string& job = {}) {
  const std::map<std::string, std::string> names{
      {"{node}", node}, {"{job}", job}, {"{gpu}", card.ends_with('/') || card == node ? "" : card}};
  for (std::string& word : words) {
    for (const auto& [key, name] : names) {
      for (std::size_t at = 0; (at = word.find(key, at)) != std::string::npos; at += name.size()) {
        // The command may be ssh, which gives its words to a shell.
        if (!name.empty() && !is_host_name(name))
          return {-1, fmt::format("'{}' is not a plain name, so it cannot be passed to a command",
                                  name)};
        word.replace(at, key.size(), name);
      }
    }
  }
  const cli::CommandResult ended = cli::execute({words, {}, settings.test_timeout_seconds});
  const std::string line = cli::last_line_of(ended.out);
  return {ended.status, line + (line.empty() || ended.failure.empty() ? "" : "; ") + ended.failure};
}

/// The model factory of the longest pattern that matches the job family, or "".
inline std::string factory_for(const Settings& settings, const std::string& family) {
  std::pair<std::size_t, std::string> best;
  for (const auto& [pattern, factory] : settings.factories) {
    if (pattern == family || fnmatch(pattern.c_str(), family.c_str(), 0) == 0)
      best = std::max(best, {pattern.size(), factory});
  }
  return best.second;
}

struct Replayed {
  std::string verdict;  ///< Empty if the replay could not run.
  std::string detail;
  Words captures{};  ///< Those that the device has failed, or else those that it ran.
};

/// Runs `sdcwatch diagnose` or `sdcwatch replay`, in a process that a timeout or a crash can end.
inline Replayed run_replays(const Settings& settings, Words words, const std::string& family) {
  constexpr double kMostReplays = 16;
  words.insert(words.begin(), "/proc/self/exe");
  words = words + Words{"--json", fmt::format("--timeout={}", settings.test_timeout_seconds)};
  const auto add = [&](std::string_view option, const std::string& value) {
    if (!value.empty()) words.push_back(fmt::format("--{}={}", option, value));
  };
  add("launcher", settings.launcher);
  add("python", settings.python);
  add("factory", factory_for(settings, family));
  for (const std::string& reference : settings.references) add("reference", reference);
  const cli::CommandResult ended =
      cli::execute({words, {}, kMostReplays * settings.test_timeout_seconds});
  const cli::Json printed = cli::Json::parse(ended.out, nullptr, false);
  if (!printed.is_object()) return {{}, ended.failure};
  Replayed replayed{printed.at("verdict"), {}};
  for (const cli::Json& result : printed.at("results")) {
    if (result.at("verdict") != printed.at("verdict")) continue;
    replayed.detail = result.at("detail");
    for (const char* key : {"capture", "kept"}) {
      if (result.at(key).is_string()) replayed.captures.push_back(result.at(key));
    }
  }
  return replayed;
}

}  // namespace sdcwatch::fleet
