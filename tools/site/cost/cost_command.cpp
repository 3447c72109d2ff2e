// `sdcwatch cost`: fills in the cost model from options and the ledger, and prints the result.

#include <numeric>

#include "common/terminal.hpp"
#include "model.hpp"
#include "month.hpp"
#include "site/commands.hpp"
#include "site/fleet/clock.hpp"
#include "site/fleet/site.hpp"

namespace sdcwatch::cli {
namespace {

using cost::Model;
using cost::Month;

/// Rounds to 1 / `parts` for JSON. A whole number has no fraction, and a value that is not finite
/// is null.
Json rounded(double value, double parts = 100) {
  const double near = std::round(value * parts) / parts;
  if (!std::isfinite(near)) return {};
  return near == std::floor(near) && std::abs(near) < 1e15 ? Json(std::llround(near)) : Json(near);
}

/// Rounds to a whole number, with commas between the thousands.
std::string money(double value) {
  std::string digits = fmt::format("{:.0f}", value);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? NAN : (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double ratio(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

/// An option overrides the ledger's figure, which overrides the default.
Model model_of(const CostArguments& given, const std::optional<Month>& month) {
  constexpr double kMonthDays = 365.0 / 12;
  Model model;
  if (month) {
    model.gpus = static_cast<double>(month->gpus);
    model.gpus_per_node = ratio(month->gpus, month->nodes);
    model.failures_per_month =
        static_cast<double>(month->failures) * kMonthDays / std::max(1.0, month->days);
    if (!month->hours_to_repair.empty()) model.repair_days = mean_of(month->hours_to_repair) / 24;
  } else if (!given.gpus || (!given.failures_per_month && !given.annual_failure_rate)) {
    throw ConfigError(
        "give --gpus, with --failures-per-month or --annual-failure-rate; or give --ledger");
  }
  model.gpus = given.gpus.value_or(model.gpus);
  model.job_gpus = month && month->jobs_hit != 0
                       ? std::min(model.gpus, ratio(month->job_gpus_hit, month->jobs_hit))
                       : model.gpus;
  model.spare_gpu_hour_price = given.gpu_hour_price.value_or(0);
  if (given.annual_failure_rate)
    model.failures_per_month = model.gpus * *given.annual_failure_rate / 12;
  for (const auto& [setting, option] : {std::pair(&model.job_gpus, given.job_gpus),
                                        {&model.gpus_per_node, given.gpus_per_node},
                                        {&model.gpu_hour_price, given.gpu_hour_price},
                                        {&model.failures_per_month, given.failures_per_month},
                                        {&model.checkpoint_minutes, given.checkpoint_minutes},
                                        {&model.checkpoint_seconds, given.checkpoint_seconds},
                                        {&model.restart_minutes, given.restart_minutes},
                                        {&model.repair_days, given.repair_days},
                                        {&model.labour_hours, given.labour_hours},
                                        {&model.labour_hour_price, given.labour_hour_price},
                                        {&model.parts, given.parts},
                                        {&model.spare_gpu_hour_price, given.spare_gpu_hour_price},
                                        {&model.replacement_minutes, given.replacement_minutes}})
    *setting = option.value_or(*setting);
  model.hot_spares = given.hot_spares;
  if (model.job_gpus > model.gpus) throw ConfigError("--job-gpus cannot be more than --gpus");
  return model;
}

/// The command's answer, as JSON and as text.
class CostSheet {
 public:
  CostSheet(const CostArguments& given, const std::optional<Month>& month)
      : given_(given), model_(model_of(given, month)) {
    if (month) add_month(*month);
    add_inputs();
    add_risk();
    add_costs();
  }

  Json json = {{"format", 1}};
  std::string text;

 private:
  void line(std::string_view label, const std::string& value) {
    text += fmt::format("  {:<32}{}\n", label, value);
  }

  void add_money(Json& to, const char* key, std::string_view label, double value) {
    to[key] = given_.gpu_hour_price ? rounded(value) : Json();
    if (given_.gpu_hour_price) line(label, fmt::format("{:>13}", money(value)));
  }

  void add_month(const Month& month) {
    text += fmt::format("{}, over {:.3g} days: {} on {} GPUs\n", month.name, month.days,
                        fleet::count_of(month.failures, "failure"), month.gpus);
    if (month.days < 7) text += "  that is too short for the yearly figures below to mean much\n";
    for (const auto& [mode, count] : month.by_mode) line(mode, std::to_string(count));
    Json seen = {{"month", month.name},
                 {"days", rounded(month.days)},
                 {"failures", month.failures},
                 {"failures_by_cause", month.by_mode},
                 {"jobs_hit", month.jobs_hit}};
    const auto add = [&](const char* key, std::string_view label, double value, double scale,
                         const char* unit) {
      seen[key] = rounded(value, 1e4);
      line(label, std::isfinite(value) ? fmt::format("{:.4g}{}", scale * value, unit) : "unknown");
    };
    add("median_hours_to_detect", "median time to detect", median_of(month.hours_to_detect), 60,
        " minutes");
    add("median_hours_to_repair", "median time to repair", median_of(month.hours_to_repair), 1,
        " hours");
    add("share_with_warning", "gave warning", ratio(month.warned, month.failures), 100, "%");
    add("share_remediated", "remediated automatically", ratio(month.remediated, month.failures),
        100, "%");
    add("node_hours_out", "nodes were out for", month.node_hours_out, 1, " hours");
    const double downtime = month.node_hours_out * model_.gpus_per_node * model_.gpu_hour_price;
    const double work =
        static_cast<double>(month.job_gpus_hit) * model_.job_loss() / model_.job_gpus;
    const double repairs =
        static_cast<double>(month.failures - month.remediated) * (model_.labour() + model_.parts);
    add_money(seen, "downtime", "node downtime", downtime);
    add_money(seen, "job_loss", "lost work, in " + fleet::count_of(month.jobs_hit, "job"), work);
    add_money(seen, "labour_and_parts", "labour and parts", repairs);
    add_money(seen, "cost", "in all", downtime + work + repairs);
    json["ledger"] = std::move(seen);
  }

  void add_inputs() {
    json["inputs"] = {{"gpus", rounded(model_.gpus)},
                      {"job_gpus", rounded(model_.job_gpus)},
                      {"gpus_per_node", rounded(model_.gpus_per_node)},
                      {"failures_per_month", rounded(model_.failures_per_month, 1e6)},
                      {"checkpoint_minutes", rounded(model_.checkpoint_minutes)},
                      {"restart_minutes", rounded(model_.restart_minutes)},
                      {"repair_days", rounded(model_.repair_days, 1e4)},
                      {"hot_spares", model_.hot_spares},
                      {"job_days", rounded(given_.job_days)}};
    text += fmt::format("at {:.3g} failures a month, a job on {:.0f} of {:.0f} GPUs:\n",
                        model_.failures_per_month, model_.job_gpus, model_.gpus);
  }

  void add_risk() {
    const double chance = model_.chance_of_failure(given_.job_days);
    const double interval = given_.checkpoint_seconds ? model_.best_checkpoint_minutes() : NAN;
    json["mtbf_hours"] = rounded(model_.mtbf_hours());
    json["failure_probability"] = rounded(chance, 1e6);
    json["optimal_checkpoint_minutes"] = rounded(interval);
    if (model_.failures_per_month > 0)
      line("fails once in", fmt::format("{:.1f} hours", model_.mtbf_hours()));
    line(fmt::format("meets a failure in {:g} days", given_.job_days),
         chance > 0.995 ? "over 99%" : fmt::format("{:.2g}%", 100 * chance));
    if (std::isfinite(interval))
      line("should checkpoint every", fmt::format("{:.1f} minutes", interval));
    if (!given_.checkpoint_seconds)
      text += "  for the best checkpoint interval, give --checkpoint-seconds\n";
  }

  void add_costs() {
    const bool is_priced = given_.gpu_hour_price.has_value();
    text += is_priced ? fmt::format(
                            "each failure, with checkpoints every {:g} minutes, a restart in {:g} "
                            "and repair in {:.3g} days:\n",
                            model_.checkpoint_minutes, model_.restart_minutes, model_.repair_days)
                      : "  for costs, give --gpu-hour-price\n";
    add_money(json, "job_loss_per_failure", "lost job work", model_.job_loss());
    add_money(json, "downtime_per_failure", "node downtime", model_.downtime());
    add_money(json, "labour_per_failure", "labour", model_.labour());
    add_money(json, "parts_per_failure", "parts", model_.parts);
    add_money(json, "cost_per_failure", "in all", model_.per_failure());
    if (is_priced) text += "each year:\n";
    add_money(json, "annual_spares_cost", "hot spares", model_.annual_spares());
    add_money(json, "annual_checkpoint_cost", "saving checkpoints", model_.annual_saves());
    add_money(json, "annual_cost", "in all, with the failures", model_.annual());
    json["levers"] = Json::array();
    if (!is_priced) return;
    for (const cost::Lever& lever : levers_of(model_)) {
      const double each = lever.annual_saving / model_.failures_per_year();
      if (json["levers"].empty()) text += "what would save the most, each by itself:\n";
      json["levers"].push_back({{"lever", lever.name},
                                {"value", rounded(lever.value)},
                                {"saving_per_failure", rounded(each)},
                                {"annual_saving", rounded(lever.annual_saving)}});
      line(lever.what,
           fmt::format("{:>13} a year{}", money(lever.annual_saving),
                       std::isfinite(each) ? ", or " + money(each) + " a failure" : ""));
    }
  }

  const CostArguments& given_;
  Model model_;
};

}  // namespace

int cost_command(const CostArguments& arguments) {
  std::optional<Month> month;
  const bool is_named = !arguments.site.ledger.empty() || !arguments.site.config.empty();
  if (is_named || !arguments.month.empty() ||
      (!arguments.gpus && !settings_of(arguments.site, false).ledger.empty())) {
    const auto ledger = fleet::open_ledger(settings_of(arguments.site).ledger, false);
    month = cost::month_of(*ledger, arguments.month, fleet::now());
  }
  const CostSheet sheet(arguments, month);
  print_answer(arguments.json, sheet.json, sheet.text);
  return kClean;
}

}  // namespace sdcwatch::cli
