// Usage: bench_fleet_year [YEARS [usual|no-replays|many-strays|many-bad|creeping [NODES [LEDGER]]]]
// The policy over simulated years, beside one that takes a node out at its first finding.

#include <fmt/ranges.h>
#include <unistd.h>

#include <filesystem>
#include <optional>
#include <site/fleet/clock.hpp>
#include <utility>

#include "fleet_model.hpp"
#include "timing.hpp"

namespace bench {
namespace {

struct Storm {
  Time begins;
  Time lasts;
  Strength strength;
  Time once_in;  ///< For each card.
  bool has_version;
};

constexpr Storm kStorms[] = {{60 * kDay, 2 * kDay, Strength::kProof, 200 * kHour, true},
                             {170 * kDay, 12 * kHour, Strength::kProof, 200 * kHour, false},
                             {300 * kDay, 3 * kDay, Strength::kSuspicion, 200 * kHour, false}};

struct Defect {
  int slot = 0;
  Time onset = 0;
  Time once_in = 0;
  Strength shows_as = Strength::kProof;
  Time first_finding = 0;
  Time removed = 0;
  /// In `many-bad`, its errors and replays do not depend on the fleet's other random events. So two
  /// policies meet the same faults, and can be compared.
  std::optional<Random> errors{}, replays{};
};

struct Tally {
  double card_years = 0;
  std::vector<Defect> defects;
  std::int64_t false_quarantines = 0;
  std::int64_t false_derates = 0;
  std::int64_t wrong_in_storms = 0;
  std::int64_t right_in_storms = 0;
  std::int64_t trips_without_storm = 0;
  std::int64_t healthy_suspected = 0;
  std::int64_t healthy_with_proofs = 0;
};

class Year {
 public:
  Year(std::uint64_t seed, std::string variant, int nodes, const std::string& location,
       Tally& tally)
      : variant_(std::move(variant)),
        ledger_(open_ledger(location, true)),
        random_(seed),
        cluster_(nodes, *ledger_, random_),
        tally_(tally) {
    rules_.can_replay = variant_ != "no-replays";
    if (location.find("://") == std::string::npos) {
      ledger_->run("PRAGMA synchronous = OFF");
      ledger_->run("PRAGMA journal_mode = MEMORY");
    }
    const bool has_many_bad = variant_ == "many-bad";
    for (int i = 0; i < (has_many_bad ? 6 : (cluster_.slots() + 500) / 1000); ++i) {
      defects_.push_back({random_.below(cluster_.slots()), start_ + random_.below(330) * kDay,
                          static_cast<Time>(kHour * std::pow(720, random_.uniform())),
                          random_.chance(0.25) ? Strength::kSuspicion : Strength::kProof});
      if (!has_many_bad) continue;
      defects_.back().errors.emplace(1000 * seed + i);
      defects_.back().replays.emplace(1000 * seed + 500 + i);
    }
  }

  void run() {
    for (; now_ < start_ + kYear; now_ += kTick) {
      const Time age = now_ - start_;
      const auto* storm = std::ranges::find_if(kStorms, [&](const Storm& each) {
        return age >= each.begins && age < each.begins + each.lasts;
      });
      if (age % (10 * kMinute) == 0) {
        const bool is_bad = storm != std::end(kStorms) && storm->has_version;
        cluster_.schedule(
            now_, is_bad ? kBadVersion : fmt::format("v{}", (age + 9 * kDay) / (30 * kDay)));
      }
      simulate_faults();
      if (storm != std::end(kStorms)) simulate_storm(*storm);
      while (!later_.empty() && later_.begin()->first <= now_)
        later_.extract(later_.begin()).mapped()();
      // The service passes every tick. Passes that cannot change much are left out, for speed.
      if (std::exchange(is_pass_due_, false) || age % (6 * kHour) == 0) pass();
    }
    cluster_.schedule(now_, "last");
    pass();
    tally_.card_years += static_cast<double>(cluster_.exposure()) / kYear;
    tally_.defects.insert(tally_.defects.end(), defects_.begin(), defects_.end());
    tally_.healthy_suspected += std::ssize(suspected_);
    tally_.healthy_with_proofs += std::ssize(proven_);
  }

 private:
  static constexpr const char* kBadVersion = "bad";

