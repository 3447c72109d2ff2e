// Opens and closes incidents after each pass of the policy.

#include "incidents.hpp"

#include "site/fleet/policy/remedy_rules.hpp"

namespace sdcwatch::fleet {
namespace {

/// The condition that the finding `f` is neither withdrawn nor suppressed.
constexpr std::string_view kLive = "f.is_withdrawn = 0 AND f.excused_events < f.events";

void append_incident_entry(Database& ledger, const Incident& incident, const std::string& outcome,
                           const Request& request) {
  append_entry(ledger,
               {.kind = "incident",
                .subject = incident.subject(),
                .node = incident.node,
                .outcome = outcome,
                .reason = request.reason,
                .actor = request.actor},
               request.now);
}

void end_incident(Database& ledger, const Incident& incident, const std::string& outcome,
                  const Request& request) {
  ledger.run("UPDATE incidents SET closed_at = ?, outcome = ? WHERE id = ?",
             {request.now, outcome, incident.id});
  append_incident_entry(ledger, incident, outcome, request);
}

/// One pass over the incidents, within the caller's transaction.
class IncidentUpdater {
 public:
  IncidentUpdater(Database& ledger, const Rules& rules, Time now)
      : ledger_(ledger), rules_(rules), now_(now) {}

  /// Closes each incident whose card has been released or replaced, or whose findings no longer
  /// count.
  void close_finished() {
    struct CardStatus {
      std::int64_t id;
      std::string state;
      Time released_at, node_is_out, last_finding_at;
    };
    const std::vector<CardStatus> statuses = ledger_.rows(
        fmt::format(
            "SELECT i.id, c.state, c.released_at, CASE WHEN n.state IN {} THEN 1 ELSE 0 END, "
            "(SELECT MAX(last_at) FROM flags f WHERE f.card = i.card AND f.mode = i.mode AND {} "
            "AND f.last_at >= i.began_at) FROM incidents i JOIN cards c ON c.id = i.card JOIN "
            "nodes n ON n.id = i.node WHERE i.closed_at = 0 ORDER BY i.id",
            kOutStates, kLive),
        {}, [](Row& row) {
          return CardStatus{row.number(), row.text(), row.number(), row.number(), row.number()};
        });
    if (statuses.empty()) return;
    const std::vector<Incident> open = load_incidents(ledger_, "closed_at = 0 AND card <> ''");
    for (const auto& [id, state, released_at, node_is_out, last_finding_at] : statuses) {
      const Incident& incident = *std::ranges::lower_bound(open, id, {}, &Incident::id);
      // A proof never lapses.
      const bool is_past =
          incident.mode != "silent-corruption" && now_ - last_finding_at > days(rules_.stale_days);
      if (released_at > incident.opened_at) {
        end(incident, was_remedied(incident) ? "remediated" : "repaired", released_at);
      } else if (state == "retired") {
        if (node_is_out == 0) end(incident, "replaced", now_);
      } else if (state == "derated" || state == "quarantined" || state == "in_repair") {
        continue;
      } else if (last_finding_at == 0 || is_past || state != "watched") {
        end(incident, last_finding_at == 0 ? "set_aside" : "lapsed", now_);
      }
    }
  }

  /// Opens the incidents that new findings call for, and records which cards have been taken out.
  void open_new() {
    std::vector<Candidate> candidates = find_candidates();
    // Causes come first, so that their incidents cover the hangs and the advice that they lead to.
    std::ranges::stable_sort(candidates, {}, [](const Candidate& each) {
      return std::pair(each.is_effect(), each.strength == Strength::kSuspicion);
    });
    for (Candidate& candidate : candidates) {
      if (is_covered(candidate)) continue;
      candidate.incident.gave_warning = gave_warning(candidate);
      open(candidate.incident);
    }
    ledger_.run(fmt::format("UPDATE incidents SET removed_at = ? WHERE closed_at = 0 AND "
                            "removed_at = 0 AND (SELECT state FROM cards WHERE id = card) IN {}",
                            kOutStates),
                {now_});
  }

  /// Opens or closes the one incident that stands for all storms. It stays open until the storms
  /// have passed and the breaker is reset.
  void follow_storms(const Plan& plan) {
    const Breaker breaker = load_breaker(ledger_);
    std::pair<Time, std::string> storm{breaker.tripped_at, breaker.reason};
    for (const Notice& notice : plan.refusals) {
      if (notice.subject.empty() && notice.is_urgent &&
          (storm.first == 0 || notice.since < storm.first))
        storm = {notice.since, notice.reason};
    }
    const std::vector<Incident> last =
        load_incidents(ledger_, "id = (SELECT MAX(id) FROM incidents WHERE card = '')");
    if (!last.empty() && last[0].closed_at == 0) {
      if (storm.first == 0) end(last[0], "lapsed", now_);
    } else if (storm.first != 0 &&
               (last.empty() || last[0].closed_at < std::max(storm.first, breaker.tripped_at))) {
      open({0, "storm-guard", {}, {}, {}, {}, storm.second, {}, storm.first});
    }
  }

