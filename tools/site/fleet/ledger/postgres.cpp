// The `Database` for PostgreSQL. libpq is loaded on first use, so the program starts without it.

#include <libpq-fe.h>

#include <algorithm>
#include <sdcwatch/detail/fmt.hpp>

#include "common/shared_library.hpp"
#include "common/text.hpp"
#include "database.hpp"

namespace sdcwatch::fleet {
namespace {

struct Libpq : cli::SharedLibrary<LedgerError> {
  Libpq()
      : SharedLibrary({"libpq.so.5"},
                      "a PostgreSQL ledger needs libpq.so.5; install libpq5, or libpq") {}

  SDCWATCH_LIBRARY_FUNCTION(PQconninfoParse);
  SDCWATCH_LIBRARY_FUNCTION(PQconninfoFree);
  SDCWATCH_LIBRARY_FUNCTION(PQconnectdbParams);
  SDCWATCH_LIBRARY_FUNCTION(PQstatus);
  SDCWATCH_LIBRARY_FUNCTION(PQerrorMessage);
  SDCWATCH_LIBRARY_FUNCTION(PQfinish);
  SDCWATCH_LIBRARY_FUNCTION(PQexecParams);
  SDCWATCH_LIBRARY_FUNCTION(PQresultStatus);
  SDCWATCH_LIBRARY_FUNCTION(PQntuples);
  SDCWATCH_LIBRARY_FUNCTION(PQgetvalue);
  SDCWATCH_LIBRARY_FUNCTION(PQclear);
};

const Libpq& libpq() {
  static const Libpq loaded;
  return loaded;
}

class PostgresRow final : public Row {
 public:
  PostgresRow(PGresult* result, int row) : result_(result), row_(row) {}

  std::int64_t number() override { return std::strtoll(next(), nullptr, 10); }
  std::string text() override { return next(); }

 private:
  const char* next() { return libpq().PQgetvalue(result_, row_, column_++); }

  PGresult* result_;
  int row_;
  int column_ = 0;
};

/// Throws if libpq would misread the URL. libpq's own message would quote the part that it cannot
/// use, which may be part of the password.
void require_well_formed(const std::string& url) {
  const std::string rest = url.substr(url.find("://") + 3);
  const std::size_t at = rest.rfind('@');
  const bool is_ambiguous = at != std::string::npos && rest.find_first_of("@/?") < at;
  PQconninfoOption* parsed = is_ambiguous ? nullptr : libpq().PQconninfoParse(url.c_str(), nullptr);
  if (parsed == nullptr) {
    throw LedgerError(
        "the ledger's URL is not valid; in a password, write @ as %40, / as %2F, ? as %3F and % as "
        "%25");
  }
  libpq().PQconninfoFree(parsed);
}

class Postgres final : public Database {
 public:
  explicit Postgres(const std::string& url)
      : shown_(cli::without_secrets(url)), connection_(nullptr, libpq().PQfinish) {
    require_well_formed(url);
    // The URL comes last, and so overrides these. A dead server is noticed within a minute.
    constexpr const char* kKeys[] = {"connect_timeout",  "keepalives_idle",  "keepalives_interval",
                                     "keepalives_count", "tcp_user_timeout", "client_encoding",
                                     "application_name", "dbname",           nullptr};
    const char* values[] = {"10",   "20",       "10",        "3",    "60000",
                            "UTF8", "sdcwatch", url.c_str(), nullptr};
    connection_.reset(libpq().PQconnectdbParams(kKeys, values, 1));
    if (libpq().PQstatus(connection_.get()) != CONNECTION_OK) fail();
    // Keepalives let the server free the locks of a client whose host has vanished.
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
    // The ids of two built-in types. They are fixed, and only the server's headers define them.
    constexpr Oid kBigint = 20;
    constexpr Oid kText = 25;
    std::vector<std::string> digits(values.size());
    std::vector<const char*> texts;
    std::vector<Oid> types;
    for (const Value& value : values) {
      const auto* text = std::get_if<std::string>(&value);
      types.push_back(text != nullptr ? kText : kBigint);
      if (text == nullptr)
        text = &(digits[texts.size()] = std::to_string(std::get<std::int64_t>(value)));
      texts.push_back(text->c_str());
    }
    const std::unique_ptr<PGresult, void (*)(PGresult*)> result(
        libpq().PQexecParams(connection_.get(), numbered.c_str(), static_cast<int>(texts.size()),
                             types.data(), texts.data(), nullptr, nullptr, 0),
        libpq().PQclear);
    const ExecStatusType status = libpq().PQresultStatus(result.get());
    if (status != PGRES_COMMAND_OK && status != PGRES_TUPLES_OK) fail();
    for (int index = 0; read && index < libpq().PQntuples(result.get()); ++index) {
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
  /// The two keys of an advisory lock. They include the schema, since each schema may hold a
  /// ledger.
  static constexpr std::string_view kLock =
      "hashtext('sdcwatch ' || current_schema()), hashtext(?)";

  [[noreturn]] void fail() const {
    const std::string why = libpq().PQerrorMessage(connection_.get());
    throw LedgerError(fmt::format("{} (the ledger {})", why.substr(0, why.find('\n')), shown_));
  }

  std::string shown_;
  std::unique_ptr<PGconn, void (*)(PGconn*)> connection_;
};

}  // namespace

std::unique_ptr<Database> open_postgres(const std::string& url) {
  return std::make_unique<Postgres>(url);
}

}  // namespace sdcwatch::fleet
