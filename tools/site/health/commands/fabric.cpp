// Sweeps NCCL within each idle node, and then between pairs of them.

#include <bit>
#include <future>

#include "commands.hpp"
#include "common/launcher.hpp"
#include "common/text.hpp"
#include "site/health/isolation.hpp"
#include "site/health/parse/nccl_tests.hpp"
#include "site/health/sources/probe.hpp"

namespace sdcwatch::health {
namespace {

class Fabric {
 public:
  Fabric(const Options& options, Report& report)
      : options_(options),
        report_(report),
        launcher_(options.launcher),
        probe_(find_probe(options.probe)) {
    const std::set<std::string> named(options.nodes.begin(), options.nodes.end());
    nodes_ = named.empty() ? Words{report.node} : Words(named.begin(), named.end());
    if (launcher_.empty() && nodes_ != Words{report.node})
      throw ConfigError("say how to reach the nodes, as in --launcher 'ssh {node}'");
    for (const std::string& node : nodes_) static_cast<void>(launcher_.to(node));
    if (nodes_.size() == 1) return;
    if (options.out.empty())
      throw ConfigError("pairs of nodes meet in a folder that all share; name one with --out");
    meeting_ =
        std::filesystem::absolute(options.out) / fmt::format(".fabric-{}-{}", report.at, getpid());
    // A launcher such as ssh gives its words to a shell.
    if (cli::for_shell(meeting_.string()) != meeting_.string())
      throw ConfigError("the path of --out may have only letters, digits and _-.,/:= here");
  }
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  ~Fabric() {
    std::error_code ignored;
    if (!meeting_.empty()) remove_all(meeting_, ignored);
  }

  void run() {
    std::vector<Sweep> alone;
    for (int tries = 0; tries < 2; ++tries) {
      const Isolation isolation(alone, options_.tolerance, kStrikes);
      Teams teams;
      for (const std::string& node : nodes_) {
        if (isolation.is_open(node)) teams.push_back({node});
      }
      run_round(teams, alone);
    }
    const Isolation within(alone, options_.tolerance, kStrikes);
    append(report_.results, within.results("node_fabric"));
    if (meeting_.empty()) return;

    std::erase_if(nodes_, [&](const std::string& node) { return !within.is_cleared(node); });
    std::vector<Sweep> paired;
    for (std::size_t rounds = std::bit_width(nodes_.size()) + 2 * kStrikes; rounds > 0; --rounds)
      run_round(Isolation(paired, options_.tolerance, kStrikes).next_pairs(nodes_), paired);
    append(report_.results, Isolation(paired, options_.tolerance, kStrikes).results("fabric"));
    for (const std::string& node : nodes_) {
      if (std::ranges::none_of(paired,
                               [&](const Sweep& sweep) { return sweep.nodes.contains(node); }))
        skip(node, "it had no sound partner");
    }
  }

 private:
  using Teams = std::vector<std::set<std::string>>;
  static constexpr std::size_t kStrikes = 2;

  void skip(const std::string& node, const std::string& why) {
    report_.results.emplace_back(skipped("fabric", why)).node = node;
  }

  void run_round(const Teams& teams, std::vector<Sweep>& sweeps) {
    if (teams.empty() || cli::is_interrupted) return;
    fmt::print(stderr, "round {}: {} {}\n", ++rounds_, teams.size(),
               teams[0].size() == 1 ? "alone" : "in pairs");
    std::map<std::string, std::future<Probed>> running;
    for (std::size_t team = 0; team < teams.size(); ++team) {
      const std::filesystem::path folder = meeting_ / fmt::format("{}-{}", rounds_, team);
      if (teams[team].size() > 1) create_directories(folder);
      int side = 0;
      for (const std::string& node : teams[team]) {
        Words words = launcher_.to(node);
        words.insert(words.end(), {probe_, "sweep", std::to_string(options_.mib.value_or(2048))});
        if (teams[team].size() > 1)
          words.insert(words.end(), {std::to_string(side++), folder.string()});
        running[node] = std::async(std::launch::async, [this, words] {
          return Probed(words, options_.timeout_seconds.value_or(300));
        });
      }
    }
    for (const std::set<std::string>& team : teams) {
      Sweep sweep{team};
      bool has_run = true;
      std::multiset<std::string> models;
      for (const std::string& node : team) {
        const Probed probed = running[node].get();
        for (const Json& device : probed.of("device")) models.insert(text_at(device, {"model"}));
        has_run = add(sweep, node, probed) && has_run;
      }
      sweep.kind = fmt::format("{}", fmt::join(models, ", "));
      if (has_run) sweeps.push_back(std::move(sweep));
    }
  }

  /// False if the node could not be reached or is in use, which says nothing of its health.
  bool add(Sweep& sweep, const std::string& node, const Probed& probed) {
    std::string hindrance =
        probed.of("device").empty() ? "the probe found no GPU: " + probed.failure : "";
    sweep.ranks += static_cast<int>(probed.of("device").size());
    for (const Json& line : probed.of("sweep")) {
      if (line.contains("unable")) hindrance = text_at(line, {"unable"});
      if (line.contains("error")) sweep.error = text_at(line, {"error"});
      if (!line.contains("bytes")) continue;
      const auto bytes = static_cast<std::uint64_t>(number_at(line, {"bytes"}).value_or(0));
      sweep.microseconds[bytes] =
          std::max(sweep.microseconds[bytes], number_at(line, {"us"}).value_or(0));
      if (number_at(line, {"wrong"}) == 0) continue;
      sweep.wrong_sizes.insert(bytes);
      sweep.wrong_gpus.insert(text_at(line, {"gpu"}));
    }
    if (sweep.error.empty() && !probed.failure.empty())
      sweep.error = "the sweep did not finish: " + probed.failure;
    if (cli::is_interrupted) hindrance = "it was interrupted";
    if (hindrance.empty()) return true;
    skip(node, hindrance);
    std::erase(nodes_, node);
    return false;
  }

  const Options& options_;
  Report& report_;
  cli::Launcher launcher_;
  std::string probe_;
  Words nodes_;
  std::filesystem::path meeting_;
  int rounds_ = 0;
};

}  // namespace

void fabric(const Options& options, Report& report) {
  if (options.nccl_tests.empty()) return Fabric(options, report).run();
  std::vector<Sweep> alone;
  std::vector<Sweep> together;
  for (const std::string& path : options.nccl_tests) {
    const std::string text = cli::with_plain_spaces(read_text(path));
    try {
      for (const Sweep& sweep : NcclTests(text).sweeps)
        (sweep.nodes.size() == 1 ? alone : together).push_back(sweep);
    } catch (const InputError& error) {
      throw InputError(fmt::format("cannot use {}: {}", path, error.what()));
    }
  }
  append(report.results, Isolation(alone, options.tolerance, 1).results("node_fabric"));
  append(report.results, Isolation(together, options.tolerance, 1).results("fabric"));
}

}  // namespace sdcwatch::health
