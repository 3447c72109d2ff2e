// Converts a `Report` to text and to JSON, and back from JSON.

#include "report.hpp"

#include <sdcwatch/detail/bits.hpp>
#include <sdcwatch/evidence/paths.hpp>

#include "common/failure_modes.hpp"
#include "site/health/parse/input.hpp"

namespace sdcwatch::health {
namespace {

constexpr std::int64_t kReportFormat = 1;

std::string_view runbook_of(const Result& finding) {
  return cli::is_among(std::string_view(finding.check), {"package", "evidence", "settings"})
             ? "fleet-service"
             : cli::mode_of("health", finding.check, finding.site);
}

/// Restores what the ledger needs: the findings, the names of the skipped checks, and one result
/// named `all` that stands for the verdict.
Report report_from(const Json& json) {
  const auto text = [](const Json& from, const char* key) {
    return from.at(key).is_null() ? std::string() : cli::as_utf8(from.at(key));
  };
  Report report{text(json, "layer"), text(json, "level"), text(json, "node_id"), json.at("at_ms")};
  for (const Json& gpu : json.at("gpus")) report.gpus.push_back(cli::as_utf8(gpu));
  for (const auto& [gpu, model] : at(json, {"models"}).items())
    report.models[cli::as_utf8(gpu)] = cli::as_utf8(model);
  for (const Json& finding : json.at("findings")) {
    const auto* status = std::ranges::find(kStatusNames, text(finding, "status"));
    if (status == std::end(kStatusNames) || text(finding, "node_id").empty())
      throw InputError("a finding lacks its status or its node");
    report.results.push_back({.check = text(finding, "check"),
                              .status = static_cast<Status>(status - kStatusNames),
                              .detail = text(finding, "detail"),
                              .gpu = text(finding, "gpu_uuid"),
                              .site = text(finding, "site"),
                              .is_proof = finding.at("grade") == "proof",
                              .events = finding.at("events"),
                              .first_at = finding.at("first_at_ms"),
                              .last_at = finding.at("last_at_ms"),
                              .node = text(finding, "node_id"),
                              .id = text(finding, "id"),
                              .is_withdrawn = at(finding, {"is_withdrawn"}) == true});
  }
  for (const Json& check : at(json, {"checks"})) {
    if (check.at("status") == name_of(Status::kSkipped))
      report.results.push_back(
          skipped(text(check, "check"), "", at(check, {"is_optional"}) != false));
  }
  if (report.node.empty()) throw InputError("the report names no node");
  report.results.push_back(
      {"all", json.at("verdict") == "passed" ? Status::kPassed : Status::kSkipped});
  return report;
}

}  // namespace

void finalise(Report& report, const Strings& ignored) {
  for (Result& result : report.results) {
    if (result.node.empty()) result.node = report.node;
    if (std::ranges::count(ignored, result.check) != 0) {
      result.status = Status::kSkipped;
      result.is_optional = true;
      result.detail = "--ignore names it";
    }
    if (result.first_at == 0) result.first_at = report.at;
    if (result.last_at == 0) result.last_at = report.at;
    const std::string event_key =
        result.event_key.empty() ? std::to_string(result.first_at) : result.event_key;
    result.id = fmt::format(
        "{:016x}",
        detail::hash_text(fmt::format("{}\n{}\n{}\n{}\n{}", result.node, result.check, result.site,
                                      name_of(result.status), event_key + result.gpu)));
  }
}

cli::Json as_json(const Result& finding) {
  return {{"id", finding.id},
          {"kind", "health"},
          {"grade", finding.is_proof ? "proof" : "suspicion"},
          {"component", finding.gpu.empty() ? "node" : "gpu"},
          {"check", finding.check},
          {"status", name_of(finding.status)},
          {"is_withdrawn", finding.is_withdrawn},
          {"events", finding.events},
          {"node_id", finding.node},
          {"gpu_uuid", cli::or_null(finding.gpu)},
          {"site", cli::or_null(finding.site)},
          {"first_at_ms", finding.first_at},
          {"last_at_ms", finding.last_at},
          {"detail", finding.detail},
          {"runbook", runbook_of(finding)}};
}

cli::Json as_json(const Report& report) {
  cli::Json json = {{"format", kReportFormat},
                    {"layer", report.layer},
                    {"level", cli::or_null(report.level)},
                    {"node_id", report.node},
                    {"at_ms", report.at},
                    {"verdict", report.verdict()},
                    {"gpus", report.gpus},
                    {"models", report.models},
                    {"findings", cli::Json::array()},
                    {"checks", cli::Json::array()}};
  for (const Result& result : report.results) {
    if (result.is_finding()) json["findings"].push_back(as_json(result));
    json["checks"].push_back({{"check", result.check},
                              {"status", name_of(result.status)},
                              {"node_id", result.node},
                              {"gpu_uuid", cli::or_null(result.gpu)},
                              {"site", cli::or_null(result.site)},
                              {"is_optional", result.is_optional},
                              {"detail", result.detail}});
  }
  return json;
}

std::string as_text(const Result& result) {
  std::string where;
  for (const std::string& part : {result.node, result.gpu, result.site}) {
    if (!part.empty()) where += (where.empty() ? " on " : ", ") + part;
  }
  return cli::for_terminal(fmt::format(
      "{:8} {}{}{}{}{}", name_of(result.status), result.check, where,
      result.detail.empty() ? "" : ": ", result.detail,
      result.is_finding() ? fmt::format(" (sdcwatch runbook {})", runbook_of(result)) : ""));
}

std::string as_text(const Report& report) {
  std::string text =
      cli::for_terminal(fmt::format("verdict: {} ({}{}{} on {})", report.verdict(), report.level,
                                    report.level.empty() ? "" : " ", report.layer, report.node)) +
      '\n';
  Results results = report.results;
  std::ranges::stable_sort(results, std::greater{}, &Result::status);
  // Results that are not findings take one line for each check, however many GPUs or ports have
  // them.
  const auto group_key = [](const Result& result) {
    return std::tuple(result.check, result.status,
                      result.status == Status::kSkipped ? result.detail : "");
  };
  std::map<decltype(group_key(results[0])), int> counts;
  for (const Result& result : results) ++counts[group_key(result)];
  for (Result& result : results) {
    if (result.node == report.node) result.node.clear();
    const int count = result.is_finding() ? 1 : std::exchange(counts[group_key(result)], 0);
    if (count > 1)
      result = {fmt::format("{} ({} times)", result.check, count), result.status,
                std::get<2>(group_key(result))};
    if (count != 0) text += as_text(result) + '\n';
  }
  return text;
}

void save(const Report& report, const std::filesystem::path& out) {
  std::string ids;
  for (const Result& result : report.results) {
    if (!result.is_finding()) continue;
    // The file's name follows from the findings. The bootstrap and the sweep give a lasting fault a
    // new id on each run, so their findings are identified by place instead.
    ids += report.layer == "watch" ? result.id
                                   : fmt::format("{} {} {} {} {}\n", result.node, result.check,
                                                 result.gpu, result.site, name_of(result.status));
  }
  const std::string name = fmt::format(
      "{}{}{}-{}{}", report.layer, report.level.empty() ? "" : "-", report.level,
      ids.empty() ? std::string(report.verdict()) : fmt::format("{:016x}", detail::hash_text(ids)),
      detail::kHealthExtension);
  detail::write_whole(out / "health" / detail::folder_name(report.node) / name,
                      cli::serialise(as_json(report)) + '\n', 0666);
}

Report read_report(const std::filesystem::path& path) {
  try {
    const Json json = parse_json(read_text(path));
    if (json.at("format") == kReportFormat) return report_from(json);
    throw EvidenceError(fmt::format(
        "{} has health format {}, but this sdcwatch reads formats up to {}; use a newer release",
        path.string(), json.at("format").get<std::int64_t>(), kReportFormat));
  } catch (const Json::exception& error) {
    throw EvidenceError(fmt::format("{} is no health report: {}", path.string(), error.what()));
  } catch (const InputError& error) {
    throw EvidenceError(fmt::format("{} is no health report: {}", path.string(), error.what()));
  }
}

}  // namespace sdcwatch::health
