#pragma once

// A simulated fleet: jobs come and go, cards go bad, and software misbehaves. The real ledger and
// policy see only its reports. docs/figures.md lists the assumptions.

#include <list>
#include <random>
#include <site/fleet/ledger/repairs.hpp>

namespace bench {

using namespace sdcwatch::fleet;

inline constexpr Time kMinute = 60'000;
inline constexpr Time kTick = 10'000;
inline constexpr Time kYear = 365 * kDay;
inline constexpr int kCardsPerNode = 8;

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  double uniform() { return std::uniform_real_distribution<>()(engine_); }
  bool chance(double of) { return uniform() < of; }
  int below(std::int64_t limit) { return static_cast<int>(uniform() * static_cast<double>(limit)); }
  Time wait(Time mean) {
    return static_cast<Time>(-std::log(1 - uniform()) * static_cast<double>(mean));
  }
  /// How often something happens in a tick, if each of `subjects` does it once in `mean`.
  int count(double subjects, Time mean) {
    const double expected = subjects * kTick / static_cast<double>(mean);
    return expected > 0 ? std::poisson_distribution<>(expected)(engine_) : 0;
  }

 private:
  std::mt19937_64 engine_;
};

/// Which job has which node. A slot is a place for a card, numbered across the fleet.
class Cluster {
 public:
  struct Job {
    AttemptReport report;
    std::vector<int> nodes;
    Time ends = 0;
    bool is_noisy = false;
    bool is_reported = true;
  };

  Cluster(int nodes, Database& ledger, Random& random)
      : ledger_(ledger),
        random_(random),
        jobs_by_node_(nodes),
        is_closed_(nodes),
        generations_(static_cast<std::size_t>(nodes) * kCardsPerNode) {}

  [[nodiscard]] int slots() const { return static_cast<int>(generations_.size()); }
  [[nodiscard]] std::string card_at(int slot) const {
    return fmt::format("GPU-{:08x}-0000-4000-8000-{:012x}", slot, generations_[slot]);
  }
  static int slot_of(const std::string& card) { return std::stoi(card.substr(4, 8), nullptr, 16); }
  static int node_of(const std::string& name) { return std::stoi(name.substr(4)); }
  [[nodiscard]] Job* job_at(int slot) const { return jobs_by_node_[slot / kCardsPerNode]; }
  [[nodiscard]] Time exposure() const { return exposure_; }

  void replace_card(int slot) { ++generations_[slot]; }
  void set_closed(int node, bool is_closed) { is_closed_[node] = is_closed; }

  /// Ends the jobs that are due, and fills the free nodes.
  void schedule(Time now, const std::string& software) {
    for (auto job = jobs_.begin(); job != jobs_.end();) {
      if (job->ends > now) {
        ++job;
        continue;
      }
      send(*job, now);
      exposure_ += job->report.ranks * (now - job->report.runs[0].started);
      for (const int node : job->nodes) jobs_by_node_[node] = nullptr;
      const Job ended = std::move(*job);
      job = jobs_.erase(job);
      if (random_.chance(0.5)) start(ended.nodes.size(), &ended, now, software);
    }
    while (start(std::size_t{1} << random_.below(9), nullptr, now, software)) {
    }
  }

  /// Nothing happens to a card that is idle.
  void report_finding(int slot, Strength strength, Time now) {
    Job* job = job_at(slot);
    if (job == nullptr) return;
    const auto location = std::ranges::find(job->nodes, slot / kCardsPerNode) - job->nodes.begin();
    const auto rank = static_cast<std::size_t>(location * kCardsPerNode + slot % kCardsPerNode);
    std::vector<AttemptReport::Finding>& findings = job->report.findings;
    auto finding = std::ranges::find_if(
        findings, [&](const auto& each) { return each.run == rank && each.strength == strength; });
    if (finding == findings.end()) {
      finding = findings.insert(finding, {rank, fmt::format("{:016x}", ++serial_),
                                          job->report.runs[rank].card, strength, true, 0, 1, now});
    }
    ++finding->events;
    finding->last_at = now;
    job->is_reported = false;
  }

  void report(Time now) {
    for (Job& job : jobs_) {
      if (!job.is_reported) send(job, now);
    }
  }

 private:
  bool start(std::size_t size, const Job* earlier, Time now, const std::string& software) {
    std::vector<int> nodes;
    for (int node = 0; node < std::ssize(jobs_by_node_); ++node) {
      if (jobs_by_node_[node] == nullptr && !is_closed_[node]) nodes.push_back(node);
    }
    if (nodes.size() < size) return false;
    for (std::size_t i = 0; i < size; ++i)
      std::swap(nodes[i], nodes[i + random_.below(static_cast<std::int64_t>(nodes.size() - i))]);
    nodes.resize(size);
    std::ranges::sort(nodes);
    const std::string id = std::to_string(++serial_);
    Job& job =
        jobs_.emplace_back(Job{{id, earlier != nullptr ? earlier->report.family : id},
                               nodes,
                               now + kHour + random_.wait(2 * kDay),
                               earlier != nullptr ? earlier->is_noisy : random_.chance(0.1)});
    for (const int node : nodes) {
      jobs_by_node_[node] = &job;
      for (int i = 0; i < kCardsPerNode; ++i) {
        job.report.runs.push_back({fmt::format("{:016x}", ++serial_),
                                   card_at(node * kCardsPerNode + i), fmt::format("node{}", node),
                                   software, std::ssize(job.report.runs), now, now});
      }
    }
    job.report.ranks = std::ssize(job.report.runs);
    job.is_reported = false;
    // Rank 0 of a noisy job has work of its own, and looks odd each time.
    if (job.is_noisy) report_finding(nodes[0] * kCardsPerNode, Strength::kSuspicion, now);
    return true;
  }

  void send(Job& job, Time now) {
    for (AttemptReport::Run& run : job.report.runs) run.ended = now;
    ++job.report.extent;
    store_report(ledger_, job.report);
    job.is_reported = true;
  }

  Database& ledger_;
  Random& random_;
  std::list<Job> jobs_;
  std::vector<Job*> jobs_by_node_;
  std::vector<bool> is_closed_;
  std::vector<int> generations_;
  std::int64_t serial_ = 0;
  Time exposure_ = 0;
};

}  // namespace bench