  Defect* defect_at(int slot) {
    const auto found = std::ranges::find_if(defects_, [&](const Defect& defect) {
      return defect.slot == slot && defect.onset <= now_ && defect.removed == 0;
    });
    return found != defects_.end() ? &*found : nullptr;
  }

  void report_finding(int slot, Strength strength) {
    if (cluster_.job_at(slot) == nullptr) return;
    cluster_.report_finding(slot, strength, now_);
    const bool is_bad = defect_at(slot) != nullptr;
    if (!is_bad) suspected_.insert(slot);
    if (!is_bad && strength == Strength::kProof) proven_.insert(slot);
    is_pass_due_ = is_pass_due_ || (!is_tripped_ && (is_bad || strength != Strength::kSuspicion));
  }

  void simulate_faults() {
    const int slots = cluster_.slots();
    for (int i = random_.count(slots, 100 * kDay); i > 0; --i) {
      const int slot = random_.below(slots);
      const Cluster::Job* job = cluster_.job_at(slot);
      if (job != nullptr && (job->is_noisy || random_.chance(1.0 / 30)))
        report_finding(slot, Strength::kSuspicion);
    }
    for (int i = random_.count(slots, (variant_ == "many-strays" ? 100 : 1000) * kYear); i > 0; --i)
      report_finding(random_.below(slots), Strength::kProof);
    for (Defect& defect : defects_) {
      Random& random = defect.errors ? *defect.errors : random_;
      if (defect.onset > now_ || defect.removed != 0 || random.count(1, defect.once_in) == 0 ||
          cluster_.job_at(defect.slot) == nullptr) {
        continue;
      }
      if (defect.first_finding == 0) defect.first_finding = now_;
      report_finding(defect.slot, defect.shows_as);
    }
  }

  /// A bug that has struck a rank strikes it again within minutes.
  void simulate_storm(const Storm& storm) {
    storm_until_ = start_ + storm.begins + storm.lasts;
    const double part =
        static_cast<double>(now_ - start_ - storm.begins) / static_cast<double>(storm.lasts);
    const double force = variant_ == "creeping" && !storm.has_version ? std::pow(part, 4) : 1;
    for (int i = random_.count(force * cluster_.slots(), storm.once_in); i > 0; --i) {
      const int slot = random_.below(cluster_.slots());
      const Cluster::Job* job = cluster_.job_at(slot);
      if (job == nullptr || (storm.has_version && job->report.runs[0].software != kBadVersion))
        continue;
      report_finding(slot, storm.strength);
      later_.emplace(now_ + random_.wait(10 * kMinute),
                     [this, slot, &storm] { report_finding(slot, storm.strength); });
    }
  }

  void pass() {
    cluster_.report(now_);
    const Plan plan = apply_policy(*ledger_, rules_, now_);
    for (const Decision& decision : plan.decisions) {
      if (decision.is_of_node) {
        cluster_.set_closed(Cluster::node_of(decision.node), is_out(decision.to));
        if (is_out(decision.to) && !is_out(decision.from)) take_out(decision);
      } else if (decision.to == State::kQuarantined &&
                 defect_at(Cluster::slot_of(decision.subject)) == nullptr) {
        ++tally_.false_quarantines;
      }
    }
    for (const Task& task : plan.tasks) {
      if (task.kind == "replay" && rules_.can_replay) replay(Cluster::slot_of(task.card));
    }
    if (std::ranges::count(plan.refusals, "grace", &Notice::guard) != 0 && now_ >= next_look_)
      later_.emplace(next_look_ = now_ + kMinute, [this] { is_pass_due_ = true; });
    if (!plan.trip.empty()) trip();
  }

  void replay(int slot) {
    Defect* defect = defect_at(slot);
    if (defect == nullptr || !(defect->replays ? *defect->replays : random_).chance(0.5)) return;
    later_.emplace(now_ + kHour, [this, slot] {
      if (defect_at(slot) != nullptr) report_finding(slot, Strength::kReplay);
    });
  }

