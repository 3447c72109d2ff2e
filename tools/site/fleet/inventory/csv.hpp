#pragma once

// Splits CSV text into rows and cells.

#include "common/text.hpp"

namespace sdcwatch::fleet {

struct CsvRow {
  std::size_t line = 0;
  std::vector<std::string> cells{};
};

/// Reads CSV as in RFC 4180, with any line ending. It trims cells, and skips rows without text.
class CsvReader {
 public:
  /// A row keeps this many cells, and one more if any further cell has text, so that the caller can
  /// refuse it.
  static constexpr std::size_t kMaxColumns = 1024;

  CsvReader(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  /// Reads the next row, or returns false at the end.
  bool next(CsvRow& row) {
    while (!rest_.empty()) {
      row = {line_};
      for (bool goes_on = true; goes_on;) {
        std::string cell;
        goes_on = take_cell(cell);
        if (row.cells.size() < kMaxColumns || (row.cells.size() == kMaxColumns && !cell.empty()))
          row.cells.push_back(std::move(cell));
      }
      if (std::ranges::any_of(row.cells, [](const std::string& cell) { return !cell.empty(); }))
        return true;
    }
    return false;
  }

  /// The line of a quote that is never closed, or 0.
  [[nodiscard]] std::size_t open_quote() const noexcept { return open_quote_; }

 private:
  /// Reads one cell, and returns whether the row has another.
  bool take_cell(std::string& cell) {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(' ')));
    if (skip("\"")) take_quoted(cell);
    const char ends[] = {separator_, '\r', '\n', '\0'};
    const std::string_view plain = rest_.substr(0, rest_.find_first_of(ends));
    rest_.remove_prefix(plain.size());
    cell += plain;
    cell = cli::trimmed(cli::with_plain_spaces(std::move(cell)));
    if (skip({ends, 1})) return true;
    skip("\r");
    skip("\n");
    ++line_;
    return false;
  }

  void take_quoted(std::string& cell) {
    open_quote_ = line_;
    for (; !rest_.empty(); rest_.remove_prefix(1)) {
      if (skip("\"") && !rest_.starts_with('"')) {
        open_quote_ = 0;
        return;
      }
      line_ += rest_[0] == '\n' ? 1 : 0;
      if (!rest_.starts_with("\r\n")) cell += rest_[0];
    }
  }

  bool skip(std::string_view text) noexcept {
    const bool is_there = rest_.starts_with(text);
    if (is_there) rest_.remove_prefix(text.size());
    return is_there;
  }

  std::string_view rest_;
  char separator_;
  std::size_t line_ = 1;
  std::size_t open_quote_ = 0;
};

}  // namespace sdcwatch::fleet
