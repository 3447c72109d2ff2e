#pragma once

// The queue of replays, diagnostics and remedies. A finished task keeps its row, with `due_at` 0,
// so that the policy does not queue it again.

#include "journal.hpp"

namespace sdcwatch::fleet {

/// The remedies, or else the other tasks, that are due at `now`. The longest overdue is first.
inline std::vector<Task> load_due_tasks(Database& ledger, bool remedies, Time now) {
  return ledger.rows(
      fmt::format("SELECT id, kind, card, node, run, attempts, stage, due_at FROM tasks WHERE kind "
                  "{} 'remedy' AND due_at BETWEEN 1 AND ? ORDER BY due_at",
                  remedies ? "=" : "<>"),
      {now}, [](Row& row) {
        return Task{row.text(), row.text(),   row.text(), row.text(),
                    row.text(), row.number(), row.text(), row.number()};
      });
}

/// Stores the task's stage, attempts and `due_at`. In the same
/// transaction it appends `entry`, if there is one, dated `now`.
inline void update_task(Database& ledger, const Task& task,
                        const std::optional<JournalEntry>& entry = {}, Time now = 0) {
  ledger.transact(Database::Access::kWrite, [&] {
    ledger.run("UPDATE tasks SET stage = ?, attempts = ?, due_at = ? WHERE id = ?",
               {task.stage, task.attempts, task.due_at, task.key});
    if (entry) append_entry(ledger, *entry, now);
  });
}

/// The keys of the replays that have ended without saying anything of their cards, or that could
/// not run in four tries. At the default interval, the fifth begins after about an hour.
inline std::set<std::string> load_fruitless_replays(Database& ledger) {
  std::set<std::string> keys;
  ledger.run(
      "SELECT id FROM tasks WHERE kind = 'replay' AND stage NOT IN ('not_reproduced', "
      "'data_or_software') AND (due_at = 0 OR attempts > 4)",
      {}, [&](Row& row) { keys.insert(row.text()); });
  return keys;
}

/// How many tasks of a kind have not ended. The default counts all kinds.
inline std::int64_t count_queued_tasks(Database& ledger, const std::string& kind = "%") {
  return ledger.number("SELECT COUNT(*) FROM tasks WHERE due_at > 0 AND kind LIKE ?", {kind});
}

/// Whether an ECC remedy on the node has yet to reset its card.
inline bool has_pending_reset(Database& ledger, const std::string& node) {
  return ledger.number(
             "SELECT COUNT(*) FROM tasks WHERE kind = 'remedy' AND run = 'ecc' AND node = ? AND "
             "due_at > 0 AND stage <> 'test'",
             {node}) != 0;
}

}  // namespace sdcwatch::fleet
