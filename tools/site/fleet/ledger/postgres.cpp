// libpq is loaded only here, so that the program starts, and builds, without it.

#include <dlfcn.h>

#include <algorithm>
#include <sdcwatch/detail/fmt.hpp>

#include "common/text.hpp"
#include "database.hpp"

namespace sdcwatch::fleet {
namespace {

/// The part of libpq-fe.h that is used. It has been the same since PostgreSQL 9.
struct Libpq {
  static constexpr int kConnectionOk = 0;
  static constexpr int kCommandOk = 1;
  static constexpr int kTuplesOk = 2;
  using Texts = const char* const*;

  template <class Function>
  Function* find(const char* name) const {
    void* found = library != nullptr ? dlsym(library, name) : nullptr;
    if (found == nullptr)
      throw LedgerError("a PostgreSQL ledger needs libpq.so.5; install libpq5, or libpq");
    return reinterpret_cast<Function*>(found);
  }

  void* library = dlopen("libpq.so.5", RTLD_NOW | RTLD_LOCAL);
  void* (*parse)(const char*, char**) = find<void*(const char*, char**)>("PQconninfoParse");
  void (*free_parsed)(void*) = find<void(void*)>("PQconninfoFree");
  void* (*connect)(Texts, Texts, int) = find<void*(Texts, Texts, int)>("PQconnectdbParams");
  int (*status)(void*) = find<int(void*)>("PQstatus");
  char* (*error)(void*) = find<char*(void*)>("PQerrorMessage");
  void (*finish)(void*) = find<void(void*)>("PQfinish");
  using Execute = void*(void*, const char*, int, const unsigned*, Texts, const int*, const int*,
                        int);
  Execute* execute = find<Execute>("PQexecParams");
  int (*result_status)(void*) = find<int(void*)>("PQresultStatus");
  int (*rows)(void*) = find<int(void*)>("PQntuples");
  char* (*value)(void*, int, int) = find<char*(void*, int, int)>("PQgetvalue");
  void (*clear)(void*) = find<void(void*)>("PQclear");
};

const Libpq& libpq() {
  static const Libpq loaded;
  return loaded;
}

class PostgresRow final : public Row {
 public:
  PostgresRow(void* result, int row) : result_(result), row_(row) {}

  std::int64_t number() override { return std::strtoll(next(), nullptr, 10); }
  std::string text() override { return next(); }

 private:
  const char* next() { return libpq().value(result_, row_, column_++); }

  void* result_;
  int row_;
  int column_ = 0;
};

/// libpq quotes the parts of a URL that it cannot use, and those may be parts of the password.
void require_well_formed(const std::string& url) {
  const std::string rest = url.substr(url.find("://") + 3);
  const std::size_t at = rest.rfind('@');
  const bool is_ambiguous = at != std::string::npos && rest.find_first_of("@/?") < at;
  void* parsed = is_ambiguous ? nullptr : libpq().parse(url.c_str(), nullptr);
  if (parsed == nullptr) {
    throw LedgerError(
        "the ledger's URL is not valid; in a password, write @ as %40, / as %2F, ? as %3F and % "
        "as %25");
  }
  libpq().free_parsed(parsed);
}

class Postgres final : public Database {
 public:
  explicit Postgres(const std::string& url)
      : shown_(cli::without_secrets(url)), connection_(nullptr, libpq().finish) {
    require_well_formed(url);
    // The URL comes last, and so overrides these. A dead server is noticed within a minute.
    constexpr const char* kKeys[] = {"connect_timeout",  "keepalives_idle",  "keepalives_interval",
                                     "keepalives_count", "tcp_user_timeout", "client_encoding",
                                     "application_name", "dbname",           nullptr};
    const char* values[] = {"10",   "20",       "10",        "3",    "60000",
                            "UTF8", "sdcwatch", url.c_str(), nullptr};
    connection_.reset(libpq().connect(kKeys, values, 1));
    if (libpq().status(connection_.get()) != Libpq::kConnectionOk) fail();
    // So that the locks of a host that has vanished go too.
    run("SELECT set_config('tcp_keepalives_idle', '60', false), "
        "set_config('tcp_keepalives_interval', '10', false), set_config('jit', 'off', false)");
    // A client that is stopped within a transaction must not hold up the others for ever.
    run("SELECT set_config('lock_timeout', '60s', false), "
        "set_config('idle_in_transaction_session_timeout', '300s', false)");
  }

  void query(const std::string& sql, std::span<const Value> values, const Reader& read) override {
    std::string numbered;
    int count = 0;
    for (const char c : sql)
      numbered += c == '?' ? '$' + std::to_string(++count) : std::string(1, c);
    constexpr unsigned kBigint = 20;
    constexpr unsigned kText = 25;
    std::vector<std::string> digits(values.size());
    std::vector<const char*> texts;
    std::vector<unsigned> types;
    for (const Value& value : values) {
      const auto* text = std::get_if<std::string>(&value);
      types.push_back(text != nullptr ? kText : kBigint);
      if (text == nullptr)
        text = &(digits[texts.size()] = std::to_string(std::get<std::int64_t>(value)));
      texts.push_back(text->c_str());
    }
    const std::unique_ptr<void, void (*)(void*)> result(
        libpq().execute(connection_.get(), numbered.c_str(), static_cast<int>(texts.size()),
                        types.data(), texts.data(), nullptr, nullptr, 0),
        libpq().clear);
    const int status = libpq().result_status(result.get());
    if (status != Libpq::kCommandOk && status != Libpq::kTuplesOk) fail();
    for (int index = 0; read && index < libpq().rows(result.get()); ++index) {
      PostgresRow row(result.get(), index);
      read(row);
    }
  }

  void begin(Access access) override {
    if (access == Access::kRead) return run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
    run("BEGIN ISOLATION LEVEL READ COMMITTED");
    run(fmt::format("SELECT pg_advisory_xact_lock({})", kLock), {"write"});
  }

  bool try_lock(const std::string& name) override {
    return number(fmt::format("SELECT pg_try_advisory_lock({})::int", kLock), {name}) != 0;
  }

  bool has_table(const std::string& name) override {
    return number(
               "SELECT COUNT(*) FROM pg_tables WHERE schemaname = current_schema() AND tablename = "
               "?",
               {name}) != 0;
  }

 private:
  /// Each schema may hold a ledger of its own.
  static constexpr std::string_view kLock =
      "hashtext('sdcwatch ' || current_schema()), hashtext(?)";

  [[noreturn]] void fail() const {
    const std::string why = libpq().error(connection_.get());
    throw LedgerError(fmt::format("{} (the ledger {})", why.substr(0, why.find('\n')), shown_));
  }

  std::string shown_;
  std::unique_ptr<void, void (*)(void*)> connection_;
};

}  // namespace

std::unique_ptr<Database> open_postgres(const std::string& url) {
  return std::make_unique<Postgres>(url);
}

}  // namespace sdcwatch::fleet
