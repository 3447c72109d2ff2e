#pragma once

// What failures cost, and what would save the most. docs/on-call.md gives each formula.

#include <algorithm>
#include <cmath>
#include <sdcwatch/detail/fmt.hpp>
#include <string>
#include <vector>

namespace sdcwatch::cost {

inline constexpr double kYearHours = 365 * 24;

/// A fleet's size, failure rate and prices, with the costs that follow from them.
struct Model {
  double gpus = 0;
  double job_gpus = 0;  ///< The size of the job that one failure stops.
  double gpus_per_node = 8;
  double gpu_hour_price = 0;
  double failures_per_month = 0;
  double checkpoint_minutes = 60;
  double checkpoint_seconds = 0;  ///< How long a save stops the job.
  double restart_minutes = 15;
  double repair_days = 5;
  double labour_hours = 0;
  double labour_hour_price = 0;
  double parts = 0;
  int hot_spares = 0;
  double spare_gpu_hour_price = 0;
  double replacement_minutes = 0;  ///< How long a job waits for a node if no spare is free.

  [[nodiscard]] double failures_per_year() const noexcept { return 12 * failures_per_month; }

  /// The probability that a failure finds all spares in use. It is Erlang's loss formula, since a
  /// spare stays in use for as long as the repair lasts.
  [[nodiscard]] double chance_of_no_spare() const noexcept {
    const double load = failures_per_year() * repair_days / 365;
    double chance = 1;
    for (int spare = 1; spare <= hot_spares; ++spare)
      chance = load * chance / (spare + load * chance);
    return chance;
  }

  [[nodiscard]] double job_loss() const noexcept {
    const double minutes =
        checkpoint_minutes / 2 + restart_minutes + chance_of_no_spare() * replacement_minutes;
    return job_gpus * gpu_hour_price * minutes / 60;
  }
  [[nodiscard]] double downtime() const noexcept {
    return chance_of_no_spare() * gpus_per_node * gpu_hour_price * repair_days * 24;
  }
  [[nodiscard]] double labour() const noexcept { return labour_hours * labour_hour_price; }
  [[nodiscard]] double per_failure() const noexcept {
    return job_loss() + downtime() + labour() + parts;
  }

  [[nodiscard]] double annual_spares() const noexcept {
    return hot_spares * gpus_per_node * spare_gpu_hour_price * kYearHours;
  }
  [[nodiscard]] double annual_saves() const noexcept {
    return gpus * gpu_hour_price * kYearHours * checkpoint_seconds / (60 * checkpoint_minutes);
  }
  [[nodiscard]] double annual() const noexcept {
    return failures_per_year() * per_failure() + annual_spares() + annual_saves();
  }

  /// The mean time between the failures of one job. It is infinite if there are none.
  [[nodiscard]] double mtbf_hours() const noexcept {
    return kYearHours / (failures_per_year() * job_gpus / gpus);
  }
  /// Young's formula for the interval that loses the least work.
  [[nodiscard]] double best_checkpoint_minutes() const noexcept {
    return std::sqrt(2 * (checkpoint_seconds / 60) * (mtbf_hours() * 60));
  }
  [[nodiscard]] double chance_of_failure(double days) const noexcept {
    return -std::expm1(-24 * days / mtbf_hours());
  }
};

/// A change to one input of the model, and what it would save.
struct Lever {
  std::string name;
  double value = 0;
  std::string what;
  double annual_saving = 0;
};

/// The changes that would save money, each taken by itself. The largest saving is first.
inline std::vector<Lever> levers_of(const Model& now) {
  constexpr double kQuickRestartMinutes = 5;
  constexpr int kMostSpares = 2000;
  std::vector<Lever> levers;
  const auto try_change = [&](const char* name, auto Model::* setting, auto value,
                              const std::string& what) {
    Model changed = now;
    changed.*setting = value;
    const double saving = now.annual() - changed.annual();
    if (saving >= 0.005) levers.push_back({name, static_cast<double>(value), what, saving});
  };
  const double restart =
      now.restart_minutes > kQuickRestartMinutes ? kQuickRestartMinutes : now.restart_minutes / 2;
  try_change("restart_minutes", &Model::restart_minutes, restart,
             fmt::format("restart in {:.3g} minutes", restart));
  const double best = now.best_checkpoint_minutes();
  const double interval = best > 0 && std::isfinite(best) ? best : now.checkpoint_minutes / 2;
  try_change("checkpoint_minutes", &Model::checkpoint_minutes, interval,
             fmt::format("checkpoint every {:.4g} minutes", interval));
  const double repair = now.repair_days > 1 ? 1 : now.repair_days / 2;
  try_change("repair_days", &Model::repair_days, repair,
             repair == 1 ? "repair in a day" : fmt::format("repair in {:.3g} hours", 24 * repair));

  Model stocked = now;
  Model other = now;
  for (other.hot_spares = 0; other.hot_spares < kMostSpares; ++other.hot_spares) {
    if (other.annual() < stocked.annual() - 1) stocked = other;
  }
  try_change("hot_spares", &Model::hot_spares, stocked.hot_spares,
             fmt::format("keep {} hot spares", stocked.hot_spares));
  std::ranges::stable_sort(levers, std::greater{}, &Lever::annual_saving);
  return levers;
}

}  // namespace sdcwatch::cost
