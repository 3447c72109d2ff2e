#pragma once

// Tells who wrote a file of evidence. Nothing inside a file can say so, since its writer chose
// every byte. docs/fleet.md has the model.

#include <fcntl.h>
#include <fnmatch.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <sdcwatch/error.hpp>

#include "common/spool_names.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Some evidence may not speak for a node. The text says why.
class Untrusted : public Error {
 public:
  using Error::Error;
};

/// A file's owner is a user's number, or else the Kubernetes namespace whose folder holds it: a pod
/// may run as any user.
class FileOwners {
 public:
  /// Is given a path that leads to the very file whose owner is told, even if another has taken its
  /// name meanwhile.
  using Reader = std::function<void(const std::filesystem::path& same)>;

  /// Throws `ConfigError` if `trust.users` names a user who does not exist.
  explicit FileOwners(const Settings& settings)
      : needs_namespaces_(settings.scheduler == "kubernetes") {
    for (const std::string& user : settings.trusted_users) users_.insert(number_of(user));
    for (const std::string& pattern : settings.trusted_folders)
      folders_.push_back(without_links(pattern));
    if (!settings.namespaces.empty()) namespaces_ = without_links(settings.namespaces) + '/';
  }

  /// The owner of the file at a canonical path, or nothing if the site trusts the file. Throws
  /// `Untrusted` if no one owner can be named.
  [[nodiscard]] std::optional<std::string> of(const std::filesystem::path& file,
                                              const Reader& read) const {
    // A file from an object store is a copy that this program has made, so only its URL tells.
    const std::string path = cli::with_urls(file);
    const bool is_copy = path != file.native();
    const bool is_trusted = std::ranges::any_of(folders_, [&](const std::string& folder) {
      return path.starts_with(folder + '/') ||
             fnmatch(folder.c_str(), path.c_str(), FNM_PATHNAME | FNM_LEADING_DIR) == 0;
    });
    if (!is_trusted && !is_copy && namespaces_.empty() && !needs_namespaces_)
      return user_of(file, read);
    read(file);
    if (is_trusted) return std::nullopt;
    const std::size_t end = path.find('/', namespaces_.size());
    if (namespaces_.empty() || !path.starts_with(namespaces_) || end == std::string::npos)
      throw Untrusted("it is in no namespace's folder; set trust.namespaces or trust.folders");
    return path.substr(namespaces_.size(), end - namespaces_.size());
  }

  [[nodiscard]] std::string describe(const std::string& owner) const {
    return (namespaces_.empty() ? "user " : "namespace ") + owner;
  }

 private:
  /// Holds a file open, and has a path that leads to it.
  class OpenFile {
   public:
    explicit OpenFile(const std::filesystem::path& file)
        : descriptor_(open(file.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC)) {
      if (descriptor_ < 0) throw Untrusted(fmt::format("{} cannot be opened", file.string()));
    }
    OpenFile(const OpenFile&) = delete;
    OpenFile& operator=(const OpenFile&) = delete;
    ~OpenFile() { close(descriptor_); }

    [[nodiscard]] int descriptor() const noexcept { return descriptor_; }
    [[nodiscard]] std::filesystem::path path() const {
      return fmt::format("/proc/self/fd/{}", descriptor_);
    }

   private:
    int descriptor_;
  };

  static uid_t number_of(const std::string& user) {
    if (!user.empty() && user.size() <= 10 &&
        user.find_first_not_of("0123456789") == std::string::npos)
      return static_cast<uid_t>(std::stoull(user));
    passwd entry{};
    passwd* found = nullptr;
    std::vector<char> buffer(16 << 10);
    if (getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found) != 0 ||
        found == nullptr)
      throw ConfigError(fmt::format("trust.users names '{}', who is no user on this host", user));
    return entry.pw_uid;
  }

  static std::string without_links(const std::string& folder) {
    std::error_code ignored;
    const bool is_url = folder.find("://") != std::string::npos;
    const std::string path = is_url ? "" : std::filesystem::weakly_canonical(folder, ignored);
    const std::string& known = path.empty() ? folder : path;
    return known.substr(0, known.find_last_not_of('/') + 1);
  }

  /// A link or a rename could lend a forged file the owner of another. So the owner, the real path
  /// and the content are all read from one open descriptor.
  [[nodiscard]] std::optional<std::string> user_of(const std::filesystem::path& file,
                                                   const Reader& read) const {
    const OpenFile opened(file);
    struct stat status{};
    std::error_code ignored;
    const bool is_plain = fstat(opened.descriptor(), &status) == 0 && S_ISREG(status.st_mode) &&
                          read_symlink(opened.path(), ignored) == file;
    if (!is_plain) throw Untrusted(fmt::format("{} is reached through a link", file.string()));
    if ((status.st_mode & S_IWOTH) != 0)
      throw Untrusted(fmt::format("anyone may write to {}", file.string()));
    read(opened.path());
    if (users_.contains(status.st_uid)) return std::nullopt;
    return std::to_string(status.st_uid);
  }

  bool needs_namespaces_;
  std::set<uid_t> users_{geteuid()};  ///< This program's own user can write to the ledger anyway.
  Words folders_;
  std::string namespaces_;  ///< With a slash at its end.
};

}  // namespace sdcwatch::fleet
