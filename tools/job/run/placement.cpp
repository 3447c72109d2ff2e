// The ways to go on are tried in the order of their cost: a spare GPU, a spare node of the
// allocation, fewer GPUs or nodes, and a new allocation.

#include "placement.hpp"

#include <fmt/ranges.h>

#include <sdcwatch/monitor/detail/settings/environment.hpp>

#include "common/launcher.hpp"
#include "gpus.hpp"
#include "job/render.hpp"
#include "slurm.hpp"

namespace sdcwatch::cli {
namespace {

using Way = Placement::Way;
using detail::environment;

/// The value of one of the launcher's options, which is found under any of `names`, and where that
/// value stands. The script's own arguments are not searched.
std::optional<std::pair<std::string, std::size_t>> option_in(
    const std::vector<std::string>& command, std::initializer_list<std::string_view> names) {
  for (std::size_t i = 1; i < command.size() && !command[i].ends_with(".py"); ++i) {
    for (const std::string_view name : names) {
      const std::string joined = std::string(name) + (name.starts_with("--") ? "=" : "");
      if (command[i] == name && i + 1 < command.size()) return std::pair(command[i + 1], i + 1);
      if (command[i].starts_with(joined)) return std::pair(command[i].substr(joined.size()), i);
    }
  }
  return std::nullopt;
}

/// The lower end of an option such as `--nnodes 2:4`. Empty unless it is a range.
std::optional<std::size_t> least_of(const std::vector<std::string>& command,
                                    std::initializer_list<std::string_view> names, char separator) {
  const auto option = option_in(command, names);
  if (!option || option->first.find(separator) == std::string::npos) return std::nullopt;
  return detail::parse_whole_number<std::size_t>(
      option->first.substr(0, option->first.find(separator)));
}

bool mentions(const std::vector<std::string>& command, std::string_view placeholder) {
  return std::ranges::any_of(command, [&](const std::string& word) {
    return word.find(placeholder) != std::string::npos;
  });
}

class Placer {
 public:
  Placer(const std::vector<std::string>& command, const JobStatus& status,
         const std::set<std::string>& own_nodes)
      : status_(status), own_nodes_(own_nodes) {
    result_.launch.command = command;
    if (!status.bad_devices.empty() || mentions(command, "{gpus}")) gpus_ = visible_gpus();
    for (const BadDevice& bad : status.bad_devices) result_.bad_nodes.insert(bad.node_id);
  }

  Placement place() {
    if (std::filesystem::path(command()[0]).filename() == "srun") {
      place_through_srun();
    } else {
      place_here();
    }
    if (result_.way == Way::kLaunch) fill_placeholders();
    return result_;
  }

 private:
  std::vector<std::string>& command() { return result_.launch.command; }

  [[nodiscard]] bool is_this_node(const std::string& node) const {
    return node == detail::first_of({environment("SDCWATCH_NODE_ID"),
                                     environment("SLURMD_NODENAME"), detail::host_name()});
  }

  [[nodiscard]] bool is(const VisibleGpu& gpu, const BadDevice& bad) const {
    if (bad.gpu_uuid.empty()) return false;
    if (gpu.uuid == bad.gpu_uuid) return true;
    // A label or an address says which card it is only on its own node.
    const bool is_here =
        is_this_node(bad.node_id) || (own_nodes_.size() == 1 && own_nodes_.contains(bad.node_id));
    const bool is_label = !bad.gpu_uuid.starts_with("GPU-");
    return (gpu.entry == bad.gpu_uuid && (is_here || gpu.uuid.empty())) ||
           (is_here && is_label && !gpu.uuid.empty() &&
            lower_case(gpu.pci_address) == lower_case(bad.pci_address));
  }

