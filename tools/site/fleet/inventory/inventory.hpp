#pragma once

// A site's list of its servers and cards. docs/on-call.md has the columns.

#include "site/fleet/policy/shared_parts.hpp"

namespace sdcwatch::fleet {

/// One server's or card's values, by the columns' standard names. Dates are like 2026-01-31.
using Asset = std::map<std::string, std::string>;

class Inventory {
 public:
  Inventory() = default;
  /// Reads a CSV file. `date_order` is `day-first`, `month-first` or "". Throws `InputError`, which
  /// names the line.
  Inventory(const std::string& path, const std::string& date_order);

  /// The card's values, with those that it lacks taken from its node.
  [[nodiscard]] Asset of(const std::string& node, const std::string& card) const;
  [[nodiscard]] const std::vector<Asset>& rows() const noexcept { return rows_; }
  [[nodiscard]] const std::vector<std::string>& unused_columns() const noexcept { return unused_; }
  [[nodiscard]] SharedParts parts() const;

 private:
  std::vector<Asset> rows_;
  std::vector<std::string> unused_;
  std::unordered_map<std::string, Asset> nodes_;
  std::unordered_map<std::string, std::size_t> cards_;
};

/// The architecture, such as Hopper, that a model's name implies or a text names. "" if it is
/// unknown.
std::string generation_of(std::string_view model);

}  // namespace sdcwatch::fleet
