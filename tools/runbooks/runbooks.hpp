#pragma once

// The runbooks: those built into the program, and a site's own. docs/on-call.md has their format.

#include "common/dates.hpp"

namespace sdcwatch::runbooks {

struct Runbook {
  std::string name;
  std::string path;  ///< Empty if it is built in.
  std::string text;
  std::string title{};
  std::vector<std::string> covers{};  ///< The failure modes that it is for.
  std::optional<cli::Date> reviewed{};
  std::string reviewed_by{};
  std::string validated_on{};
  std::vector<std::string> flaws{};  ///< What is wrong with its header.
};

/// All runbooks. A site's own replaces the built-in one for the same failure mode.
class RunbookStore {
 public:
  /// Reads the site's runbooks from `folder`, or else from SDCWATCH_RUNBOOKS. Throws if it cannot.
  explicit RunbookStore(std::string folder = {});

  /// The site's runbooks, and then the built-in ones that they do not replace.
  [[nodiscard]] const std::vector<Runbook>& all() const noexcept { return all_; }
  /// Finds a runbook by its name, or by a failure mode that it covers. Null if there is none.
  [[nodiscard]] const Runbook* find(std::string_view name) const;

 private:
  std::vector<Runbook> all_;
};

}  // namespace sdcwatch::runbooks

namespace sdcwatch::cli {

struct RunbookArguments {
  std::string name;
  std::string folder;
  bool check = false;
  bool site_only = false;
  int days = 90;
  std::string today;
  bool json = false;
};

int runbook_command(const RunbookArguments& arguments);

}  // namespace sdcwatch::cli
