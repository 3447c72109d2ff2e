#pragma once

// Random histories of a job: attempts that save, fail, are killed, and resume from any file. Real
// monitors write the evidence. The history keeps the truth about each file, which they never see.

#include <map>

#include "job.hpp"
#include "onsets.hpp"

namespace test {

/// A monitor that is told the outcomes of its checks, so that a step takes microseconds.
class CheckedMonitor : public sdcwatch::Monitor {
 public:
  using Monitor::Monitor;

  void check(std::uint64_t step, int checks, int failed) {
    using namespace sdcwatch::detail;
    for (int i = 0; i < checks; ++i) {
      const CheckOutcome outcome = i < failed ? CheckOutcome::kTransient : CheckOutcome::kAgreed;
      recorder_->shared().check_log.add(
          CheckEntry{.step = step, .signature = 1, .op_key = 2, .outcome = outcome});
    }
    const auto count = static_cast<std::uint64_t>(checks);
    recorder_->shared().check_log.add(VerifyStats{step, false, 100 * count, 0, count, count});
  }
};

class JobHistory {
 public:
  /// What has gone into some weights.
  struct Truth {
    bool has_damaged_replica = false;
    bool has_caught_fault =
        false;  ///< They have steps from after the onset of one that a check saw.
    bool has_unjudged_steps = false;
  };

  std::map<std::string, Truth> files;
  std::vector<std::string> jobs;  ///< Of the attempts, in order.
  std::string last_file;
  std::string story;

  JobHistory(std::uint64_t seed, bool is_healthy) : random_(seed), is_healthy_(is_healthy) {
    for (int attempts = 2 + draw(3); attempts > 0; --attempts) run_attempt();
  }

  [[nodiscard]] std::filesystem::path evidence() const { return folder_.path / "evidence"; }

 private:
  static constexpr int kChecksPerStep = 16;
  static constexpr int kTensors = 3;

  struct State {
    Values weights;
    int step = 0;
  };

  int draw(int bound) { return static_cast<int>(random_() % static_cast<unsigned>(bound)); }
  bool one_in(int odds) { return draw(odds) == 0; }

  static std::vector<sdcwatch::Summary> scans_of(const Values& weights) {
    std::vector<sdcwatch::Summary> scans;
    scans.reserve(kTensors);
    for (int i = 0; i < kTensors; ++i) scans.push_back(sdcwatch::scan(tensor(weights, i)));
    return scans;
  }
  static std::span<const float> tensor(const Values& weights, int index) {
    return std::span(weights).subspan(8 * static_cast<std::size_t>(index), 8);
  }

  /// Takes any file, perhaps by way of a copy or a cast. Returns the path, if the job is to tell
  /// it.
  std::filesystem::path resume(State& state, Truth& truth) {
    auto chosen = std::next(saved_.begin(), draw(static_cast<int>(saved_.size())));
    if (one_in(2)) chosen = saved_.find(last_file);
    state = chosen->second;
    truth = files.at(chosen->first);
    story += " from " + chosen->first;
    std::filesystem::path path = folder_.path / chosen->first;
    if (one_in(3)) {
      const std::filesystem::path copy = folder_.path / ("copy" + std::to_string(jobs.size()));
      copy_file(std::exchange(path, copy), copy);
      story += " copied";
    }
    if (!one_in(3)) return one_in(2) ? path : "";
    for (float& weight : state.weights) weight *= 2;
    story += " cast";
    return path;
  }

