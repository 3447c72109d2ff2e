#pragma once

// A site's list of its servers and cards. docs/incidents.md has the columns.

#include "site/fleet/policy/shared_parts.hpp"

namespace sdcwatch::fleet {

/// Values by their columns' plain names. Dates are like 2026-01-31.
using Asset = std::map<std::string, std::string>;

class Inventory {
 public:
  Inventory() = default;
  /// `date_order` is `day-first`, `month-first` or nothing. Throws `InputError`, with the line.
  Inventory(const std::string& path, const std::string& date_order);

  /// The card's row, filled up from its node's.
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

/// Such as Hopper, from a model's name or the generation's own. Empty if it is not known.
std::string generation_of(std::string_view model);

}  // namespace sdcwatch::fleet
