#pragma once

// Posts the journal's alerts to the webhook. An alert is marked as sent only after the webhook has
// accepted it, so one may arrive twice, but none is lost.

#include "common/http_client.hpp"
#include "site/fleet/ledger/incidents.hpp"
#include "site/fleet/settings.hpp"
#include "site/fleet/views/journal_view.hpp"

namespace sdcwatch::fleet {

inline std::string runbook_for(Database& ledger, const JournalEntry& entry) {
  if (entry.outcome == "dispatch" || entry.outcome == "untrusted" || entry.outcome == "unchecked")
    return "fleet-service";
  const bool is_a_guard =
      entry.kind == "breaker" || entry.kind == "refusal" || entry.kind == "warning";
  return is_a_guard ? "storm-guard" : mode_of_node(ledger, entry.node);
}

/// Posts one alert. Returns why that has failed, or "".
inline std::string post_alert(const std::string& url, const JournalEntry& entry,
                              const std::string& runbook) {
  cli::Json body = {{"format", 1}};
  body.update(as_json(entry));
  // Chat services show this field, and read these three characters as markup.
  std::string text = "sdcwatch: ";
  for (const char c : as_text(entry))
    text += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : std::string(1, c);
  body["runbook"] = runbook;
  body["text"] = fmt::format("{} (sdcwatch runbook {})", text, runbook);
  try {
    const cli::HttpResponse response =
        cli::HttpClient({.timeout_seconds = 10})
            .post(url,
                  {"Content-Type: application/json",
                   fmt::format("Idempotency-Key: sdcwatch-{}-{}", entry.at, entry.id)},
                  cli::serialise(body));
    return response.status / 100 == 2 ? ""
                                      : fmt::format("it answered with status {}", response.status);
  } catch (const cli::HttpError& error) {
    return error.what();
  }
}

/// Posts the alerts that are due, unless another instance is doing so. It stops at the first
/// failure and returns its description, or else "". An alert's pause doubles with each failure.
inline std::string send_alerts(Database& ledger, const Settings& settings) {
  if (settings.webhook.empty() || !ledger.try_lock("alerts")) return {};
  const Time oldest = now() - days(settings.rules.stale_days);
  for (const JournalEntry& entry : due_alerts(ledger, oldest, now())) {
    const std::string failure = post_alert(settings.webhook, entry, runbook_for(ledger, entry));
    const int doublings = static_cast<int>(std::min<std::int64_t>(entry.alert_tries, 20));
    const Time pause = seconds(std::min(600.0, std::ldexp(settings.interval_seconds, doublings)));
    record_alert_try(ledger, entry.id, failure.empty() ? 0 : now() + pause);
    if (!failure.empty()) return "cannot post to the webhook: " + failure;
  }
  return {};
}

}  // namespace sdcwatch::fleet
