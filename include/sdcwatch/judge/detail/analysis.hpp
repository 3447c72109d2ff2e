#pragma once

// Judges the job in a folder: one attempt after another, and then all of them together.

#include <sdcwatch/judge/detail/file_judge.hpp>
#include <sdcwatch/judge/detail/lineage/family.hpp>
#include <sdcwatch/judge/detail/verdict/diagnoses.hpp>

namespace sdcwatch::detail {

/// Runs a judge on each attempt of a job. To follow a live job, call `refresh` and `advance` in
/// turn. Then, or at once, call `finish`.
///
/// The job's last attempt is taken to be *live*. So is an earlier one whose log is seen to grow, as
/// that of a launch beside it does.
class Analysis {
 public:
  /// A finding so far. `logs` is valid until the next `refresh` or `choose`.
  struct LiveFinding {
    Finding finding;
    const Attempt* logs;
    bool is_live;
  };

  Analysis(const std::filesystem::path& path, std::string job, unsigned threads)
      : folder_(path, job), job_(std::move(job)), workers_(threads) {}

  /// Turns to another job of the folder. What has been judged is kept.
  void choose(std::string job) {
    job_ = std::move(job);
    regroup();
  }

  /// Lists the folder, and returns true if a new log of the job has appeared. Its attempt is then
  /// judged again from the start.
  bool refresh() {
    const bool has_changed = folder_.refresh() && regroup();
    for (const std::size_t index : own_) {
      State& state = states_[index];
      if (state.verdict && state.bytes != bytes_of(attempts_[index])) state = {.has_grown = true};
    }
    return has_changed;
  }

  /// Runs one more round of each attempt that is due, and returns false if there is none yet.
  bool advance() {
    bool has_moved = false;
    for (const std::size_t index : own_) {
      if (states_[index].verdict) continue;
      if (is_live(index)) {
        has_moved = judge_of(index).advance(true) || has_moved;
        continue;
      }
      if (!judge_of(index).advance(false)) verdict_of(index);
      return true;  // One at a time, to save memory.
    }
    return has_moved;
  }

  /// Stores the judgements on the live attempts. Returns why that has failed, or nothing.
  std::string store() {
    std::string trouble;
    for (State& state : states_) {
      if (!state.judge) continue;
      state.judge->store();
      if (trouble.empty()) trouble = state.judge->trouble();
    }
    return trouble;
  }

  [[nodiscard]] bool is_held_up() const {
    return std::ranges::any_of(states_, [](const State& state) {
      return state.judge && state.judge->judge().is_held_up();
    });
  }

  void stop_waiting() {
    for (State& state : states_) {
      if (state.judge) state.judge->judge().stop_waiting();
    }
  }

  /// Whether every rank of the last attempt has a log.
  [[nodiscard]] bool has_all_ranks() const noexcept {
    return !own_.empty() && detail::has_all_ranks(attempts_[own_.back()]);
  }

  /// Whether every live log found so far has been closed and read.
  [[nodiscard]] bool all_ended() const {
    return !own_.empty() && std::ranges::all_of(own_, [&](std::size_t index) {
      const State& state = states_[index];
      return state.verdict || (state.judge && is_live(index) && state.judge->judge().all_ended());
    });
  }

  /// The findings so far, of all attempts.
  [[nodiscard]] std::vector<LiveFinding> findings() {
    std::vector<LiveFinding> all;
    for (std::size_t number = 0; number < own_.size(); ++number) {
      const State& state = states_[own_[number]];
      if (!state.verdict && !state.judge) continue;
      for (Finding finding : state.verdict ? state.verdict->findings : state.judge->findings()) {
        finding.attempt = static_cast<int>(number);
        all.push_back({std::move(finding), &attempts_[own_[number]], is_live(own_[number])});
      }
    }
    return all;
  }

  /// The job's last attempt. Null until it has one.
  [[nodiscard]] const Attempt* latest() const noexcept {
    return own_.empty() ? nullptr : &attempts_[own_.back()];
  }

  /// The attempt, of any job, whose rank 0 has this run id. Null if its log has not been found.
  [[nodiscard]] const Attempt* attempt_of(std::uint64_t run) const noexcept {
    const auto found = std::ranges::find(attempts_, run,
                                         [](const Attempt& logs) { return logs[0]->identity.run; });
    return found != attempts_.end() ? &*found : nullptr;
  }

  /// Where the weights of an attempt came from. It judges only the attempts that bear on that.
  AttemptStart start_of(const Attempt& logs) {
    Snapshots snapshots;
    snapshots[index_of(logs)];
    Origins origins = make_origins(&snapshots);
    const JudgedJob job = JobBuilder(origins, {index_of(logs)}, false).build();
    return job.starts[static_cast<std::size_t>(std::ranges::find(job.attempts, logs) -
                                               job.attempts.begin())];
  }

  /// The findings of the earlier attempts that have used one of this one's devices. Another job's
  /// count only if a judge has followed it, since the folder may be a whole site's.
  std::vector<Finding> findings_before(const Attempt& logs) {
    std::set<std::string> devices;
    for (const auto& log : logs) devices.insert(device_of(log->identity));
    const auto is_shared = [&](const auto& log) {
      return devices.contains(device_of(log->identity));
    };
    Snapshots snapshots;
    const Origins origins = make_origins(&snapshots);
    std::vector<Finding> all;
    for (std::size_t index = 0, end = index_of(logs); index < end; ++index) {
      if (std::ranges::none_of(attempts_[index], is_shared)) continue;
      const bool is_judged = states_[index].verdict || states_[index].judge;
      const auto stored = is_judged ? std::nullopt : Judgements(attempts_[index]).stored_findings();
      AttemptVerdict verdict;
      if (!stored && (is_judged || is_same_job(origins.who(index), logs[0]->identity))) {
        verdict = origins.verdict(index);
      } else {
        verdict.findings = stored.value_or(std::vector<Finding>());
        add_diagnoses(verdict, attempts_[index], folder_.diagnoses());
      }
      std::ranges::move(verdict.findings, std::back_inserter(all));
    }
    return all;
  }

