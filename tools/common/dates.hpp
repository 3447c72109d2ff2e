#pragma once

// Parses dates as spreadsheets and people write them, and converts them.

#include <charconv>
#include <chrono>

#include "text_file.hpp"

namespace sdcwatch::cli {

using Date = std::chrono::sys_days;

/// The dates that a text can mean. The two differ only for a text like 01/02/2024.
struct DateReadings {
  std::optional<Date> day_first;
  std::optional<Date> month_first;
};

/// The date, or nothing if there is no such day. A year below 100 is in this century.
inline std::optional<Date> date_from(int year, int month, int day) {
  const int full_year = year < 100 ? 2000 + year : year;
  if (full_year < 1970 || full_year > 9999 || month > 12 || day > 31) return std::nullopt;
  const auto date = std::chrono::year(full_year) / month / day;
  return date.ok() ? std::optional<Date>(date) : std::nullopt;
}

/// Parses forms such as 2024-03-05, 5/3/24, 5 March 2024, 20240305 and a spreadsheet's day number.
/// A weekday before the date and a time of day after it are ignored.
inline DateReadings read_date(std::string_view given) {
  constexpr std::string_view kMonths = "janfebmaraprmayjunjulaugsepoctnovdec";
  // A spreadsheet counts days, and gives 1970-01-01 this number.
  constexpr int kSpreadsheetEpoch = 25569;
  const std::string text = lower_case(given);
  std::vector<int> numbers;
  int named_month = 0;
  for (const std::string_view part : split(text, " ,./-")) {
    const std::size_t month = part.size() >= 3 ? kMonths.find(part.substr(0, 3)) : 1;
    int number = 0;
    if (numbers.size() == (named_month != 0 ? 2 : 3)) break;
    if (month != std::string::npos && month % 3 == 0) {
      named_month = static_cast<int>(month / 3) + 1;
    } else if (std::from_chars(part.begin(), part.end(), number).ec == std::errc()) {
      numbers.push_back(number);
    } else if (!numbers.empty() || named_month != 0) {  // A weekday may come first.
      return {};
    }
  }
  const auto only = [](std::optional<Date> date) { return DateReadings{date, date}; };
  if (named_month != 0 && numbers.size() == 2) {
    if (numbers[0] > 31) std::swap(numbers[0], numbers[1]);
    return only(date_from(numbers[1], named_month, numbers[0]));
  }
  if (named_month != 0 || numbers.empty()) return {};
  if (numbers[0] > 36'000 && numbers[0] < 80'000 && numbers.size() < 3)
    return only(Date(std::chrono::days(numbers[0] - kSpreadsheetEpoch)));
  if (numbers.size() == 1 && numbers[0] > 19'700'000)
    return only(date_from(numbers[0] / 10'000, numbers[0] / 100 % 100, numbers[0] % 100));
  if (numbers.size() != 3) return {};
  if (numbers[0] > 31) return only(date_from(numbers[0], numbers[1], numbers[2]));
  const std::optional<Date> day_first = date_from(numbers[2], numbers[1], numbers[0]);
  // A date with full stops, like 1.2.2024, always has the day first.
  if (text.find_first_of("/-") > text.find('.')) return only(day_first);
  return {day_first, date_from(numbers[2], numbers[0], numbers[1])};
}

/// The date that `text` means, or nothing if it is no date or can be read in two ways.
inline std::optional<Date> plain_date(std::string_view text) {
  const auto [one, other] = read_date(text);
  if (one && other && one != other) return std::nullopt;
  return one ? one : other;
}

inline std::string iso_date(Date date) {
  const std::chrono::year_month_day parts(date);
  return fmt::format("{:04}-{:02}-{:02}", static_cast<int>(parts.year()),
                     static_cast<unsigned>(parts.month()), static_cast<unsigned>(parts.day()));
}

inline std::int64_t unix_ms_of(Date date) {
  return std::chrono::milliseconds(date.time_since_epoch()).count();
}

inline Date today() {
  return std::chrono::floor<std::chrono::days>(std::chrono::system_clock::now());
}

}  // namespace sdcwatch::cli
