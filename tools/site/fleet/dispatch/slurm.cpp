// The `Scheduler` for Slurm, through scontrol, squeue and sacct. Slurm has no conditional update,
// so the dispatcher reads a node again just before it changes it.

#include <sstream>

#include "scheduler.hpp"

namespace sdcwatch::fleet {
namespace {

class Slurm final : public Scheduler {
 public:
  using Scheduler::Scheduler;

  /// Uses scontrol, since sinfo truncates large weights.
  void read_nodes(const Words& names) override {
    const bool is_one = names.size() == 1 && nodes_.contains(names[0]);
    std::istringstream lines(
        execute({"read Slurm's nodes", settings().scontrol + Words{"--all", "show", "nodes"} +
                                           (is_one ? names : Words{})}));
    if (!is_one) nodes_.clear();
    SlurmNode* node = nullptr;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("NodeName=")) node = &(nodes_[field(line, "NodeName=")] = {});
      if (node == nullptr) continue;
      if (line.starts_with("   State=")) {
        node->is_drained = field(line, "State=").find("DRAIN") != std::string::npos;
        node->is_down = field(line, "State=").starts_with("DOWN");
        node->weight = std::strtoll(field(line, "Weight=").c_str(), nullptr, 10);
      }
      if (line.starts_with("   Reason=")) node->reason = line.substr(10, line.rfind(" [") - 10);
    }
  }

  std::optional<std::vector<SchedulerStep>> steps_to(const Node& node, Mark mark) override {
    const auto found = nodes_.find(node.id);
    if (found == nodes_.end()) return std::nullopt;
    const SlurmNode& seen = found->second;
    const Words update = settings().scontrol + Words{"update", "NodeName=" + node.id};
    // The reason is parsed when it is read back, so it holds no user's text.
    const std::string reason =
        fmt::format("{}{}; see sdcwatch fleet explain {}", kPrefix, name_of(node.state), node.id);
    const bool is_own = seen.reason.starts_with(kPrefix);
    std::vector<SchedulerStep> steps;
    if (!seen.reason.empty() && !is_own) {
      steps.push_back({fmt::format("someone else has it out, and that stays ({})", seen.reason)});
    } else if (mark >= Mark::kClosed && (!seen.is_drained || seen.reason != reason)) {
      steps.push_back({fmt::format("drain it as {}", name_of(node.state)),
                       update + Words{"State=DRAIN", "Reason=" + reason}});
    } else if (mark < Mark::kClosed && seen.is_drained && is_own) {
      // A reboot leaves the node DOWN under our reason. A person who sets DOWN gives a reason of
      // their own, so this undoes nobody's change.
      steps.push_back(seen.is_down ? SchedulerStep{"resume it", update + Words{"State=RESUME"}}
                                   : SchedulerStep{"undrain it", update + Words{"State=UNDRAIN"}});
    }
    /// Added to a node's weight to have it filled last. Subtracting it restores the site's own
    /// weight.
    const bool is_avoided = seen.weight / kAvoidWeight == 1;
    if (mark == Mark::kAvoided ? seen.weight < kAvoidWeight : is_avoided) {
      steps.push_back(
          {is_avoided ? "restore its weight" : "raise its weight",
           update + Words{fmt::format("Weight={}",
                                      seen.weight + (is_avoided ? -kAvoidWeight : kAvoidWeight))}});
    }
    return steps;
  }

  std::vector<SchedulerStep> steps_to_empty(const std::string& node) override {
    return requeues(node, "RUNNING");
  }

  bool has_own_hold(const std::string& node) override {
    const auto found = nodes_.find(node);
    return found != nodes_.end() && found->second.is_drained &&
           found->second.reason.starts_with(kPrefix);
  }

  bool is_vacant(const std::string& node) override {
    return jobs_on(node, "RUNNING,SUSPENDED,STOPPED,CONFIGURING,COMPLETING").empty();
  }

  /// Slurm forgets a job `MinJobAge` after its end.
  std::vector<SchedulerStep> steps_to_requeue(const std::string& node,
                                              const std::string& job) override {
    std::vector<SchedulerStep> steps = requeues(node, "FAILED");
    std::erase_if(steps, [&](const SchedulerStep& step) { return step.words.back() != job; });
    return steps;
  }

