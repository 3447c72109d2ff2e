// `sdcwatch health fabric`: runs NCCL sweeps on idle nodes, or reads the output of nccl-tests, and
// reports the nodes whose traffic is wrong or slow.

#include "site/health/checks/fabric.hpp"

#include <bit>
#include <future>

#include "commands.hpp"
#include "common/launcher.hpp"
#include "common/text.hpp"
#include "site/health/parse/nccl_tests.hpp"
#include "site/health/sources/probe.hpp"

namespace sdcwatch::health {
namespace {

/// Starts the probe's sweeps through the launcher, in rounds: first within each node, and then
/// between pairs of the nodes that passed. `NodeIsolation` chooses the pairs and judges the sweeps.
class FabricSweeps {
 public:
  FabricSweeps(const Options& options, Report& report)
      : options_(options),
        report_(report),
        launcher_(options.launcher),
        probe_(find_probe(options.probe)) {
    const std::set<std::string> named(options.nodes.begin(), options.nodes.end());
    nodes_ = named.empty() ? Strings{report.node} : Strings(named.begin(), named.end());
    if (launcher_.empty() && nodes_ != Strings{report.node})
      throw ConfigError("say how to reach the nodes, as in --launcher 'ssh {node}'");
    for (const std::string& node : nodes_) static_cast<void>(launcher_.to(node));
    if (nodes_.size() == 1) return;
    if (options.out.empty() || detail::is_spool(options.out))
      throw ConfigError("pairs of nodes meet in a folder that all share; name one with --out");
    rendezvous_ =
        std::filesystem::absolute(options.out) / fmt::format(".fabric-{}-{}", report.at, getpid());
    // A launcher such as ssh passes its arguments through a shell.
    if (cli::for_shell(rendezvous_.string()) != rendezvous_.string())
      throw ConfigError("the path of --out may have only letters, digits and _-.,/:= here");
  }
  FabricSweeps(const FabricSweeps&) = delete;
  FabricSweeps& operator=(const FabricSweeps&) = delete;
  ~FabricSweeps() {
    std::error_code ignored;
    if (!rendezvous_.empty()) remove_all(rendezvous_, ignored);
  }

  void run() {
    std::vector<SweepResult> alone;
    for (int tries = 0; tries < 2; ++tries) {
      const NodeIsolation isolation(alone, options_.tolerance, kFailuresToBlame);
      Groups groups;
      for (const std::string& node : nodes_) {
        if (isolation.is_undecided(node)) groups.push_back({node});
      }
      run_round(groups, alone);
    }
    const NodeIsolation within(alone, options_.tolerance, kFailuresToBlame);
    append(report_.results, within.results("node_fabric"));
    if (rendezvous_.empty()) return;

    std::erase_if(nodes_, [&](const std::string& node) { return !within.has_passed(node); });
    std::vector<SweepResult> paired;
    for (std::size_t rounds = std::bit_width(nodes_.size()) + 2 * kFailuresToBlame; rounds > 0;
         --rounds)
      run_round(NodeIsolation(paired, options_.tolerance, kFailuresToBlame).next_pairs(nodes_),
                paired);
    append(report_.results,
           NodeIsolation(paired, options_.tolerance, kFailuresToBlame).results("fabric"));
    for (const std::string& node : nodes_) {
      if (std::ranges::none_of(
              paired, [&](const SweepResult& sweep) { return sweep.nodes.contains(node); }))
        skip(node, "no healthy node was left to pair it with");
    }
  }

 private:
  using Groups = std::vector<std::set<std::string>>;
  static constexpr std::size_t kFailuresToBlame = 2;

  void skip(const std::string& node, const std::string& why) {
    report_.results.emplace_back(skipped("fabric", why)).node = node;
  }

