#pragma once

// The runbooks in the program, and a site's own. docs/runbooks.md has their format.

#include "common/dates.hpp"

namespace sdcwatch::runbooks {

struct Runbook {
  std::string name;
  std::string path;  ///< Empty if it is built in.
  std::string text;
  std::string title{};
  std::vector<std::string> covers{};
  std::optional<cli::Date> reviewed{};
  std::string reviewed_by{};
  std::string validated_on{};
  std::vector<std::string> flaws{};  ///< Of its header.
};

class RunbookStore {
 public:
  /// With no folder, it takes the one in SDCWATCH_RUNBOOKS. Throws if that cannot be read.
  explicit RunbookStore(std::string folder = {});

  /// The site's come first. A built-in one that they replace is left out.
  [[nodiscard]] const std::vector<Runbook>& all() const noexcept { return all_; }
  /// By a failure mode, or by its own name. Null if there is none.
  [[nodiscard]] const Runbook* find(std::string_view name) const;

 private:
  std::vector<Runbook> all_;
};

}  // namespace sdcwatch::runbooks