  /// squeue knows a job until `MinJobAge` after its end. sacct knows older ones, but needs
  /// accounting, which many clusters lack, so its failure counts only if squeue knows none.
  Words nodes_used_by(const std::string& owner) override {
    std::string jobs = execute(
        {"read Slurm's jobs", settings().squeue + Words{"--all", "--noheader", "--states=all",
                                                        "--user=" + owner, "--format=%U|%N"}});
    try {
      jobs += execute(
          {"read Slurm's accounting",
           settings().sacct + Words{"--allocations", "--duplicates", "--noheader", "--parsable2",
                                    "--user=" + owner, "--format=UID,NodeList",
                                    fmt::format("--starttime=now-{}minutes",
                                                days(settings().rules.stale_days) / 60'000)}});
    } catch (const SchedulerError&) {
      if (host_lists_of(owner, jobs).empty()) throw;
    }
    return expand(host_lists_of(owner, jobs));
  }

 private:
  static constexpr std::string_view kPrefix = "sdcwatch: ";
  /// It is added to the node's own weight, which can so be told again.
  static constexpr std::int64_t kAvoidWeight = 1'000'000'000;

  struct SlurmNode {
    bool is_drained = false;
    bool is_down = false;
    std::int64_t weight = 0;
    std::string reason;
  };

  static std::string field(const std::string& line, std::string_view key) {
    const std::size_t found = line.find(key);
    if (found == std::string::npos) return {};
    const std::size_t first = found + key.size();
    return line.substr(first, line.find(' ', first) - first);
  }

  /// The host lists, such as `gpu-[1-4]`, in those lines `UID|LIST` that are the owner's. Slurm
  /// only warns of a `--user` that it does not know, so its own filter is not relied on.
  static std::set<std::string> host_lists_of(const std::string& owner, const std::string& jobs) {
    const std::string prefix = owner + '|';
    std::set<std::string> lists;
    std::istringstream lines(jobs);
    for (std::string line; std::getline(lines, line);) {
      // For a job that never ran, squeue prints no list, and sacct "None assigned".
      if (line.starts_with(prefix) && line != prefix && line.find(' ') == std::string::npos)
        lists.insert(line.substr(prefix.size()));
    }
    return lists;
  }

  [[nodiscard]] Words expand(const std::set<std::string>& lists) const {
    constexpr std::size_t kBatchBytes = 32 << 10;  // Linux takes up to 128 KiB in one argument.
    std::string names;
    for (auto next = lists.begin(); next != lists.end();) {
      std::string batch = *next++;
      while (next != lists.end() && batch.size() < kBatchBytes) batch += ',' + *next++;
      names += execute(
          {"expand Slurm's host lists", settings().scontrol + Words{"show", "hostnames", batch}});
    }
    return words_in(names);
  }

  [[nodiscard]] std::string ask_queue(const std::string& node, const std::string& states,
                                      const Words& more) const {
    return execute({"read Slurm's jobs",
                    settings().squeue +
                        Words{"--all", "--noheader", "--states=" + states, "--nodelist=" + node} +
                        more});
  }

  [[nodiscard]] Words jobs_on(const std::string& node, const std::string& states) const {
    std::istringstream ids(ask_queue(node, states, {"--format=%A"}));
    Words jobs;
    for (std::uint64_t id = 0; ids >> id;) jobs.push_back(std::to_string(id));
    return jobs;
  }

  /// The steps that requeue the node's jobs which have opted in. Each job's comment is read by
  /// itself, since in a list a comment with a line break could forge another job's line.
  [[nodiscard]] std::vector<SchedulerStep> requeues(const std::string& node,
                                                    const std::string& states) const {
    std::vector<SchedulerStep> steps;
    for (const std::string& job : jobs_on(node, states)) {
      if (ask_queue(node, states, {"--jobs=" + job, "--format=%k"}).find("sdcwatch:requeue") !=
          std::string::npos)
        steps.push_back(
            {"requeue job " + job, settings().scontrol + Words{"requeue", job}, {}, true});
    }
    return steps;
  }

  std::map<std::string, SlurmNode> nodes_;
};

}  // namespace

std::unique_ptr<Scheduler> make_slurm(const Settings& settings) {
  return std::make_unique<Slurm>(settings);
}

}  // namespace sdcwatch::fleet