  /// Sweeps all groups at the same time, and appends the outcomes to `sweeps`. A group is one node
  /// or two.
  void run_round(const Groups& groups, std::vector<SweepResult>& sweeps) {
    if (groups.empty() || cli::is_interrupted) return;
    fmt::print(stderr, "round {}: {} {}\n", ++rounds_, groups.size(),
               groups[0].size() == 1 ? "alone" : "in pairs");
    std::map<std::string, std::future<ProbeOutput>> running;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      const std::filesystem::path folder = rendezvous_ / fmt::format("{}-{}", rounds_, group);
      if (groups[group].size() > 1) create_directories(folder);
      int side = 0;
      for (const std::string& node : groups[group]) {
        Strings words = launcher_.to(node);
        words.insert(words.end(), {probe_, "sweep", std::to_string(options_.mib.value_or(2048))});
        if (groups[group].size() > 1)
          words.insert(words.end(), {std::to_string(side++), folder.string()});
        running[node] = std::async(std::launch::async, [this, words] {
          return ProbeOutput(words, options_.timeout_seconds.value_or(300));
        });
      }
    }
    for (const std::set<std::string>& group : groups) {
      SweepResult sweep{group};
      bool has_run = true;
      std::multiset<std::string> models;
      for (const std::string& node : group) {
        const ProbeOutput output = running[node].get();
        for (const Json& device : output.of("device")) models.insert(text_at(device, {"model"}));
        has_run = merge_output(sweep, node, output) && has_run;
      }
      sweep.kind = fmt::format("{}", fmt::join(models, ", "));
      if (has_run) sweeps.push_back(std::move(sweep));
    }
  }

  /// Adds one node's measurements to `sweep`. If the node was unreachable or in use, which says
  /// nothing of its health, it is skipped from now on and the result is false.
  bool merge_output(SweepResult& sweep, const std::string& node, const ProbeOutput& output) {
    std::string skip_reason =
        output.of("device").empty() ? "the probe found no GPU: " + output.failure : "";
    sweep.ranks += static_cast<int>(output.of("device").size());
    for (const Json& line : output.of("sweep")) {
      if (line.contains("unable")) skip_reason = text_at(line, {"unable"});
      if (line.contains("error")) sweep.error = text_at(line, {"error"});
      if (!line.contains("bytes")) continue;
      const auto bytes = static_cast<std::uint64_t>(number_at(line, {"bytes"}).value_or(0));
      sweep.microseconds[bytes] =
          std::max(sweep.microseconds[bytes], number_at(line, {"us"}).value_or(0));
      if (number_at(line, {"wrong"}) == 0) continue;
      sweep.wrong_sizes.insert(bytes);
      sweep.wrong_gpus.insert(text_at(line, {"gpu"}));
    }
    if (sweep.error.empty() && !output.failure.empty())
      sweep.error = "the sweep did not finish: " + output.failure;
    if (skip_reason.empty() && sweep.error.empty() && sweep.microseconds.empty())
      skip_reason = "the probe measured nothing";
    if (cli::is_interrupted) skip_reason = "the sweep was interrupted";
    if (skip_reason.empty()) return true;
    skip(node, skip_reason);
    std::erase(nodes_, node);
    return false;
  }

  const Options& options_;
  Report& report_;
  cli::Launcher launcher_;
  std::string probe_;
  Strings nodes_;
  std::filesystem::path rendezvous_;  ///< Where pairs exchange NCCL's id. Empty for a single node.
  int rounds_ = 0;
};

}  // namespace

void fabric(const Options& options, Report& report) {
  if (options.nccl_tests.empty()) return FabricSweeps(options, report).run();
  std::vector<SweepResult> runs;
  for (const std::string& path : options.nccl_tests) {
    const std::string text = cli::with_plain_spaces(read_text(path));
    try {
      std::ranges::move(parse_nccl_tests(text), std::back_inserter(runs));
    } catch (const InputError& error) {
      throw InputError(fmt::format("cannot use {}: {}", path, error.what()));
    }
  }
  append(report.results, judge_runs(runs, options.tolerance));
}

}  // namespace sdcwatch::health
