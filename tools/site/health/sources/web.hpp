#pragma once

#include "common/process.hpp"
#include "common/text.hpp"
#include "site/health/parse/input.hpp"

namespace sdcwatch::health {

/// The body at each URL, or nothing where the status was not 200. They share one connection, and
/// the `login` is not in any command line. Throws `InputError` if the server cannot be reached.
inline std::vector<std::optional<std::string>> fetch(const Strings& urls,
                                                     const std::string& login = {},
                                                     bool is_insecure = false) {
  constexpr double kSecondsEach = 20;
  std::string settings = login.empty() ? "" : "user = " + cli::in_quotes(login) + '\n';
  if (is_insecure) settings += "insecure\n";
  for (const std::string& url : urls) settings += "url = " + cli::in_quotes(url) + '\n';
  const cli::Ended ended = cli::execute(
      {{"curl", "--disable", "--silent", "--show-error", "--globoff", "--fail-early", "--proto",
        "=http,https", "--max-time", fmt::format("{}", kSecondsEach), "--max-filesize", "16777216",
        "--write-out", "\x1e%{http_code}\x1e", "--config", "-"},
       settings,
       3 * kSecondsEach + static_cast<double>(urls.size())});
  const Pieces parts = split(ended.out, "\x1e", true);
  if (!ended.failure.empty())
    throw InputError(cli::without_secrets("curl has failed: " + ended.failure));
  if (parts.size() != 2 * urls.size() + 1) throw InputError("the server's answer is no text");
  std::vector<std::optional<std::string>> bodies;
  for (std::size_t i = 0; i < urls.size(); ++i) {
    if (parts[2 * i + 1] == "401") throw InputError("the server has refused the login");
    bodies.push_back(parts[2 * i + 1] == "200" ? std::optional(std::string(parts[2 * i]))
                                               : std::nullopt);
  }
  return bodies;
}

}  // namespace sdcwatch::health
