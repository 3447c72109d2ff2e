#include <fmt/ranges.h>

#include "command.hpp"
#include "common/failure_modes.hpp"
#include "common/terminal.hpp"
#include "runbooks.hpp"

namespace sdcwatch::cli {
namespace {

using runbooks::Runbook;
using runbooks::RunbookStore;

Json header_of(const Runbook& book) {
  return {{"name", book.name},
          {"title", book.title},
          {"path", or_null(book.path)},
          {"covers", book.covers},
          {"last_reviewed", book.reviewed ? Json(iso_date(*book.reviewed)) : Json()},
          {"reviewed_by", or_null(book.reviewed_by)},
          {"validated_on", or_null(book.validated_on)}};
}

void list_runbooks(const RunbookStore& shelf, bool as_json) {
  Json json = {{"format", 1}, {"runbooks", Json::array()}};
  std::string text;
  for (const Runbook& book : shelf.all()) {
    json["runbooks"].push_back(header_of(book));
    text += for_terminal(fmt::format("{:20} {}{}", book.name, book.title,
                                     book.path.empty() ? "" : " (" + book.path + ")")) +
            '\n';
  }
  print_answer(as_json, json, text);
}

void show_runbook(const RunbookStore& shelf, const RunbookArguments& arguments) {
  const Runbook* book = shelf.find(arguments.name);
  if (book == nullptr) {
    throw ConfigError(fmt::format("there is no runbook '{}'; the failure modes are {}",
                                  arguments.name, fmt::join(kModes, ", ")));
  }
  Json json = {{"format", 1}};
  json.update(header_of(*book));
  json["text"] = book->text;
  std::string text;
  std::string line;
  for (const char c : book->text + (book->text.ends_with('\n') ? "" : "\n")) {
    if (c == '\n') {
      text += for_terminal(std::exchange(line, {})) + '\n';
    } else {
      line += c == '\t' ? "    " : std::string(1, c);
    }
  }
  print_answer(arguments.json, json, text);
}

int check_runbooks(const RunbookStore& shelf, const RunbookArguments& arguments) {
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
  for (const Runbook& book : shelf.all()) {
    if (arguments.site_only && book.path.empty()) continue;
    for (const std::string& flaw : book.flaws) add("flawed", book.name, flaw);
    const auto age = (*now - book.reviewed.value_or(*now)).count();
    if (age > arguments.days)
      add("overdue", book.name, fmt::format("it was last reviewed {} days ago", age));
    if (age < -1) add("flawed", book.name, "its review lies in the future");
  }
  for (const std::string_view mode : kModes) {
    const Runbook* book = shelf.find(mode);
    if (book == nullptr || trimmed(book->text).empty() ||
        (arguments.site_only && book->path.empty()))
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
  const RunbookStore shelf(arguments.folder);
  if (arguments.check) return check_runbooks(shelf, arguments);
  if (arguments.name.empty()) {
    list_runbooks(shelf, arguments.json);
  } else {
    show_runbook(shelf, arguments);
  }
  return kClean;
}

}  // namespace sdcwatch::cli
