// Runs scontrol. It inherits the supervisor's blocked signals, and so outlives the SIGTERM that a
// requeue brings.

#include "slurm.hpp"

#include <fmt/ranges.h>

#include <sdcwatch/monitor/detail/settings/environment.hpp>

#include "common/launcher.hpp"
#include "common/process.hpp"

namespace sdcwatch::cli {
namespace {

std::string scontrol(std::vector<std::string> words) {
  words.insert(words.begin(), "scontrol");
  const CommandResult ended = execute({words});
  if (!ended.failure.empty())
    throw Error(fmt::format("{} has failed: {}", fmt::join(words, " "), ended.failure));
  return ended.out;
}

}  // namespace

std::set<std::string> allocated_nodes() {
  const std::string list = detail::environment("SLURM_JOB_NODELIST");
  if (list.empty()) return {};
  const std::string names = scontrol({"show", "hostnames", list});
  std::set<std::string> nodes;
  for (const std::string_view name : split(names, "\n")) nodes.emplace(name);
  return nodes;
}

void requeue_without(const std::set<std::string>& nodes) {
  using detail::environment;
  // The last task of an array has the array's own id, which alone would name all its tasks.
  const std::string task = environment("SLURM_ARRAY_TASK_ID");
  const std::string job =
      task.empty() ? environment("SLURM_JOB_ID") : environment("SLURM_ARRAY_JOB_ID") + '_' + task;
  std::vector<std::string> excluded;
  std::ranges::copy_if(nodes, std::back_inserter(excluded), is_host_name);
  const std::string record = scontrol({"show", "job", job});
  constexpr std::string_view kField = "ExcNodeList=";
  for (const std::string_view line : split(record, "\n")) {
    const std::size_t at = line.find(kField);
    if (!line.starts_with("ReqNodeList=") || at == std::string::npos) continue;
    const std::string_view before = line.substr(at + kField.size());
    if (!before.empty() && before != "(null)") excluded.emplace_back(before);
  }
  // Only a pending job's nodes can be changed. It is held meanwhile, and stays so if that fails.
  scontrol({"requeuehold", job});
  scontrol({"update", "JobId=" + job, fmt::format("{}{}", kField, fmt::join(excluded, ","))});
  scontrol({"release", job});
}

}  // namespace sdcwatch::cli