  /// The job as it would be judged if its live attempts ended at the steps judged so far.
  JudgedJob so_far() {
    Snapshots snapshots;
    return build(make_origins(&snapshots));
  }

  /// Judges all that is left, and calls `on_step` after each round. Throws `EvidenceError` if the
  /// folder does not hold exactly one job.
  JudgedJob finish(std::function<void(Step)> on_step = {}) {
    on_step_ = std::move(on_step);
    return build(make_origins());
  }

 private:
  /// The verdicts so far on live attempts, by index.
  using Snapshots = std::map<std::size_t, AttemptVerdict>;

  [[nodiscard]] std::size_t index_of(const Attempt& logs) const {
    return static_cast<std::size_t>(std::ranges::find(attempts_, logs) - attempts_.begin());
  }

  JudgedJob build(Origins origins) {
    if (own_.empty() || job_.empty()) folder_.require_job();
    if (own_.empty()) throw EvidenceError(fmt::format("the log of job '{}' is gone", job_));
    JudgedJob job = JobBuilder(origins, own_, job_.empty()).build();
    job.diagnoses = folder_.diagnoses();
    if (const std::set<std::string>& files = folder_.unreadable(); !files.empty()) {
      const std::string more =
          files.size() > 1 ? fmt::format(" (and {} more)", files.size() - 1) : "";
      job.verdict.gaps.push_back(
          {"unreadable_file", {}, {}, {}, job.verdict.attempts - 1, *files.begin() + more});
    }
    return job;
  }

  /// How far an attempt is: it has a judge, then a verdict.
  struct State {
    std::unique_ptr<FileJudge> judge{};
    std::optional<AttemptVerdict> verdict{};
    std::uintmax_t bytes = 0;  ///< Of its first log, before the verdict.
    bool has_diagnoses = false;
    bool has_grown = false;
  };

  static std::uintmax_t bytes_of(const Attempt& attempt) {
    const auto& [number, path] = *attempt[0]->segments.rbegin();
    std::error_code ignored;
    return mix(number, file_size(path, ignored));
  }

  [[nodiscard]] bool is_live(std::size_t index) const {
    return index == own_.back() || states_[index].has_grown;
  }

  /// With `snapshots`, live attempts are not judged to their end.
  Origins make_origins(Snapshots* snapshots = nullptr) {
    return {
        attempts_,
        [this, snapshots](std::size_t index) -> const AttemptVerdict& {
          if (snapshots != nullptr && snapshots->contains(index)) return snapshots->at(index);
          if (snapshots != nullptr && !own_.empty() && is_live(index) && !states_[index].verdict) {
            judge_of(index);
            AttemptVerdict& so_far = (*snapshots)[index] = states_[index].judge->as_if_closed();
            add_diagnoses(so_far, attempts_[index], folder_.diagnoses());
            return so_far;
          }
          AttemptVerdict& verdict = verdict_of(index);
          if (!std::exchange(states_[index].has_diagnoses, true))
            add_diagnoses(verdict, attempts_[index], folder_.diagnoses());
          return verdict;
        },
        folder_.decisions()};
  }

  /// Sorts the logs into attempts anew, and returns whether the job's have changed.
  bool regroup() {
    const auto own_attempts = [this] {
      std::vector<Attempt> list;
      list.reserve(own_.size());
      for (const std::size_t index : own_) list.push_back(attempts_[index]);
      return list;
    };
    const std::vector<Attempt> before = own_attempts();
    std::map<Attempt, State> known;
    for (std::size_t i = 0; i < attempts_.size(); ++i) known[attempts_[i]] = std::move(states_[i]);
    attempts_ = folder_.all_attempts();
    states_.clear();
    own_.clear();
    for (const Attempt& attempt : attempts_) {
      if (is_of_job(attempt, job_)) own_.push_back(states_.size());
      states_.push_back(std::move(known[attempt]));
    }
    if (job_.empty()) choose_job();
    return own_attempts() != before;
  }

  /// Jobs that resume one another are one. Of several that have no name, the newest is meant.
  void choose_job() {
    Origins origins = make_origins();
    own_ = newest_family(origins);
    const auto is_unnamed = [](const Attempt& attempt) { return is_of_job(attempt, kUnnamedJob); };
    if (own_.size() != attempts_.size() && !std::ranges::all_of(attempts_, is_unnamed))
      throw folder_.several_jobs();
  }

  Judge& judge_of(std::size_t index) {
    std::unique_ptr<FileJudge>& judge = states_[index].judge;
    if (!judge) judge = std::make_unique<FileJudge>(attempts_[index], workers_);
    return judge->judge();
  }

  /// Judges an attempt to the present end of its logs, unless that has been done.
  AttemptVerdict& verdict_of(std::size_t index) {
    State& state = states_[index];
    if (state.verdict) return *state.verdict;
    state.bytes = bytes_of(attempts_[index]);
    Judge& judge = judge_of(index);
    while (on_step_ && judge.advance(false)) on_step_(judge.step());
    return state.verdict.emplace(std::exchange(state.judge, nullptr)->finish());
  }

  EvidenceFolder folder_;
  std::string job_;
  Workers workers_;
  std::function<void(Step)> on_step_;
  std::vector<Attempt> attempts_;  ///< Of all jobs in the folder.
  std::vector<State> states_;      ///< One for each of those.
  std::vector<std::size_t> own_;   ///< The job's among them.
};

}  // namespace sdcwatch::detail
