#include "views.hpp"

namespace sdcwatch::fleet {

cli::Json list_evidence(Database& ledger, const std::string& condition, const Values& values) {
  cli::Json list = cli::Json::array();
  ledger.run(
      "SELECT finding, card, node, job, folder, software, grade, component, check_name, site, "
      "detail, excuse, kind, mode, rank, step, events, excused_events, is_placed, is_withdrawn, "
      "first_at, last_at FROM flags f JOIN attempts a ON a.id = f.attempt WHERE " +
          condition + " ORDER BY last_at, finding",
      values, [&](Row& row) {
        cli::Json& finding = list.emplace_back();
        for (const char* key :
             {"id", "gpu", "node_id", "job_id", "folder", "software", "grade", "component", "check",
              "site", "detail", "set_aside_by", "kind", "runbook"})
          finding[key] = cli::or_null(row.text());
        for (const char* key : {"rank", "first_step", "events", "events_set_aside"})
          finding[key] = row.number();
        for (const char* key : {"is_placed", "is_withdrawn"}) finding[key] = row.number() != 0;
        for (const char* key : {"first_at", "last_at"}) finding[key] = date_of(row.number());
      });
  return list;
}

std::string describe_evidence(const cli::Json& finding) {
  const auto text = [&](const char* key) { return cli::text_of(finding[key]); };
  std::string line =
      finding["kind"] == "numeric"
          ? fmt::format("{}{} by {} on {}, as rank {} of job {}, from step {} at {} ({}, id {})",
                        finding["component"] == "gpu" ? "" : text("component") + ' ', text("grade"),
                        text("check"), text("gpu"), text("rank"), text("job_id"),
                        text("first_step"), text("site"), count_of(finding["events"], "event"),
                        text("id"))
          : fmt::format("{} finding by {} on {}, in {}: {} (id {})", text("kind"), text("check"),
                        text("gpu"), text("job_id"), text("detail"), text("id"));
  if (finding["is_withdrawn"] == true) line += "; withdrawn";
  if (finding["events_set_aside"] != 0)
    line += fmt::format("; {} set aside by {}", text("events_set_aside"), text("set_aside_by"));
  return line;
}

}  // namespace sdcwatch::fleet
