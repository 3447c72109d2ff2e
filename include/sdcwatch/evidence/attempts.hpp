#pragma once

// Sorts the logs of a folder into attempts: the ranks that ran together, from one start of a job.

#include <filesystem>
#include <map>
#include <memory>
#include <sdcwatch/evidence/entry.hpp>
#include <unordered_map>
#include <vector>

namespace sdcwatch::detail {

/// The files that one monitor wrote.
struct RunLog {
  Identity identity;
  std::map<std::uint64_t, std::filesystem::path> segments;
  std::filesystem::path journal{};  ///< Empty if there is none.
};

using Attempt = std::vector<std::shared_ptr<const RunLog>>;

/// Splits runs, sorted by start time, so that no rank appears twice in an attempt. Between two runs
/// of one rank, the restart is taken to be the longest pause between any two starts.
inline std::vector<Attempt> split_at_restarts(const Attempt& runs) {
  const auto pause_before = [&](std::size_t i) {
    return runs[i]->identity.started_ns - runs[i - 1]->identity.started_ns;
  };
  const auto run_at = [&](std::size_t i) { return runs.begin() + static_cast<std::ptrdiff_t>(i); };
  std::vector<Attempt> attempts;
  std::unordered_map<std::uint32_t, std::size_t> last_of_rank;
  std::size_t begin = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const auto [last, is_new] = last_of_rank.try_emplace(runs[i]->identity.rank, i);
    if (!is_new && last->second >= begin) {
      std::size_t cut = i;
      for (std::size_t k = last->second + 1; k < i; ++k) {
        if (pause_before(k) > pause_before(cut)) cut = k;
      }
      attempts.emplace_back(run_at(begin), run_at(cut));
      begin = cut;
    }
    last->second = i;
  }
  attempts.emplace_back(run_at(begin), runs.end());
  return attempts;
}

/// Splits runs by `key(identity)`, and then at restarts.
template <class Key>
std::vector<Attempt> split_by(const Attempt& runs, Key&& key) {
  std::map<std::uint64_t, Attempt> groups;
  for (const auto& run : runs) groups[key(run->identity)].push_back(run);
  std::vector<Attempt> attempts;
  for (const auto& group : groups)
    std::ranges::move(split_at_restarts(group.second), std::back_inserter(attempts));
  return attempts;
}

inline bool has_all_ranks(const Attempt& attempt) noexcept {
  return attempt.size() == attempt[0]->identity.world_size;
}

/// Splits runs of one job and size, sorted by start time. Launches that start at the same time, as
/// the replica groups of a fault-tolerant job do, cannot be told apart by time.
inline std::vector<Attempt> split_launches(const Attempt& runs) {
  const auto has_token = [](const auto& run) { return run->identity.launch != 0; };
  std::vector<Attempt> by_time = split_at_restarts(runs);
  if (by_time.size() == 1 && (has_all_ranks(runs) || !std::ranges::all_of(runs, has_token)))
    return by_time;
  // A rank that could not be watched has no token. It goes with its neighbour in time.
  if (std::ranges::any_of(runs, has_token)) {
    std::map<std::uint64_t, std::uint64_t> tokens;
    for (const Attempt& attempt : by_time) {
      const auto neighbour = std::ranges::find_if(attempt, has_token);
      const std::uint64_t shared = neighbour != attempt.end() ? (*neighbour)->identity.launch : 0;
      for (const auto& run : attempt)
        tokens[run->identity.run] = has_token(run) ? run->identity.launch : shared;
    }
    return split_by(runs, [&](const Identity& who) { return tokens[who.run]; });
  }

  const auto start = [](const auto& run) { return run->identity.started_ns; };
  bool is_clear = std::ranges::all_of(by_time, has_all_ranks);
  for (std::size_t i = 1; is_clear && i < by_time.size(); ++i) {
    const std::uint64_t pause = start(by_time[i].front()) - start(by_time[i - 1].back());
    for (const Attempt* side : {&by_time[i - 1], &by_time[i]})
      is_clear = is_clear && pause > 4 * (start(side->back()) - start(side->front()));
  }
  if (is_clear) return by_time;
  // Each launch may be one process, the children of one, or have a node to itself.
  using Key = std::uint64_t (*)(const Identity&);
  constexpr Key kKeys[] = {[](const Identity& who) -> std::uint64_t { return who.process; },
                           [](const Identity& who) -> std::uint64_t { return who.parent_process; },
                           [](const Identity& who) { return hash_text(who.node_id); }};
  for (const Key key : kKeys) {
    const auto is_like_first = [&](const auto& run) {
      return key(run->identity) == key(runs[0]->identity);
    };
    std::vector<Attempt> local = split_by(runs, key);
    if (!std::ranges::all_of(runs, is_like_first) && std::ranges::all_of(local, has_all_ranks))
      return local;
  }
  return by_time;
}

/// The attempts of all jobs, the oldest first, each sorted by rank.
inline std::vector<Attempt> sort_into_attempts(const Attempt& all_runs) {
  std::map<std::tuple<std::string_view, std::uint64_t, std::uint32_t>, Attempt> alike;
  for (const auto& run : all_runs) {
    const Identity& who = run->identity;
    alike[{who.job_id, who.attempt, who.world_size}].push_back(run);
  }
  const auto start = [](const auto& run) { return run->identity.started_ns; };
  std::vector<Attempt> attempts;
  for (auto& group : alike) {
    std::ranges::stable_sort(group.second, {}, start);
    std::ranges::move(split_launches(group.second), std::back_inserter(attempts));
  }
  std::ranges::stable_sort(attempts, {}, [&](const Attempt& each) { return start(each[0]); });
  for (Attempt& attempt : attempts)
    std::ranges::sort(attempt, {}, [](const auto& run) { return run->identity.rank; });
  return attempts;
}

/// Whether `job`, as a user gives it, names the attempt's job.
inline bool is_of_job(const Attempt& attempt, std::string_view job) {
  return attempt[0]->identity.job_id == job || attempt[0]->identity.job_key() == job;
}

}  // namespace sdcwatch::detail
