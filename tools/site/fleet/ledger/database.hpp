#pragma once

// One interface to SQLite and PostgreSQL, for statements that both accept. Only code in this folder
// runs statements. Other code passes the `Database` to a named function, and may group such calls
// with `transact`.

#include <cstdint>
#include <functional>
#include <memory>
#include <sdcwatch/error.hpp>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace sdcwatch::fleet {

class LedgerError : public Error {
 public:
  using Error::Error;
};

using Value = std::variant<std::int64_t, std::string>;
using Values = std::vector<Value>;

/// One row of a result. Each call reads the next column, and NULL reads as 0 or "". To read several
/// columns in one expression, use braces: they are evaluated from left to right, and a function's
/// arguments are not.
class Row {
 public:
  virtual ~Row() = default;
  virtual std::int64_t number() = 0;
  virtual std::string text() = 0;
};

/// One connection, for use by one thread. It throws `LedgerError` on any failure, and never
/// reconnects, because a new connection would not hold the old one's locks.
class Database {
 public:
  using Reader = std::function<void(Row&)>;
  enum class Access : std::uint8_t { kRead, kWrite };

  virtual ~Database() = default;

  /// Runs a statement, in which each `?` takes the next value, and calls `read` for each row.
  virtual void query(const std::string& sql, std::span<const Value> values, const Reader& read) = 0;
  /// Starts a transaction. A reader sees one consistent state throughout, and writers run one at a
  /// time.
  virtual void begin(Access access) = 0;
  /// Takes the named lock, unless another connection has it. The lock is held until this connection
  /// closes or its process dies.
  virtual bool try_lock(const std::string& name) = 0;
  virtual bool has_table(const std::string& name) = 0;

  void run(const std::string& sql, const Values& values = {}, const Reader& read = {}) {
    query(sql, values, read);
  }

  /// Runs a query, and returns the first column of its last row, or 0 if there is no row.
  std::int64_t number(const std::string& sql, const Values& values = {}) {
    std::int64_t found = 0;
    run(sql, values, [&](Row& row) { found = row.number(); });
    return found;
  }

  /// Runs a query, and returns what `convert` makes of each row.
  template <class Convert>
  auto rows(const std::string& sql, const Values& values, const Convert& convert) {
    std::vector<std::invoke_result_t<Convert, Row&>> all;
    run(sql, values, [&](Row& row) { all.push_back(convert(row)); });
    return all;
  }

  /// Runs a query, and returns the first column of its last row, or "" if there is no row.
  std::string text(const std::string& sql, const Values& values = {}) {
    std::string found;
    run(sql, values, [&](Row& row) { found = row.text(); });
    return found;
  }

  /// Runs `before (?, ?), (?, ?) after` for all `values`, in batches. Each row has `columns`
  /// values.
  void run_rows(const std::string& before, std::size_t columns, std::span<const Value> values,
                const std::string& after = {}, const Reader& read = {}) {
    constexpr std::size_t kBatch = 64;
    std::string row = "(?";
    for (std::size_t i = 1; i < columns; ++i) row += ",?";
    row += ')';
    while (!values.empty()) {
      const std::size_t rows = std::min(kBatch, values.size() / columns);
      std::string sql = before;
      (sql += ' ') += row;
      for (std::size_t i = 1; i < rows; ++i) (sql += ',') += row;
      query((sql += ' ') += after, values.first(rows * columns), read);
      values = values.subspan(rows * columns);
    }
  }

  /// Runs `body` in a transaction, and rolls it back if `body` throws.
  void transact(Access access, const std::function<void()>& body) {
    begin(access);
    try {
      body();
      run("COMMIT");
    } catch (...) {
      try {
        run("ROLLBACK");
      } catch (const LedgerError&) {  // NOLINT(bugprone-empty-catch): the first error says more.
      }
      throw;
    }
  }
};

std::unique_ptr<Database> open_sqlite(const std::string& path, bool may_create);
std::unique_ptr<Database> open_postgres(const std::string& url);

}  // namespace sdcwatch::fleet
