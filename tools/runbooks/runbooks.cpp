// Loads the runbooks, and parses their headers.

#include "runbooks.hpp"

#include <set>

#include "common/embedded.hpp"
#include "common/failure_modes.hpp"

namespace sdcwatch::runbooks {
namespace {

/// Normalises line ends, and reads the header: the list of `- Field: value` before the first
/// section.
Runbook parse_runbook(std::string name, std::string path, std::string_view text) {
  Runbook runbook{std::move(name), std::move(path), {}};
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") runbook.text += text[i] == '\r' ? '\n' : text[i];
  }
  std::map<std::string, std::string> fields;
  for (const std::string_view line : cli::split(runbook.text, "\n")) {
    if (line.starts_with("## ")) break;
    if (line.starts_with("# ")) fields.try_emplace("title", line.substr(2));
    std::string plain(line.substr(std::min(line.size(), line.find_first_not_of("-+* \t"))));
    std::erase(plain, '*');
    if (const std::size_t colon = plain.find(':'); colon != std::string::npos) {
      fields.try_emplace(cli::lower_case(cli::trimmed(plain.substr(0, colon))),
                         cli::trimmed(plain.substr(colon + 1)));
    }
  }
  for (const char* field : {"last reviewed", "reviewed by", "validated on", "prerequisites"}) {
    if (fields[field].empty()) runbook.flaws.push_back(fmt::format("its header lacks '{}'", field));
  }
  runbook.title = fields["title"];
  runbook.reviewed = cli::plain_date(fields["last reviewed"]);
  runbook.reviewed_by = fields["reviewed by"];
  runbook.validated_on = fields["validated on"];
  if (!runbook.reviewed && !fields["last reviewed"].empty())
    runbook.flaws.push_back(
        fmt::format("'{:.40}' is not a date like 2026-01-31", fields["last reviewed"]));
  if (std::ranges::count(cli::kFailureModes, runbook.name) != 0)
    runbook.covers.push_back(runbook.name);
  for (const std::string_view mode : cli::split(fields["covers"], ", `")) {
    if (std::ranges::count(cli::kFailureModes, mode) != 0) {
      runbook.covers.emplace_back(mode);
    } else {
      runbook.flaws.push_back(fmt::format("it covers '{:.40}', which is not a failure mode", mode));
    }
  }
  return runbook;
}

std::set<std::filesystem::path> pages_in(const std::string& folder) {
  std::error_code error;
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = cli::lower_case(entry.path().filename().string());
    if (name.ends_with(".md") && !name.starts_with('.') && name != "readme.md")
      paths.insert(entry.path());
  }
  if (error)
    throw cli::InputError(
        fmt::format("cannot list the runbooks in {}: {}", folder, error.message()));
  return paths;
}

}  // namespace

RunbookStore::RunbookStore(std::string folder) {
  if (const char* named = std::getenv("SDCWATCH_RUNBOOKS"); folder.empty() && named != nullptr)
    folder = named;
  if (!folder.empty()) {
    for (const std::filesystem::path& path : pages_in(folder))
      all_.push_back(parse_runbook(path.stem(), path, cli::read_utf8(path)));
  }
  for (const auto& [file, text] : cli::embedded_files()) {
    const std::string name(file.substr(0, file.find('.')));
    if (file.ends_with(".md") && find(name) == nullptr)
      all_.push_back(parse_runbook(name, {}, text));
  }
}

const Runbook* RunbookStore::find(std::string_view name) const {
  const auto found = std::ranges::find_if(all_, [&](const Runbook& runbook) {
    return runbook.name == name || std::ranges::count(runbook.covers, name) != 0;
  });
  return found != all_.end() ? &*found : nullptr;
}

}  // namespace sdcwatch::runbooks