 private:
  /// A finding that may open an incident.
  struct Candidate {
    Incident incident;
    std::string kind;
    std::string check;
    std::string site;
    Strength strength;

    [[nodiscard]] bool is_effect() const {
      return kind == "hang" || is_recovery_advice(check, site);
    }
  };

  /// The findings that no incident covers yet: placed proofs, warnings and hangs, and any finding
  /// on a card that is out without an incident.
  std::vector<Candidate> find_candidates() {
    std::vector<Candidate> candidates;
    ledger_.run(
        fmt::format("SELECT f.mode, c.id, c.node, f.attempt, CASE WHEN f.software = '' THEN "
                    "c.software ELSE f.software END, f.detail, f.first_at, f.kind, f.check_name, "
                    "f.site, f.strength, f.last_at, c.released_at, c.repaired_at, c.reset_at FROM "
                    "cards c CROSS JOIN flags f WHERE f.card = c.id AND c.state NOT IN ('healthy', "
                    "'retired') AND {0} AND f.last_at > c.repaired_at AND ((f.is_placed = 1 AND "
                    "(f.strength > 0 OR f.kind = 'hang')) OR (c.state IN {1} AND NOT EXISTS "
                    "(SELECT 1 FROM incidents i WHERE i.card = c.id AND (i.closed_at = 0 OR "
                    "i.closed_at >= c.since)))) AND NOT EXISTS (SELECT 1 FROM incidents i WHERE "
                    "i.card = c.id AND i.mode = f.mode AND (i.closed_at = 0 OR (i.closed_at >= "
                    "f.last_at AND i.outcome <> 'remediated'))) ORDER BY f.first_at, f.finding",
                    kLive, kOutStates),
        {}, [&](Row& row) {
          Incident incident{0,          row.text(), row.text(), row.text(),  row.text(),
                            row.text(), row.text(), {},         row.number()};
          Candidate candidate{incident, row.text(), row.text(), row.text(),
                              static_cast<Strength>(row.number())};
          const Time last_at = row.number();
          const Card card{.id = incident.card,
                          .node = incident.node,
                          .released_at = row.number(),
                          .repaired_at = row.number(),
                          .reset_at = row.number()};
          const Time since =
              cleared_at(card, candidate.kind, candidate.check, candidate.site, candidate.strength);
          if (last_at <= since) return;
          candidate.incident.began_at = std::max(incident.began_at, since);
          candidate.incident.summary =
              fmt::format("{}{}{}: {}", candidate.check, candidate.site.empty() ? "" : " at ",
                          candidate.site, incident.summary);
          candidates.push_back(std::move(candidate));
        });
    return candidates;
  }

  /// Whether an existing incident covers the candidate. A hang within an hour of another failure on
  /// its node is part of that failure, and a suspicion opens an incident only if its card has none
  /// open.
  bool is_covered(const Candidate& candidate) {
    const Incident& incident = candidate.incident;
    const bool is_weak = candidate.strength == Strength::kSuspicion && candidate.kind != "hang";
    return ledger_.number(
               "SELECT COUNT(*) FROM incidents WHERE (card = ? AND closed_at = 0 AND (mode = ? OR "
               "? = 1)) OR (node = ? AND ? = 1 AND outcome <> 'set_aside' AND began_at BETWEEN ? "
               "AND ? AND (closed_at = 0 OR closed_at > ?))",
               {incident.card, incident.mode, std::int64_t{is_weak ? 1 : 0}, incident.node,
                std::int64_t{candidate.is_effect() ? 1 : 0}, incident.began_at - kHour,
                incident.began_at + kHour, incident.began_at}) != 0;
  }

  /// Whether the failure was announced: it asked for a planned drain, or its card had a suspicion
  /// of the same mode from an hour to 30 days before.
  bool gave_warning(const Candidate& candidate) {
    const Incident& incident = candidate.incident;
    if (candidate.strength == Strength::kWarning && !candidate.is_effect() &&
        !is_fixed_by_reset(candidate.check, candidate.site, candidate.strength))
      return true;
    return ledger_.number(
               fmt::format("SELECT COUNT(*) FROM flags f WHERE card = ? AND mode = ? AND strength "
                           "= 0 AND kind <> 'hang' AND {} AND first_at < ? AND last_at > ?",
                           kLive),
               {incident.card, incident.mode, incident.began_at - kHour,
                incident.began_at - 30 * kDay}) != 0;
  }