  /// A bad card is replaced after three days. A healthy one is tested, and released.
  void take_out(const Decision& decision) {
    const std::string& card = decision.evidence.at(0);
    const int slot = Cluster::slot_of(card);
    Defect* defect = defect_at(slot);
    if (now_ < storm_until_ + kDay)
      ++(defect != nullptr ? tally_.right_in_storms : tally_.wrong_in_storms);
    if (defect == nullptr && decision.to == State::kDerated) ++tally_.false_derates;
    if (defect != nullptr) defect->removed = now_;
    ledger_->run("UPDATE nodes SET marked_at = ?, removed_at = ? WHERE id = ?",
                 {now_, now_, decision.node});
    if (Cluster::Job* job = cluster_.job_at(slot)) job->ends = std::min(job->ends, now_ + kDay);
    later_.emplace(now_ + 3 * kDay, [this, card, slot, defect, node = decision.node] {
      if (defect != nullptr) {
        retire(*ledger_, {card, "", "operator", now_});
        cluster_.replace_card(slot);
      }
      if (is_out(find_target(*ledger_, node).node.state))
        release(*ledger_, {node, "repaired", "operator", now_});
      is_pass_due_ = true;
    });
  }

  /// A person resets the breaker 12 hours after the cause has gone.
  void trip() {
    is_tripped_ = true;
    tally_.trips_without_storm += now_ < storm_until_ + 2 * kDay ? 0 : 1;
    later_.emplace(std::max(now_, storm_until_) + 12 * kHour, [this] {
      reset_breaker(*ledger_, {"", "the cause has gone", "operator", now_});
      is_tripped_ = false;
      is_pass_due_ = true;
    });
  }

  std::string variant_;
  Rules rules_;
  std::unique_ptr<Database> ledger_;
  Random random_;
  Cluster cluster_;
  Tally& tally_;
  Time start_ = now() - kYear;  // So that the program finds the ledger current.
  Time now_ = start_;
  Time storm_until_ = 0;
  Time next_look_ = 0;
  bool is_tripped_ = false;
  bool is_pass_due_ = false;
  std::vector<Defect> defects_;
  std::multimap<Time, std::function<void()>> later_;
  std::set<int> suspected_;
  std::set<int> proven_;
};

void print_times(const Tally& tally, Strength strength, const char* what) {
  for (const auto& [policy, moment] : {std::pair("sdcwatch", &Defect::removed),
                                       std::pair("first finding", &Defect::first_finding)}) {
    std::vector<double> waits;
    for (const Defect& defect : tally.defects) {
      if (defect.shows_as != strength) continue;
      waits.push_back(defect.*moment == 0
                          ? INFINITY
                          : static_cast<double>(defect.*moment - defect.onset) / kHour);
    }
    if (waits.empty()) continue;
    std::ranges::sort(waits);
    fmt::print("{}, {}: {} of {} removed; hours from onset: median {:.0f}, 90% {:.0f}\n", what,
               policy,
               std::ranges::count_if(waits, [](double wait) { return std::isfinite(wait); }),
               waits.size(), median(waits), waits[waits.size() * 9 / 10]);
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  using namespace bench;
  const int years = argc > 1 ? std::stoi(argv[1]) : 1;
  const std::string variant = argc > 2 ? argv[2] : "usual";
  const int nodes = argc > 3 ? std::stoi(argv[3]) : 2048;
  const std::set<std::string> variants{"usual", "no-replays", "many-strays", "many-bad",
                                       "creeping"};
  if (!variants.contains(variant))
    throw std::runtime_error(
        fmt::format("the variant must be one of {}", fmt::join(variants, ", ")));
  const std::string scratch =
      std::filesystem::temp_directory_path() / fmt::format("fleet-year-{}.db", getpid());
  Tally tally;
  for (int year = 0; year < years; ++year) {
    Year(year + 1, variant, nodes, argc > 4 ? argv[4] : scratch, tally).run();
    std::filesystem::remove(scratch);
  }
  fmt::print("{} simulated years of {} GPUs ({}): {:.0f} GPU-years of work\n", years,
             nodes * kCardsPerNode, variant, tally.card_years);
  fmt::print("healthy cards: {} quarantined, {} derated\n", tally.false_quarantines,
             tally.false_derates);
  fmt::print("nodes taken out during storms: {} healthy, {} bad\n", tally.wrong_in_storms,
             tally.right_in_storms);
  fmt::print("trips of the breaker without a storm: {}\n", tally.trips_without_storm);
  fmt::print("healthy cards that one finding would remove: {}; one proof: {}\n",
             tally.healthy_suspected, tally.healthy_with_proofs);
  print_times(tally, Strength::kProof, "bad cards that give proofs");
  print_times(tally, Strength::kSuspicion, "bad cards that give only suspicions");
} catch (const std::exception& error) {
  return bench::fail(error);
}
