#pragma once

// Finds the switch, PDU or other part that a group of failing nodes has in common.

#include <cmath>
#include <unordered_map>

#include "records.hpp"

namespace sdcwatch::fleet {

/// Which nodes depend on which parts, according to the inventory.
class SharedParts {
 public:
  /// Records that `node` depends on `part`, which is a label such as "PDU p3".
  void add(const std::string& node, const std::string& part) {
    if (of_node_[node].insert(part).second) ++sizes_[part];
  }

  /// Describes up to three parts that at least three quarters of `nodes` share, where chance would
  /// not explain that. The part with the fewest nodes is first.
  [[nodiscard]] std::vector<std::string> among(const std::set<std::string>& nodes) const {
    std::map<std::pair<std::int64_t, std::string>, std::int64_t> counts;
    for (const std::string& node : nodes) {
      const auto known = of_node_.find(node);
      if (known == of_node_.end()) continue;
      for (const std::string& part : known->second) ++counts[{sizes_.at(part), part}];
    }
    std::vector<std::string> shared;
    for (const auto& [part, count] : counts) {
      const double usual = static_cast<double>(part.first) / static_cast<double>(of_node_.size());
      const double seen = static_cast<double>(count) / static_cast<double>(nodes.size());
      if (count < 2 || seen < 0.75 || seen <= usual || std::pow(usual, count) > 0.5 ||
          shared.size() == 3)
        continue;
      shared.push_back(fmt::format("{} of the {} nodes share {}, which has {} of the fleet's {}",
                                   count, nodes.size(), part.second, part.first, of_node_.size()));
    }
    return shared;
  }

  /// The result of `among`, as clauses to append to a reason.
  [[nodiscard]] std::string describe(const std::set<std::string>& nodes) const {
    std::string remark;
    for (const std::string& part : among(nodes)) remark += "; " + part;
    return remark;
  }

 private:
  std::unordered_map<std::string, std::set<std::string>> of_node_;
  std::unordered_map<std::string, std::int64_t> sizes_;
};

}  // namespace sdcwatch::fleet