  void place_here() {
    const std::size_t visible = gpus_.size();
    bool is_node_lost = false;
    bool has_lost_another = false;  // The command has put ranks on a node that it cannot choose.
    for (const BadDevice& bad : status_.bad_devices) {
      const auto found =
          std::ranges::find_if(gpus_, [&](const VisibleGpu& gpu) { return is(gpu, bad); });
      if (found != gpus_.end()) {
        // The last takes its place, so that the other ranks keep their cards.
        *found = gpus_.back();
        gpus_.pop_back();
      } else if (is_this_node(bad.node_id)) {
        is_node_lost = is_node_lost || bad.gpu_uuid.empty() || visible == 0;
      } else if (own_nodes_.contains(bad.node_id)) {
        has_lost_another = true;
      }
    }
    const auto per_node = option_in(command(), {"--nproc-per-node", "--nproc_per_node"});
    const bool may_shrink = mentions(command(), "{gpus}") ||
                            (per_node && (per_node->first == "gpu" || per_node->first == "auto"));
    const bool has_spare = gpus_.size() >= status_.gpus_per_node;
    if (gpus_.size() != visible && !has_spare && (!may_shrink || gpus_.empty()))
      is_node_lost = true;
    if (is_node_lost || has_lost_another) return go_without_node(is_node_lost && !has_lost_another);
    if (gpus_.size() == visible) return;
    std::vector<std::string> entries;
    entries.reserve(gpus_.size());
    for (const VisibleGpu& gpu : gpus_) entries.push_back(gpu.entry);
    result_.launch.variables["CUDA_VISIBLE_DEVICES"] = fmt::format("{}", fmt::join(entries, ","));
    result_.note =
        has_spare ? "on a spare GPU" : "on " + count_of(gpus_.size(), "GPU") + " of this node";
  }

  void go_without_node(bool is_this_one) {
    const std::optional<std::size_t> least = least_of(command(), {"--nnodes"}, ':');
    const bool is_in_slurm = !environment("SLURM_JOB_ID").empty();
    if (is_this_one && least && (*least < status_.nodes || !is_in_slurm)) {
      result_.way = Way::kLeave;
      result_.note = "torchrun goes on with its other nodes";
    } else if (is_in_slurm) {
      result_.way = Way::kRequeue;
    } else if (is_this_one && !environment("KUBERNETES_SERVICE_HOST").empty()) {
      result_.way = Way::kLeave;
      result_.note = "Kubernetes is to replace the pod";
    } else {
      result_.way = Way::kNone;
      result_.note = is_this_one ? "this node has no spare GPU, and the command allows neither "
                                   "fewer GPUs nor fewer nodes"
                                 : "the command chooses its nodes by itself";
    }
  }

  void place_through_srun() {
    if (result_.bad_nodes.empty()) return;
    const std::set<std::string> allocated = allocated_nodes();
    std::vector<std::string> excluded;
    for (const std::string& node : result_.bad_nodes) {
      if (is_host_name(node) && (allocated.empty() || allocated.contains(node)))
        excluded.push_back(node);
    }
    if (excluded.empty()) return;
    const std::size_t left = allocated.size() - std::min(allocated.size(), excluded.size());
    const std::size_t needed = least_of(command(), {"--nodes", "-N"}, '-').value_or(status_.nodes);
    if (!allocated.empty() && left < needed) {
      result_.way = Way::kRequeue;
      return;
    }
    const std::string list = fmt::format("{}", fmt::join(excluded, ","));
    if (const auto own = option_in(command(), {"--exclude", "-x"})) {
      command()[own->second] += ',' + list;
    } else {
      command().insert(command().begin() + 1, "--exclude=" + list);
    }
    result_.note = allocated.empty() || left >= status_.nodes ? "on a spare node"
                                                              : "on " + count_of(left, "node");
  }

  void fill_placeholders() {
    const std::string checkpoint =
        detail::first_of({status_.resume.path, environment("SDCWATCH_RESUME_FROM")});
    if (!checkpoint.empty()) result_.launch.variables["SDCWATCH_RESUME_FROM"] = checkpoint;
    if (checkpoint.empty()) {
      std::erase_if(command(), [](const std::string& word) {
        return word.ends_with("={checkpoint}") && word.find(' ') == std::string::npos;
      });
    }
    for (std::string& word : command()) {
      const bool is_script = word.find_first_of(" \t\n") != std::string::npos &&
                             word.find("{checkpoint}") != std::string::npos;
      if (is_script && !checkpoint.empty() && for_shell(checkpoint) != checkpoint) {
        result_.way = Way::kNone;
        result_.note =
            "a shell would misread the checkpoint's path; write \"$SDCWATCH_RESUME_FROM\" in place "
            "of {checkpoint}";
      }
      word = replaced(replaced(word, "{gpus}", std::to_string(gpus_.size())), "{checkpoint}",
                      checkpoint);
    }
  }

  const JobStatus& status_;
  const std::set<std::string>& own_nodes_;
  std::vector<VisibleGpu> gpus_;
  Placement result_;
};

}  // namespace

Placement place(const std::vector<std::string>& command, const JobStatus& status,
                const std::set<std::string>& own_nodes) {
  return Placer(command, status, own_nodes).place();
}

}  // namespace sdcwatch::cli
