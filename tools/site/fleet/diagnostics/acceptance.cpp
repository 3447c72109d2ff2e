// Runs the site's test and the replays that make up an acceptance test.

#include "acceptance.hpp"

#include <fmt/ranges.h>

#include "job/replay/files.hpp"
#include "programs.hpp"
#include "site/fleet/clock.hpp"
#include "site/fleet/ingest/trust.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::fleet {
namespace {

/// The test of one card or node. Stress tests pass most defective cards, so a card that has
/// corrupted a job must also replay the captures of the work that it got wrong.
class AcceptanceTest {
 public:
  AcceptanceTest(Database& ledger, const Settings& settings, std::string subject, std::string node)
      : ledger_(ledger),
        settings_(settings),
        subject_(std::move(subject)),
        node_(std::move(node)) {}

  /// Returns whether the subject passed, with a summary. Throws `Error` if no verdict can be
  /// reached.
  std::pair<bool, std::string> run(const std::string& suite) {
    find_captures(suite);
    if (has_corrupted_ && captures_.empty()) {
      throw Error(
          fmt::format("{} has a proof against it, but no capture of its work can be replayed; give "
                      "--captures DIR, set tests.factories, or release it with --override REASON",
                      subject_));
    }
    if (captures_.empty() && settings_.acceptance.empty())
      throw Error(
          fmt::format("there is nothing to test {} with; run sdcwatch health bootstrap --level "
                      "full on its node, set tests.acceptance, or release it with "
                      "--override REASON",
                      subject_));
    Words passed;
    if (!settings_.acceptance.empty()) {
      const SiteCommandResult result =
          run_site_command(settings_, settings_.acceptance, node_, subject_);
      if (result.status != 0 && result.status != 1)
        throw Error(fmt::format("the site's test has given no verdict on {}: {}", subject_,
                                result.summary));
      if (result.status != 0) return {false, "the site's test: " + result.summary};
      passed.emplace_back("the site's test");
    }
    for (const auto& [path, test] : captures_) {
      const std::int64_t runs = runs_for(test.capture);
      const Replayed replayed = run_replays(
          settings_,
          {"replay", path, fmt::format("--device={}/{}", node_, device_for(test.capture)),
           fmt::format("--runs={}", runs)},
          test.family);
      if (replayed.verdict.empty())
        throw Error(fmt::format("cannot replay {}: {}", path, replayed.detail));
      if (replayed.verdict != "not_reproduced" && replayed.verdict != "data_or_software")
        return {false, fmt::format("{} on {}: {}", replayed.verdict, path, replayed.detail)};
      passed.push_back(
          fmt::format("{} runs of {}", runs, std::filesystem::path(path).filename().string()));
    }
    return {true, fmt::format("{}", fmt::join(passed, "; "))};
  }

 private:
  struct TestCapture {
    detail::CaptureInfo capture;
    std::string family;
  };

  /// Collects the captures of the runs with a proof against the card, and those in `suite`.
  void find_captures(const std::string& suite) {
    std::map<std::string, std::string> families;  // By folder.
    std::set<std::string> runs;
    for (const RunSource& source : proven_runs(ledger_, subject_)) {
      families[source.folder] = source.family;
      runs.insert(source.run);
      trials_per_failure_ = std::max(trials_per_failure_, source.trials_per_event);
      has_corrupted_ = true;
    }
    // A replay may have borrowed another rank's capture.
    std::set<std::string> failed;
    for (const JournalEntry& entry : entries_about(ledger_, subject_)) {
      if (entry.kind == "replay" && entry.outcome == "hardware")
        failed.insert(entry.evidence.begin(), entry.evidence.end());
    }
    for (const auto& [folder, family] : families) {
      const cli::Evidence evidence(folder);
      evidence.sync(cli::Fetch::kLogs);
      const std::filesystem::path kept = cli::capture_folder(evidence.path());
      for (const std::filesystem::path& path :
           exists(kept) ? cli::find_captures(kept) : std::vector<std::filesystem::path>()) {
        detail::CaptureInfo capture = cli::read_capture(path);
        const auto is_own = [&](const auto& member) { return runs.contains(run_id(member.who)); };
        capture.path = cli::with_urls(capture.path);
        if (failed.contains(capture.path) || std::ranges::any_of(capture.members, is_own))
          add(std::move(capture), family);
      }
    }
    if (suite.empty()) return;
    if (subject_ == node_)
      throw ConfigError(
          fmt::format("no card keeps {} out, so --captures has none to run on", node_));
    for (const std::filesystem::path& path : cli::find_captures(std::filesystem::absolute(suite)))
      add(cli::read_capture(path), families.empty() ? "" : families.begin()->second);
  }

