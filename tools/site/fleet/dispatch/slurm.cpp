// The `Scheduler` for Slurm, through scontrol, squeue and sacct. Slurm has no conditional update,
// so the dispatcher reads a node again just before it changes it.
//
// A node has one DRAIN flag and one reason, which sdcwatch shares with Slurm and its operators:
//
//   sdcwatch: STATE; see sdcwatch fleet explain NODE[; before: EARLIER][ : LATER]...
//
// EARLIER is the reason of a node that was DOWN, but not drained, when sdcwatch came. Slurm appends
// each LATER cause by itself. Both are kept, and are handed back at the release.

#include <sstream>

#include "common/text.hpp"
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
        node->state = field(line, "State=");
        node->weight = std::strtoll(field(line, "Weight=").c_str(), nullptr, 10);
      }
      if (line.starts_with("   NextState=")) node->next_state = field(line, "NextState=");
      if (line.starts_with("   Reason=")) node->reason = line.substr(10, line.rfind(" [") - 10);
    }
  }

  std::optional<std::vector<SchedulerStep>> steps_to(const Node& node, Mark mark) override {
    const auto found = nodes_.find(node.id);
    if (found == nodes_.end()) return std::nullopt;
    const SlurmNode& seen = found->second;
    const Words update = settings().scontrol + Words{"update", "NodeName=" + node.id};
    std::vector<SchedulerStep> steps =
        mark >= Mark::kClosed ? steps_to_drain(node, seen, update) : steps_to_release(seen, update);
    const bool is_avoided = seen.weight / kAvoidWeight == 1;
    if (mark == Mark::kAvoided ? seen.weight < kAvoidWeight : is_avoided) {
      steps.push_back(
          {is_avoided ? "restore its weight" : "raise its weight",
           update + Words{fmt::format("Weight={}",
                                      seen.weight + (is_avoided ? -kAvoidWeight : kAvoidWeight))}});
    }
    return steps;
  }

  /// Most nodes that are out are idle, and need no squeue.
  std::vector<SchedulerStep> steps_to_empty(const std::string& node) override {
    const SlurmNode& seen = nodes_[node];
    if (seen.has("IDLE") || seen.has("DOWN")) return {};
    return requeues(node, "RUNNING");
  }

  bool has_own_hold(const std::string& node) override {
    const auto found = nodes_.find(node);
    if (found == nodes_.end()) return false;
    const SlurmNode& seen = found->second;
    return seen.has("DRAIN") && seen.is_own() &&
           !(seen.has("DOWN") && seen.causes().starts_with(kBefore));
  }

  bool is_vacant(const std::string& node) override {
    return jobs_on(node, "RUNNING,SUSPENDED,STOPPED,CONFIGURING,COMPLETING").empty();
  }

  /// Slurm forgets a job `MinJobAge` after its end.
  std::vector<SchedulerStep> steps_to_requeue(const std::string& node,
                                              const std::string& job) override {
    return requeues(node, "FAILED", job);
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
  static constexpr std::string_view kBefore = "; before: ";
  static constexpr std::string_view kLater = " : ";
  /// Added to a node's weight to have it filled last. Subtracting it restores the site's own
  /// weight.
  static constexpr std::int64_t kAvoidWeight = 1'000'000'000;

  struct SlurmNode {
    std::string state;       ///< With its flags, as in `DOWN+DRAIN+NOT_RESPONDING`.
    std::string next_state;  ///< What Slurm will set after a reboot that was asked for.
    std::int64_t weight = 0;
    std::string reason;

    [[nodiscard]] bool has(std::string_view flag) const {
      return state.find(flag) != std::string::npos;
    }
    [[nodiscard]] bool is_own() const { return reason.starts_with(kPrefix); }
    /// Whether someone else has drained it. FAIL is a kind of drain, which DRAIN would replace.
    [[nodiscard]] bool is_drained_by_another() const {
      return has("FAIL") || (has("DRAIN") && !is_own());
    }
    /// What is not ours in the reason, as it stands after our own text.
    [[nodiscard]] std::string causes() const {
      if (!is_own()) return reason.empty() ? "" : std::string(kBefore) + reason;
      return reason.substr(std::min({reason.size(), reason.find(kBefore), reason.find(kLater)}));
    }
  };

  /// One job, or one task of an array.
  struct Job {
    std::string number;  ///< SLURM_JOB_ID. An array's last task has the number of the whole array.
    /// `ARRAY_TASK` for a task, `LEADER+OFFSET` for a part of a job, else the number.
    std::string name;
    bool can_requeue = false;
  };

  static SchedulerStep remark_on_drain(const SlurmNode& seen) {
    return {fmt::format("someone else has it out, and that stays ({})", seen.reason)};
  }

  /// DOWN is not enough to hold a node, since Slurm may end that as soon as the node answers.
  static std::vector<SchedulerStep> steps_to_drain(const Node& node, const SlurmNode& seen,
                                                   const Words& update) {
    const std::string reason = fmt::format("{}{}; see sdcwatch fleet explain {}{}", kPrefix,
                                           name_of(node.state), node.id, seen.causes());
    std::vector<SchedulerStep> steps;
    if (seen.is_drained_by_another()) {
      steps.push_back(remark_on_drain(seen));
    } else if (!seen.has("DRAIN") || seen.reason != reason) {
      steps.push_back({fmt::format("drain it as {}", name_of(node.state)),
                       update + Words{"State=DRAIN", "Reason=" + reason}});
    }
    if (!seen.next_state.empty() && !seen.next_state.starts_with("DOWN"))
      steps.push_back(
          {.what = "Slurm will undrain it after its reboot, and a job may start before the next "
                   "pass; use scontrol cancel_reboot, and reboot it with nextstate=DOWN",
           .is_alert = true});
    return steps;
  }

  static std::vector<SchedulerStep> steps_to_release(const SlurmNode& seen, const Words& update) {
    if (!seen.is_own()) {
      if (seen.reason.empty()) return {};
      // `scontrol reboot reason=TEXT` replaces our reason and keeps our drain, which then cannot be
      // told from an operator's.
      SchedulerStep remark = remark_on_drain(seen);
      remark.is_alert = seen.has("DRAIN") && seen.reason.ends_with("reboot issued");
      return {remark};
    }
    if (!seen.has("DOWN")) return {{"undrain it", update + Words{"State=UNDRAIN"}}};
    // A reboot during the repair leaves the node DOWN, which is ours to end once the node answers.
    const std::string causes = seen.causes();
    const auto is_of_reboot = [](std::string_view cause) {
      return cause == "Not responding" || cause == "reboot issued";
    };
    if (causes.empty() || (std::ranges::all_of(cli::split(causes, ":"), is_of_reboot) &&
                           !seen.has("NOT_RESPONDING") && !seen.has("REBOOT")))
      return {{"resume it", update + Words{"State=RESUME"}}};
    const std::string theirs =
        causes.substr((causes.starts_with(kBefore) ? kBefore : kLater).size());
    return {{fmt::format("undrain it, and leave it down ({})", theirs),
             update + Words{"State=UNDRAIN", "Reason=" + theirs}}};
  }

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

  [[nodiscard]] std::vector<Job> jobs_on(const std::string& node, const std::string& states) const {
    std::istringstream fields(ask_queue(
        node, states, {"--array", "--Format=JobID:24,JobArrayID:48,Requeue:4,BatchFlag:8"}));
    std::vector<Job> jobs;
    for (std::string number, name, requeue, batch; fields >> number >> name >> requeue >> batch;)
      jobs.push_back({number, name, requeue != "0" && batch != "0"});
    return jobs;
  }

  /// The steps that requeue the node's jobs which have opted in, or just the job `only`. Each job's
  /// comment is read by itself, since in a list a comment with a line break could forge another
  /// job's line.
  [[nodiscard]] std::vector<SchedulerStep> requeues(const std::string& node,
                                                    const std::string& states,
                                                    const std::string& only = {}) const {
    std::vector<SchedulerStep> steps;
    for (const Job& job : jobs_on(node, states)) {
      if (!only.empty() && only != job.number && only != job.name) continue;
      if (ask_queue(node, states, {"--jobs=" + job.name, "--format=%k"}).find("sdcwatch:requeue") ==
          std::string::npos)
        continue;
      const std::string whole =
          job.name.substr(0, job.name.find('+'));  // Slurm requeues no part alone.
      steps.push_back(job.can_requeue
                          ? SchedulerStep{"requeue job " + whole,
                                          settings().scontrol + Words{"requeue", whole},
                                          {},
                                          true}
                          : SchedulerStep{fmt::format(
                                "job {} has opted in, but Slurm does not requeue it", job.name)});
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
