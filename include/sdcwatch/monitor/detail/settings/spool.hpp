#pragma once

// Note [Spools]
//
// Evidence for an object store is written to a local folder, the *spool*, as it would be to a
// shared one. A separate process, the *courier* in tools/store, uploads it. On a host that reads
// the evidence, the courier also downloads that of all other hosts into the spool. So the library
// and the judge only ever see folders, and no outage of the store can hold up a rank.

#include <unistd.h>

#include <cstring>
#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/paths.hpp>
#include <sdcwatch/monitor/detail/settings/environment.hpp>

namespace sdcwatch::detail {

inline constexpr const char* kCourierLock = ".courier";  ///< A node's courier holds a lock on it.
inline constexpr const char* kOutageNote = ".outage";    ///< Why the courier's uploads fail.

/// The URL without slashes at its end. Throws `ConfigError` unless it is of an S3 bucket or prefix.
inline std::string checked_store_url(std::string url) {
  if (!url.starts_with("s3://")) {
    throw ConfigError(
        fmt::format("evidence goes to a folder or to s3://BUCKET/PREFIX, and not to {}://",
                    url.substr(0, url.find("://"))));
  }
  url.erase(url.find_last_not_of('/') + 1);
  const auto is_odd = [](unsigned char c) {
    return c < ' ' || std::strchr("\"\\<?#@", c) != nullptr;
  };
  const std::string path = url.substr(std::min<std::size_t>(4, url.size())) + '/';
  if (url.size() <= 5 || url.size() > 512 || std::ranges::any_of(url, is_odd) ||
      path.find("//") != std::string::npos || path.find("/../") != std::string::npos) {
    throw ConfigError(
        "a store's URL is s3://BUCKET/PREFIX, in up to 512 bytes, without //, .., a login, or any "
        "of \" \\ < ? # @");
  }
  return url;
}

/// The folder that holds this user's spools.
inline std::filesystem::path spool_root() {
  const std::string own =
      fmt::format("{}/sdcwatch-{}", first_of({environment("TMPDIR"), "/tmp"}), getuid());
  return std::filesystem::absolute(first_of({environment("SDCWATCH_SPOOL"), own}));
}

/// The host's name is part of a spool's, in case several hosts mount one temporary folder.
inline std::filesystem::path spool_of(const std::string& url) {
  std::uint64_t key = mix(hash_text(checked_store_url(url)), hash_text(host_name()));
  for (const char* name : {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"})
    key = mix(key, hash_text(environment(name)));
  return spool_root() / fmt::format("{:016x}{}", key, kSpoolExtension);
}

}  // namespace sdcwatch::detail
