#pragma once

// A spool's path means nothing to the user, or on another host. So whatever is shown or stored has
// the URL in its place. See Note [Spools].

#include <map>
#include <mutex>

#include "text.hpp"

namespace sdcwatch::cli {

/// The URLs of the spools that this process has opened. Thread-safe.
class SpoolNames {
 public:
  static void add(const std::string& path, const std::string& url) {
    const std::lock_guard lock(mutex);
    urls[path] = url;
  }

  static std::string with_urls(std::string text) {
    const std::lock_guard lock(mutex);
    for (const auto& [path, url] : urls) text = replaced(std::move(text), path, url);
    return text;
  }

 private:
  inline static std::mutex mutex;
  inline static std::map<std::string, std::string> urls;
};

inline std::string with_urls(std::string text) { return SpoolNames::with_urls(std::move(text)); }

}  // namespace sdcwatch::cli
