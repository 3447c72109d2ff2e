// `sdcwatch runbook`: lists the runbooks, prints one, or checks that all are present and reviewed.

#include <fmt/ranges.h>

#include "common/exit_status.hpp"
#include "common/failure_modes.hpp"
#include "common/terminal.hpp"
#include "runbooks.hpp"

namespace sdcwatch::cli {
namespace {

using runbooks::Runbook;
using runbooks::RunbookStore;

Json header_of(const Runbook& runbook) {
  return {{"name", runbook.name},
          {"title", runbook.title},
          {"path", or_null(runbook.path)},
          {"covers", runbook.covers},
          {"last_reviewed", runbook.reviewed ? Json(iso_date(*runbook.reviewed)) : Json()},
          {"reviewed_by", or_null(runbook.reviewed_by)},
          {"validated_on", or_null(runbook.validated_on)}};
}

void list_runbooks(const RunbookStore& store, bool as_json) {
  Json json = {{"format", 1}, {"runbooks", Json::array()}};
  std::string text;
  for (const Runbook& runbook : store.all()) {
    json["runbooks"].push_back(header_of(runbook));
    text += for_terminal(fmt::format("{:20} {}{}", runbook.name, runbook.title,
                                     runbook.path.empty() ? "" : " (" + runbook.path + ")")) +
            '\n';
  }
  print_answer(as_json, json, text);
}

void show_runbook(const RunbookStore& store, const RunbookArguments& arguments) {
  const Runbook* runbook = store.find(arguments.name);
  if (runbook == nullptr) {
    throw ConfigError(fmt::format("there is no runbook '{}'; the failure modes are {}",
                                  arguments.name, fmt::join(kFailureModes, ", ")));
  }
  Json json = {{"format", 1}};
  json.update(header_of(*runbook));
  json["text"] = runbook->text;
  std::string text;
  std::string line;
  for (const char c : runbook->text + (runbook->text.ends_with('\n') ? "" : "\n")) {
    if (c == '\n') {
      text += for_terminal(std::exchange(line, {})) + '\n';
    } else {
      line += c == '\t' ? "    " : std::string(1, c);
    }
  }
  print_answer(arguments.json, json, text);
}

int check_runbooks(const RunbookStore& store, const RunbookArguments& arguments) {
  const std::optional<Date> now = arguments.today.empty() ? today() : plain_date(arguments.today);
  if (!now) throw ConfigError("--today takes a date like 2026-01-31");
  Json json = {{"format", 1},
               {"overdue", Json::array()},
               {"flawed", Json::array()},
               {"missing", Json::array()}};
  std::string text;
  const auto add = [&](const char* list, const std::string& name, const std::string& why) {
    json[list].push_back({{"name", name}, {"detail", why}});
    text += for_terminal(fmt::format("{}: {}: {}", list, name, why)) + '\n';
  };
  for (const Runbook& runbook : store.all()) {
    if (arguments.site_only && runbook.path.empty()) continue;
    for (const std::string& flaw : runbook.flaws) add("flawed", runbook.name, flaw);
    const auto age = (*now - runbook.reviewed.value_or(*now)).count();
    if (age > arguments.days)
      add("overdue", runbook.name, fmt::format("it was last reviewed {} days ago", age));
    if (age < -1) add("flawed", runbook.name, "its review date is in the future");
  }
  for (const std::string_view mode : kFailureModes) {
    const Runbook* runbook = store.find(mode);
    if (runbook == nullptr || trimmed(runbook->text).empty() ||
        (arguments.site_only && runbook->path.empty()))
      add("missing", std::string(mode), "findings of this kind have no runbook");
  }
  print_answer(
      arguments.json, json,
      text.empty()
          ? fmt::format("passed: each kind of finding has a runbook, reviewed within {} days\n",
                        arguments.days)
          : text);
  return text.empty() ? kClean : kFindings;
}

}  // namespace

int runbook_command(const RunbookArguments& arguments) {
  const RunbookStore store(arguments.folder);
  if (arguments.check) return check_runbooks(store, arguments);
  if (arguments.name.empty()) {
    list_runbooks(store, arguments.json);
  } else {
    show_runbook(store, arguments);
  }
  return kClean;
}

}  // namespace sdcwatch::cli
