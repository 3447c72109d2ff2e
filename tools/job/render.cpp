// The text and the JSON of verdicts. Names from the evidence are escaped before they reach a
// terminal.

#include "render.hpp"

#include <sdcwatch/judge/detail/input/global_record.hpp>

#include "common/failure_modes.hpp"
#include "common/terminal.hpp"

namespace sdcwatch::cli {
namespace {

constexpr double kLeastNamed = 0.01;  ///< The share of an unverified kernel that the text names.

std::string attempt_of(int attempt) {
  return attempt == 0 ? "" : fmt::format(" after restart {}", attempt);
}

std::string where(const Finding& finding) {
  if (!finding.rank) return "no single rank";
  return fmt::format("rank {} on {}", *finding.rank,
                     describe_device(finding.node_id, finding.gpu_uuid, finding.pci_address));
}

std::string_view charge_of(const Finding& finding) {
  switch (finding.component) {
    case Component::kGpu:
      return "this rank's device";
    case Component::kPath:
      return finding.rank ? "the path to this rank, not its device" : "a path between the ranks";
    case Component::kSoftware:
      return "software or data, not hardware";
    case Component::kNode:
      return "the node, not a single device";
    default:
      return "nothing: the evidence cannot place it";
  }
}

std::string as_text(const Gap& gap) {
  std::string scope = gap.ranks.empty() ? "" : detail::describe(gap.ranks);
  if (gap.first_step) scope += fmt::format(", from step {}", *gap.first_step);
  if (gap.last_step) scope += fmt::format(" to {}", *gap.last_step);
  if (!scope.empty()) scope += attempt_of(gap.attempt) + ": ";
  return fmt::format("gap: {}{}\n", scope, for_terminal(gap.detail));
}

Json as_json(const Overhead& overhead) {
  Json json = {{"share", overhead.share()},
               {"rank", overhead.rank},
               {"device", overhead.total.device},
               {"host", overhead.total.host},
               {"parts", Json::object()}};
  for (const auto& [name, shares] : overhead.parts)
    json["parts"][name] = {{"device", shares.device}, {"host", shares.host}};
  return json;
}

/// Lists the parts by the GPU's clock or by the host's, whichever has the larger total.
std::string as_text(const Overhead& overhead) {
  const bool on_device = overhead.total.device > overhead.total.host;
  std::string parts;
  for (const auto& [name, shares] : overhead.parts) {
    const double percent = 100 * (on_device ? shares.device : shares.host);
    if (percent >= 0.005)
      parts += fmt::format("{} {} {:.2f}%", parts.empty() ? ":" : ",", name, percent);
  }
  constexpr std::string_view kWhyHigh =
      "  over 1% is expected if steps are very short, or if budget or verify is raised\n";
  return fmt::format("overhead: {:.2f}% of the {}'s time on rank {}{}\n{}", 100 * overhead.share(),
                     on_device ? "GPU" : "host", overhead.rank, parts,
                     overhead.share() > 0.02 ? kWhyHigh : "");
}

Json as_json(const KernelCoverage& kernels) {
  Json json = {{"exact", kernels.exact},
               {"detectable_interval_s", kernels.detectable_interval_s},
               {"unverified", Json::array()}};
  for (const UnverifiedKernel& kernel : kernels.unverified) {
    json["unverified"].push_back({{"name", kernel.name},
                                  {"share", kernel.share},
                                  {"reason", kernel.reason},
                                  {"advice", kernel.advice}});
  }
  return json;
}

/// Such as "4 minutes", in the largest unit of which there are two, and rounded down.
std::string in_words(double seconds) {
  constexpr std::pair<double, const char*> kUnits[] = {
      {86'400, "days"}, {3'600, "hours"}, {60, "minutes"}, {1, "seconds"}, {1e-3, "milliseconds"}};
  for (const auto& [length, unit] : kUnits) {
    if (seconds >= 2 * length) return fmt::format("{:.0f} {}", std::floor(seconds / length), unit);
  }
  return "";
}

std::string as_text(const KernelCoverage& kernels) {
  std::string text;
  for (const UnverifiedKernel& kernel : kernels.unverified) {
    if (kernel.share < kLeastNamed) continue;
    text += fmt::format("unverified: {}, {:.0f}% of the work: {}\n", for_terminal(kernel.name),
                        100 * kernel.share, kernel.advice);
  }
  return text;
}

}  // namespace

std::string what_is_ruled_out(const Verdict& verdict) {
  if (verdict.outcome() != Outcome::kClean || !verdict.kernels) return "";
  const std::string interval = in_words(verdict.kernels->detectable_interval_s);
  if (interval.empty()) return "too few operations were checked to rule out any rate of faults";
  const bool has_blind_spot =
      !verdict.kernels->unverified.empty() && verdict.kernels->unverified[0].share >= kLeastNamed;
  return fmt::format("a fault that strikes once in {} would have been seen, with 95% confidence{}",
                     interval, has_blind_spot ? ", unless it keeps to unverified kernels" : "");
}

std::string coverage_line(const std::map<std::string, double>& checked) {
  constexpr std::pair<const char*, const char*> kPhrases[] = {
      {"recompute", "of the work run twice"},
      {"checkpointing", "of recomputed layers compared"},
      {"replica", "of replica records compared"},
      {"conservation", "of collectives checked"},
      {"statistics", "of gradients and activations compared between ranks"},
      {"pace", "of steps timed"}};
  std::string line;
  for (const auto& [check, phrase] : kPhrases) {
    if (!checked.contains(check)) continue;
    const double percent = 100 * checked.at(check);
    line +=
        fmt::format("{}{:g}% {}", line.empty() ? "checked: " : ", ",
                    percent < 1 ? std::floor(100 * percent) / 100 : std::floor(percent), phrase);
  }
  return line.empty() ? "" : line + '\n';
}

std::string describe_device(const std::string& node, const std::string& uuid,
                            const std::string& pci) {
  return "node " + node + (uuid.empty() ? "" : ", " + uuid) + (pci.empty() ? "" : ", " + pci);
}

Json as_json(const Finding& finding) {
  return {{"id", finding.id},
          {"kind", to_string(finding.kind)},
          {"grade", to_string(finding.grade)},
          {"component", to_string(finding.component)},
          {"check", to_string(finding.check)},
          {"events", finding.events},
          {"rank", or_null(finding.rank)},
          {"node_id", or_null(finding.node_id)},
          {"gpu_uuid", or_null(finding.gpu_uuid)},
          {"pci_address", or_null(finding.pci_address)},
          {"site", finding.site},
          {"first_step", finding.first_step},
          {"last_step", finding.last_step},
          {"attempt", finding.attempt},
          {"sides", finding.sides},
          {"lost_gpu_hours",
           finding.kind == FindingKind::kSlow ? Json(finding.lost_gpu_hours) : Json()},
          {"detail", finding.detail},
          {"runbook", mode_of(to_string(finding.kind))}};
}

Json as_json(const Verdict& verdict) {
  Json json = {{"format", 1},
               {"verdict", to_string(verdict.outcome())},
               {"job_id", verdict.job_id},
               {"ranks", verdict.ranks},
               {"steps", verdict.steps},
               {"attempts", verdict.attempts},
               {"last_clean_step", or_null(verdict.last_clean_step)},
               {"findings", Json::array()},
               {"coverage", Json::object()},
               {"kernels", verdict.kernels ? as_json(*verdict.kernels) : Json()},
               {"overhead", verdict.overhead ? as_json(*verdict.overhead) : Json()},
               {"gaps", Json::array()}};
  for (const Finding& finding : verdict.findings) json["findings"].push_back(as_json(finding));
  for (const auto& [check, share] : verdict.coverage) {
    json["coverage"][std::string(to_string(check))] = {{"reachable", share.reachable},
                                                       {"checked", share.checked}};
  }
  for (const Gap& gap : verdict.gaps) {
    json["gaps"].push_back({{"kind", gap.kind},
                            {"ranks", gap.ranks},
                            {"first_step", or_null(gap.first_step)},
                            {"last_step", or_null(gap.last_step)},
                            {"attempt", gap.attempt},
                            {"detail", gap.detail}});
  }
  return json;
}

std::string as_text(const Finding& finding) {
  return fmt::format(
      "{} at step {}{}: {}\n  site:    {}\n  seen:    {}\n  charged: {}\n  check:   {}, {}, id "
      "{}\n  runbook: sdcwatch runbook {}\n",
      finding.kind == FindingKind::kNumeric ? to_string(finding.grade)
      : finding.kind == FindingKind::kSlow  ? "slowdown"
                                            : "hang",
      finding.first_step, attempt_of(finding.attempt), for_terminal(where(finding)),
      for_terminal(finding.site), for_terminal(finding.detail), charge_of(finding),
      to_string(finding.check), count_of(finding.events, "event"), finding.id,
      mode_of(to_string(finding.kind)));
}

void print_finding(const Finding& finding, bool as_json) {
  print_text(as_json ? serialise({{"finding", cli::as_json(finding)}}) + '\n' : as_text(finding));
  std::fflush(stdout);
}

std::string as_text(const Verdict& verdict) {
  std::string text = fmt::format(
      "verdict: {} (job {}, {}, {}{})\n", to_string(verdict.outcome()),
      for_terminal(verdict.job_id), count_of(static_cast<std::uint64_t>(verdict.ranks), "rank"),
      count_of(verdict.steps, "step"),
      verdict.attempts > 1 ? fmt::format(", {} attempts", verdict.attempts) : "");
  for (const Finding& finding : verdict.findings) text += as_text(finding);
  for (const Gap& gap : verdict.gaps) text += as_text(gap);
  const auto is_latest = [&](const Finding& each) { return each.attempt + 1 == verdict.attempts; };
  if (!verdict.findings.empty() && std::ranges::none_of(verdict.findings, is_latest))
    text += "all findings are from before the latest restart\n";
  const bool is_sampled = std::ranges::any_of(verdict.findings, [&](const Finding& each) {
    return is_latest(each) && each.check == Check::kRecompute;
  });
  text += fmt::format(
      "last clean step: {}{}\n",
      verdict.last_clean_step ? std::to_string(*verdict.last_clean_step) : "none",
      is_sampled ? " (checks are sampled, so the fault may be older than its proof)" : "");
  std::map<std::string, double> checked;
  for (const auto& [check, share] : verdict.coverage)
    checked[std::string(to_string(check))] = share.checked;
  text += coverage_line(checked);
  if (verdict.kernels) text += as_text(*verdict.kernels);
  if (const std::string ruled_out = what_is_ruled_out(verdict); !ruled_out.empty())
    text += ruled_out + '\n';
  return verdict.overhead ? text + as_text(*verdict.overhead) : text;
}

}  // namespace sdcwatch::cli
