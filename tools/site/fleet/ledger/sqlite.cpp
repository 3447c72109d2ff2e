// The `Database` for SQLite. It caches prepared statements, and its named locks are `flock`s on
// files beside the ledger.

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <sdcwatch/detail/fmt.hpp>
#include <unordered_map>

#include "database.hpp"

namespace sdcwatch::fleet {
namespace {

class SqliteRow final : public Row {
 public:
  explicit SqliteRow(sqlite3_stmt* statement) : statement_(statement) {}

  std::int64_t number() override { return sqlite3_column_int64(statement_, column_++); }
  std::string text() override {
    const auto* bytes = reinterpret_cast<const char*>(sqlite3_column_text(statement_, column_++));
    return bytes != nullptr ? bytes : "";
  }

 private:
  sqlite3_stmt* statement_;
  int column_ = 0;
};

class Sqlite final : public Database {
 public:
  Sqlite(const std::string& path, bool may_create)
      : path_(std::filesystem::weakly_canonical(std::filesystem::absolute(path))) {
    if (!may_create && !std::filesystem::exists(path_)) {
      throw LedgerError(
          fmt::format("the ledger {} does not exist; sdcwatch fleet ingest creates it", path));
    }
    sqlite3* opened = nullptr;
    const int status =
        sqlite3_open_v2(path_.c_str(), &opened,
                        SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, nullptr);
    handle_.reset(opened);
    check(status);
    sqlite3_busy_timeout(opened, 60'000);
    // A 64 MiB cache. The journal mode stays the default: WAL would need shared memory, which
    // network file systems lack.
    run("PRAGMA cache_size = -65536");
  }

  ~Sqlite() override {
    for (const auto& [name, file] : locks_) close(file);
  }

  void query(const std::string& sql, std::span<const Value> values, const Reader& read) override {
    Statement& cached = statements_[sql];
    if (!cached) {
      sqlite3_stmt* prepared = nullptr;
      check(sqlite3_prepare_v2(handle_.get(), sql.c_str(), -1, &prepared, nullptr));
      cached.reset(prepared);
    }
    const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement(cached.get(),
                                                                          sqlite3_reset);
    int index = 0;
    for (const Value& value : values) {
      const auto* text = std::get_if<std::string>(&value);
      check(text != nullptr
                ? sqlite3_bind_text(statement.get(), ++index, text->c_str(), -1, SQLITE_STATIC)
                : sqlite3_bind_int64(statement.get(), ++index, std::get<std::int64_t>(value)));
    }
    while (check(sqlite3_step(statement.get())) == SQLITE_ROW) {
      SqliteRow row(statement.get());
      if (read) read(row);
    }
  }

  void begin(Access access) override {
    run(access == Access::kWrite ? "BEGIN IMMEDIATE" : "BEGIN");
  }

  bool try_lock(const std::string& name) override {
    const std::string path = fmt::format("{}-{}.lock", path_, name);
    if (!locks_.contains(name)) {
      const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
      if (file < 0)
        throw LedgerError(fmt::format("cannot open {}: {}", path, std::strerror(errno)));
      locks_[name] = file;
    }
    if (flock(locks_[name], LOCK_EX | LOCK_NB) == 0) return true;
    if (errno == EWOULDBLOCK) return false;
    throw LedgerError(fmt::format("cannot lock {}: {}", path, std::strerror(errno)));
  }

  bool has_table(const std::string& name) override {
    return number("SELECT COUNT(*) FROM sqlite_master WHERE name = ?", {name}) != 0;
  }

 private:
  struct Closer {
    void operator()(sqlite3* handle) const noexcept { sqlite3_close(handle); }
    void operator()(sqlite3_stmt* statement) const noexcept { sqlite3_finalize(statement); }
  };
  using Statement = std::unique_ptr<sqlite3_stmt, Closer>;

  int check(int status) const {
    if (status == SQLITE_OK || status == SQLITE_ROW || status == SQLITE_DONE) return status;
    throw LedgerError(fmt::format("the ledger {}: {}", path_, sqlite3_errmsg(handle_.get())));
  }

  std::string path_;
  std::unique_ptr<sqlite3, Closer> handle_;
  std::unordered_map<std::string, Statement> statements_;
  std::unordered_map<std::string, int> locks_;
};

}  // namespace

std::unique_ptr<Database> open_sqlite(const std::string& path, bool may_create) {
  return std::make_unique<Sqlite>(path, may_create);
}

}  // namespace sdcwatch::fleet