  /// Whether the card's first release after the incident opened was a remedy's.
  bool was_remedied(const Incident& incident) {
    const auto entries = load_entries(
        ledger_,
        "subject = ? AND kind = 'card' AND outcome = 'on_probation' AND at > ? ORDER BY id LIMIT 1",
        {incident.card, incident.opened_at});
    return !entries.empty() && entries[0].actor == kRemedyActor;
  }

  void open(Incident incident) {
    incident.id = ledger_.number("SELECT MAX(id) FROM incidents") + 1;
    ledger_.run(
        "INSERT INTO incidents (id, mode, card, node, attempt, software, summary, began_at, "
        "opened_at, gave_warning) VALUES (?,?,?,?,?,?,?,?,?,?)",
        {incident.id, incident.mode, incident.card, incident.node, incident.attempt,
         incident.software, cli::as_utf8(incident.summary), std::min(incident.began_at, now_), now_,
         std::int64_t{incident.gave_warning ? 1 : 0}});
    append_incident_entry(ledger_, incident, "opened", {{}, incident.mode, "policy", now_});
  }

  void end(const Incident& incident, const std::string& outcome, Time at) {
    end_incident(ledger_, incident, outcome, {{}, {}, "policy", at});
  }

  Database& ledger_;
  const Rules& rules_;
  Time now_;
};

}  // namespace

std::vector<Incident> load_incidents(Database& ledger, const std::string& condition,
                                     const Values& values) {
  return ledger.rows(
      "SELECT id, mode, card, node, attempt, software, summary, outcome, began_at, opened_at, "
      "removed_at, closed_at, gave_warning FROM incidents WHERE " +
          condition + " ORDER BY id",
      values, [](Row& row) {
        return Incident{row.number(), row.text(),   row.text(),       row.text(),   row.text(),
                        row.text(),   row.text(),   row.text(),       row.number(), row.number(),
                        row.number(), row.number(), row.number() != 0};
      });
}

Incident find_incident(Database& ledger, std::int64_t id) {
  const std::vector<Incident> found = load_incidents(ledger, "id = ?", {id});
  if (found.empty()) throw LedgerError(fmt::format("the ledger has no incident {}", id));
  return found[0];
}

void update_incidents(Database& ledger, const Rules& rules, const Plan& plan, Time now) {
  IncidentUpdater updater(ledger, rules, now);
  updater.close_finished();
  updater.open_new();
  updater.follow_storms(plan);
}

void comment_on_incident(Database& ledger, std::int64_t id, const Request& request) {
  ledger.transact(Database::Access::kWrite, [&] {
    append_incident_entry(ledger, find_incident(ledger, id), "note", request);
  });
}

void close_incident(Database& ledger, std::int64_t id, const Request& request) {
  ledger.transact(Database::Access::kWrite, [&] {
    const Incident incident = find_incident(ledger, id);
    if (incident.closed_at != 0)
      throw LedgerError(fmt::format("incident {} is closed already", id));
    end_incident(ledger, incident, "closed", request);
  });
}

std::string mode_of_node(Database& ledger, const std::string& node) {
  std::string mode;
  for (const char* sql : {"SELECT mode FROM incidents WHERE node = ? ORDER BY CASE WHEN closed_at "
                          "= 0 THEN 0 ELSE 1 END, id DESC LIMIT 1",
                          "SELECT mode FROM flags WHERE card IN (SELECT id FROM cards WHERE node = "
                          "?) ORDER BY last_at DESC LIMIT 1"}) {
    if (mode.empty()) mode = ledger.text(sql, {node});
  }
  return mode.empty() ? "fleet-service" : mode;
}

std::vector<std::pair<Time, std::int64_t>> nodes_out_over_time(Database& ledger) {
  std::int64_t count = 0;
  return ledger.rows(
      fmt::format("SELECT at, CASE WHEN outcome IN {0} THEN 1 ELSE -1 END FROM journal WHERE kind "
                  "= 'node' AND (outcome IN {0}) <> (was IN {0}) ORDER BY at, id",
                  kOutStates),
      {}, [&](Row& row) { return std::pair{row.number(), count += row.number()}; });
}

}  // namespace sdcwatch::fleet
