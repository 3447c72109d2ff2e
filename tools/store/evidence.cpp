// Makes spools, and runs the courier on them.

#include "evidence.hpp"

#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <mutex>
#include <sdcwatch/evidence/file.hpp>
#include <sdcwatch/evidence/stamp.hpp>
#include <sdcwatch/monitor/detail/settings/spool.hpp>

#include "common/embedded.hpp"
#include "common/exit_status.hpp"
#include "common/process.hpp"

namespace sdcwatch::cli {
namespace {

/// Spools hold training data, and the courier's code runs from there, so the folder must be ours.
std::filesystem::path own_spool_root() {
  const std::filesystem::path root = detail::spool_root();
  std::filesystem::create_directories(root.parent_path());
  struct stat status{};
  if ((mkdir(root.c_str(), 0700) != 0 && errno != EEXIST) || lstat(root.c_str(), &status) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot make " + root.string());
  const bool is_chosen = !detail::environment("SDCWATCH_SPOOL").empty();
  if (!is_chosen && (!S_ISDIR(status.st_mode) || status.st_uid != geteuid()))
    throw ConfigError(fmt::format("{} is another user's; set SDCWATCH_SPOOL", root.string()));
  return root;
}

/// Writes the courier's sources to a folder that is named after their content.
std::filesystem::path unpack_courier() {
  std::uint64_t key = geteuid();
  for (const auto& [name, text] : embedded_files()) {
    if (name.ends_with(".py")) key = detail::mix(key, detail::hash_text(text));
  }
  const std::filesystem::path folder = own_spool_root() / fmt::format("courier-{:016x}", key);
  struct stat status{};
  if ((mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) ||
      lstat(folder.c_str(), &status) != 0 || status.st_uid != geteuid())
    throw ConfigError(fmt::format("cannot make {} as a folder of this user's", folder.string()));
  for (const auto& [name, text] : embedded_files()) {
    if (name.ends_with(".py") && !exists(folder / "courier" / name))
      detail::write_whole(folder / "courier" / name, text, 0600);
  }
  return folder;
}

std::vector<std::string> courier_command() {
  static std::mutex mutex;  // Threads would write the same temporary file.
  const std::lock_guard lock(mutex);
  return {default_python(), "-c",
          "import sys; sys.path[0] = sys.argv[1]; from courier.main import main; main()",
          unpack_courier()};
}

/// Returns what the courier prints.
std::string run_courier(const Json& order) {
  constexpr double kWeek = 7 * 86400;
  const CommandResult ended = execute({courier_command(), serialise(order), kWeek});
  if (ended.status == 0) return ended.out;
  if (!ended.has_started)
    throw ConfigError("evidence in an object store needs Python 3 with boto3; " + ended.failure);
  const std::string why = ended.status > 0 ? last_line_of(ended.err) : ended.failure;
  if (ended.status == kTryAgain) throw StoreOutage(why);
  throw EvidenceError(why);
}

/// Replaces a forked child with the courier.
[[noreturn]] void exec_courier(std::vector<std::string> command, const Json& order) {
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  command.push_back(serialise(order));
  std::vector<char*> words = pointers_to(command);
  execvp(words[0], words.data());
  _exit(127);
}

Json prefixes_of(Fetch what, const std::string& run_id) {
  if (what == Fetch::kNothing) return Json::array();
  if (what != Fetch::kRulings) return Json::array({""});
  // A job's nodes ask for these again and again, and so for no more than they need.
  if (!run_id.empty()) return Json::array({"status/", fmt::format(".run-{}/", run_id)});
  return Json::array({"status/", "decisions/", "diagnoses/"});
}

}  // namespace

Mirror::~Mirror() {
  if (courier_ > 0 && kill(courier_, SIGKILL) == 0) waitpid(courier_, nullptr, 0);
}

Evidence::Evidence(const std::string& place) : path_(place) {
  if (!detail::is_url(place)) return;
  url_ = detail::checked_store_url(place);
  own_spool_root();
  spool_ = detail::spool_of(url_);
  mkdir(spool_.c_str(), 0700);
  path_ = spool_ = canonical(spool_);
  const int lease = open((spool_ / ".users").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (lease < 0) throw std::system_error(errno, std::generic_category(), "cannot use " + path_);
  lease_.reset(new int(lease), [](const int* file) {
    close(*file);
    delete file;
  });
  flock(lease, LOCK_SH);
  SpoolNames::add(path_, url_);
}

Evidence Evidence::around(const std::string& place) {
  if (!detail::is_url(place)) return Evidence(place);
  const std::string url = detail::checked_store_url(place);
  std::size_t cut = url.rfind("/.replay-");
  const std::size_t captures = (url + '/').rfind("/captures/");
  if (cut == std::string::npos) cut = captures;
  if (cut <= std::string_view("s3://").size() || cut == std::string::npos) {
    Evidence whole(url);
    whole.path_ += "/captures";
    return whole;
  }
  Evidence evidence(url.substr(0, cut));
  evidence.path_ += url.substr(cut);
  return evidence;
}

std::vector<std::string> Evidence::matching(const std::string& pattern) {
  std::string plain = pattern;
  std::ranges::replace(plain, '?', '*');
  static_cast<void>(detail::checked_store_url(plain));
  if (pattern.find_first_of("*?[") == std::string::npos)
    return {detail::checked_store_url(pattern)};
  return Json::parse(run_courier({{"verb", "match"}, {"url", pattern}}));
}

std::vector<std::string> Evidence::sync_all(const std::vector<const Evidence*>& all) {
  if (all.empty()) return {};
  Json spools = Json::array();
  for (const Evidence* each : all) spools.push_back(each->order("sync"));
  return Json::parse(run_courier({{"verb", "sync_all"}, {"spools", spools}}));
}

bool Evidence::is_out() const {
  std::error_code ignored;
  return is_in_store() && exists(spool_ / detail::kOutageNote, ignored);
}

Json Evidence::order(const std::string& verb) const {
  return {{"verb", verb}, {"url", url_}, {"spool", spool_.string()}};
}

void Evidence::check() const {
  if (is_in_store()) run_courier(order("check"));
}

void Evidence::sync(Fetch what, const std::string& run_id) const {
  if (!is_in_store()) return;
  Json wish = order("sync");
  wish.update({{"prefixes", prefixes_of(what, run_id)}, {"tensors", what == Fetch::kAll}});
  run_courier(wish);
}

std::unique_ptr<Mirror> Evidence::follow(Fetch what, const std::string& run_id) const {
  if (!is_in_store()) return nullptr;
  Json wish = order("follow");
  wish["prefixes"] = prefixes_of(what, run_id);
  const std::vector<std::string> command = courier_command();
  const pid_t child = fork_tied_to_parent();
  if (child != 0) return std::make_unique<Mirror>(child);
  setpgid(0, 0);  // Ctrl-C is for the command, which may need the courier to finish.
  exec_courier(command, wish);
}

void Evidence::start_courier() const {
  if (!is_in_store()) return;
  const std::vector<std::string> command = courier_command();
  const int file = open((spool_ / detail::kCourierLock).c_str(), O_RDWR | O_CREAT, 0600);
  struct flock lock{};
  lock.l_type = F_WRLCK;
  // The courier inherits the lock, so it counts as running from here on.
  const pid_t child = fcntl(file, F_OFD_SETLK, &lock) == 0 ? fork() : -1;
  if (child == 0) {
    if (setsid() < 0 || fork() != 0) _exit(0);
    // It must not keep the job's pipes open, on whose end a launcher waits.
    constexpr int kLock = 3;
    const int nowhere = open("/dev/null", O_RDWR);
    const int held = fcntl(file, F_DUPFD, kLock + 1);
    for (int stream = 0; stream < kLock; ++stream) dup2(nowhere, stream);
    dup2(held, kLock);
    for (int other = kLock + 1; other < 1024; ++other) close(other);
    Json wish = order("serve");
    wish["lock"] = kLock;
    exec_courier(command, wish);
  }
  close(file);
  if (child > 0) waitpid(child, nullptr, 0);
}

void Evidence::transfer(const std::string& verb) const {
  if (!is_in_store()) return;
  Json wish = order(verb);
  wish["name"] = std::filesystem::path(path_).lexically_relative(spool_).string();
  run_courier(wish);
}

}  // namespace sdcwatch::cli