  void run_attempt() {
    jobs.push_back(jobs.empty() || one_in(2) ? "job" + std::to_string(jobs.size()) : jobs.back());
    story += "\n" + jobs.back();
    State state{normal_values(std::size_t{8} * kTensors, random_())};
    Truth truth;
    const std::filesystem::path loaded = saved_.empty() ? "" : resume(state, truth);

    const bool is_capped = one_in(4);
    const bool is_followed = is_healthy_ || one_in(2);
    const bool is_killed = one_in(3);
    const int ranks = 2 + draw(3);
    const int first = one_in(2) ? state.step : 0;
    const int steps = is_capped ? 400 : 20 + draw(100);
    const int damaged_at = !is_healthy_ && one_in(3) ? draw(steps) : -1;
    const int onset = !is_healthy_ && one_in(3) ? draw(steps) : steps;
    const FaultRate rate{static_cast<FaultRate::Shape>(draw(3)), one_in(2) ? 0.01 : 0.1};
    const auto faulty = static_cast<std::size_t>(draw(ranks));
    story += fmt::format(
        ": {} ranks, {} steps from {}, capped {}, followed {}, killed {}, rank {} damaged at {} "
        "and wrong from {}",
        ranks, steps, first, is_capped, is_followed, is_killed, faulty, damaged_at, onset);

    std::vector<std::unique_ptr<CheckedMonitor>> monitors;
    std::vector<Values> weights(static_cast<std::size_t>(ranks), state.weights);
    for (int rank = 0; rank < ranks; ++rank) {
      sdcwatch::Config config{
          .out = evidence(), .rank = rank, .world_size = ranks, .job_id = jobs.back()};
      config.device_id = fmt::format("GPU-{}-{}", jobs.size(), rank);
      config.first_step = static_cast<std::uint64_t>(first);
      config.ring_records = 1 << 10;
      config.launch = jobs.size();
      if (is_capped) config.max_log_bytes = 64 << 10;
      monitors.emplace_back(std::make_unique<CheckedMonitor>(config))
          ->record_start(scans_of(state.weights), loaded);
    }

    std::vector<std::pair<std::string, int>> own_files;
    bool is_caught = false;
    for (int step = 0, save_at = 5 + draw(30); step < steps; ++step) {
      const float update = std::uniform_real_distribution<float>(-0x1p-20F, 0x1p-20F)(random_);
      const int failed = step < onset ? 0
                                      : std::binomial_distribution<int>(
                                            kChecksPerStep, rate.at(step - onset))(random_);
      is_caught = is_caught || failed != 0;
      for (std::size_t rank = 0; rank < weights.size(); ++rank) {
        for (float& weight : weights[rank]) weight += 1024 * update;
        monitors[rank]->check(static_cast<std::uint64_t>(first) + step, kChecksPerStep,
                              rank == faulty ? failed : 0);
        for (int i = 0; i < kTensors; ++i)
          monitors[rank]->record(std::to_string(i), tensor(weights[rank], i),
                                 sdcwatch::Role::kReplica);
        monitors[rank]->step();
      }
      // A copy that is damaged at rest spoils what its rank saves, and every rank's next gradient.
      if (step == damaged_at)
        flip_bit(&weights[faulty][static_cast<std::size_t>(draw(8 * kTensors))], 22);
      if (step == damaged_at && one_in(2)) save_at = step;
      if (damaged_at >= 0 && step >= damaged_at + (faulty == 0 ? 0 : 1))
        truth.has_damaged_replica = true;
      if (step != save_at && step != steps - 1) continue;

      save_at = step + 5 + draw(30);
      last_file = fmt::format("file{}-{}", jobs.size(), step + 1);
      write_file(folder_.path / last_file, last_file);
      saved_[last_file] = {weights[0], state.step + step + 1};
      files[last_file] = truth;
      own_files.emplace_back(last_file, step);
      monitors[0]->record_checkpoint(folder_.path / last_file, scans_of(weights[0]));
      // The other ranks may know nothing of the save. In any case they wait for it.
      const bool do_peers_vouch = one_in(2);
      for (std::size_t rank = 1; rank < weights.size(); ++rank)
        monitors[rank]->record_checkpoint(
            "", do_peers_vouch ? scans_of(weights[rank]) : std::vector<sdcwatch::Summary>());
      if (is_capped && is_followed) judge(evidence(), jobs.back());
    }
    for (const auto& [name, step] : own_files) {
      Truth& own = files[name];
      own.has_caught_fault = own.has_caught_fault || (is_caught && step >= onset);
      own.has_unjudged_steps = own.has_unjudged_steps || (is_capped && !is_followed);
    }
    if (is_killed)
      copy(evidence(), folder_.path / "killed", std::filesystem::copy_options::recursive);
    monitors.clear();
    if (!is_killed) return;
    remove_all(evidence());
    rename(folder_.path / "killed", evidence());
  }

  TempFolder folder_;
  std::mt19937_64 random_;
  bool is_healthy_;
  std::map<std::string, State> saved_;
};

}  // namespace test
