// `sdcwatch report`: joins the data and the embedded scripts into one HTML file.

#include <sdcwatch/version.hpp>

#include "common/embedded.hpp"
#include "common/terminal.hpp"
#include "report.hpp"
#include "runbooks/runbooks.hpp"
#include "site/fleet/clock.hpp"
#include "site/fleet/site.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {
namespace {

/// An embedded script, without the comment that would make a browser fetch its source map. Empty if
/// the build lacks it, as it may lack dygraphs.
std::string_view script_named(std::string_view name) {
  const auto found = embedded_files().find(name);
  return found == embedded_files().end()
             ? ""
             : found->second.substr(0, found->second.rfind("//# sourceMappingURL"));
}

/// The whole page. Text from users is only in the data, where `<` is escaped so that it cannot end
/// the script element.
std::string page_of(const Json& data) {
  std::string page =
      fmt::format("{}<style>\n{}</style>\n<script type=\"application/json\" id=\"data\">",
                  embedded_files().at("head.html"), embedded_files().at("style.css"));
  for (const char c : serialise(data)) c == '<' ? page += "\\u003c" : page += c;
  page += "</script>\n";
  for (const std::string& name :
       {std::string("dygraph.min.js"), std::string("page.js"), std::string("lines.js"),
        std::string("heat.js"), text_of(data["kind"]) + ".js"})
    page += fmt::format("<script>\n{}</script>\n", script_named(name));
  return page;
}

Json data_for(const ReportArguments& arguments) {
  if (!arguments.folder.empty()) {
    const Evidence evidence(arguments.folder);
    evidence.sync(Fetch::kLogs);
    ReportArguments local = arguments;
    local.folder = evidence.path();
    return Json::parse(with_urls(serialise(report::job_data(local))));
  }
  fleet::Settings settings = settings_of(arguments.site);
  const fleet::Inventory inventory = load_inventory(settings, true);
  return report::fleet_data(settings, inventory);
}

}  // namespace

int report_command(const ReportArguments& arguments) {
  const runbooks::RunbookStore store;
  const std::filesystem::path out =
      std::filesystem::weakly_canonical(std::filesystem::absolute(arguments.out));
  // A mistyped --out must not overwrite the ledger, or a device file.
  if (exists(out) &&
      (!is_regular_file(out) ||
       (file_size(out) != 0 && !lower_case(out.extension().string()).starts_with(".htm"))))
    throw ConfigError(
        fmt::format("{} exists, and is not an HTML file; give another --out", arguments.out));

  if (arguments.folder.empty() && settings_of(arguments.site, false).ledger.empty())
    throw ConfigError("name a job's evidence folder, or name the ledger with --ledger");
  if (arguments.folder.ends_with(".db") && std::filesystem::is_regular_file(arguments.folder))
    throw ConfigError(fmt::format("for a report on the fleet, give --ledger {}", arguments.folder));

  Json data = data_for(arguments);
  Json texts = Json::object();
  for (const Json& name : data["runbooks"]) {
    if (const runbooks::Runbook* runbook = store.find(text_of(name)))
      texts[text_of(name)] = runbook->text.substr(0, 64 << 10);
  }
  data.update({{"runbooks", std::move(texts)},
               {"version", kVersion},
               {"made_at", fleet::date_of(fleet::now())}});
  const std::string page = page_of(data);
  detail::write_whole(out, page, 0666);
  print_answer(arguments.json,
               {{"format", 1},
                {"path", arguments.out},
                {"bytes", page.size()},
                {"verdict", data["verdict"]},
                {"headline", data["headline"]},
                {"next", data["next"]}},
               fmt::format("verdict: {} ({})\nwrote {}\n", text_of(data["verdict"]),
                           for_terminal(text_of(data["headline"])), for_terminal(arguments.out)));
  return kClean;
}

}  // namespace sdcwatch::cli