  /// Adds a capture, unless it is of a whole step and no model factory is set for its job.
  void add(detail::CaptureInfo capture, const std::string& family) {
    if (capture.members.empty() || capture.needs_code ||
        (!capture.is_operation && factory_for(settings_, family).empty()))
      return;
    const std::string path = capture.path;
    captures_[path] = {std::move(capture), family};
  }

  /// How many runs would show the fault with a probability of 99%, at this capture's own failure
  /// rate or else at the lowest rate seen on the card.
  [[nodiscard]] std::int64_t runs_for(const detail::CaptureInfo& capture) const {
    const double trials_per_failure = capture.failure_rate > 0
                                          ? 1 / capture.failure_rate
                                          : static_cast<double>(trials_per_failure_ + 1);
    const double most = capture.is_operation ? 1e5 : static_cast<double>(settings_.max_step_runs);
    return static_cast<std::int64_t>(std::clamp(std::ceil(std::log(100.0) * trials_per_failure),
                                                capture.is_operation ? 100.0 : 10.0, most));
  }

  [[nodiscard]] std::string device_for(const detail::CaptureInfo& capture) const {
    for (const auto& member : capture.members) {
      if (member.who.gpu_uuid == subject_ && member.who.node_id == node_)
        return device_name(member.who);
    }
    return subject_.ends_with('/') ? "cpu" : subject_;
  }

  Database& ledger_;
  const Settings& settings_;
  std::string subject_;
  std::string node_;
  std::map<std::string, TestCapture> captures_;
  std::int64_t trials_per_failure_ = 0;  ///< In the run where the fault was rarest.
  bool has_corrupted_ = false;
};

}  // namespace

std::vector<JournalEntry> test_for_release(Database& ledger, const Settings& settings,
                                           const Request& request, const std::string& suite) {
  const Target target = find_target(ledger, request.name);
  std::vector<JournalEntry> entries;
  Words subjects = awaiting_test(target);
  const bool is_in_service = subjects.empty();
  for (const Card& card : target.cards) {
    if (is_in_service && card.state == State::kOnProbation) subjects.push_back(card.id);
  }
  for (const std::string& subject : subjects) {
    const Time began = now();
    const auto [has_passed, why] =
        AcceptanceTest(ledger, settings, subject, target.node.id).run(suite);
    if (cli::is_interrupted) throw Error("the test was interrupted");
    entries.push_back({.kind = "test",
                       .subject = subject,
                       .node = target.node.id,
                       .outcome = has_passed ? "passed" : "failed",
                       .reason = cli::without_secrets(why),
                       .actor = request.actor,
                       .at = began});
    commit_entry(ledger, entries.back(), began);
    // Any lesser state may lapse by itself, or by a remedy.
    const auto card = std::ranges::find(target.cards, subject, &Card::id);
    if (!has_passed && card != target.cards.end() && card->state < State::kInRepair)
      begin_repair(ledger, {subject, "it has failed its acceptance test", request.actor, now()});
  }
  if (entries.empty())
    throw LedgerError(
        fmt::format("nothing counts against {}, so there is nothing to test", target.name));
  return entries;
}

}  // namespace sdcwatch::fleet
