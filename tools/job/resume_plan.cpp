// Holds the checkpoints that the logs name against the disk, and builds the resume plan.

#include "resume_plan.hpp"

#include <fmt/ranges.h>
#include <sys/stat.h>

#include "job/replay/files.hpp"
#include "judging.hpp"

namespace sdcwatch::cli {
namespace {

/// "unfinished", "missing" or "changed" if the part is not on disk as it was saved. Otherwise
/// empty.
std::string damage_to(const detail::SavedPart& part) {
  using detail::Saver;
  const detail::CheckpointEntry& saved = part.last;
  if (part.unfinished > 0) return "unfinished";
  if (saved.path.find("://") != std::string::npos) return {};  // A URL is assumed to be intact.
  struct stat status{};
  if (::stat(saved.path.c_str(), &status) != 0) return "missing";
  if (saved.saver == Saver::kFile) {
    // Some file systems, and some ways of copying, keep only whole seconds.
    const auto [seconds, rest] =
        std::lldiv(static_cast<long long>(saved.modified_ns), 1'000'000'000);
    const timespec now = status.st_mtim;
    const bool is_same = static_cast<std::uint64_t>(status.st_size) == saved.bytes &&
                         now.tv_sec == seconds && (now.tv_nsec == rest || now.tv_nsec == 0);
    return is_same ? "" : "changed";
  }
  std::error_code ignored;
  const bool lacks_marker = saved.saver == Saver::kMegatron &&
                            !exists(std::filesystem::path(saved.path) / "metadata.json", ignored);
  return lacks_marker ? "unfinished" : "";
}

/// A checkpoint, with its `state` and `paths` as the JSON gives them.
struct CheckedCheckpoint {
  const detail::Checkpoint* checkpoint;
  std::string state;
  std::vector<std::string> paths;
};

/// The paths to print. Several files are replaced by their folder, unless that holds other
/// checkpoints too. `all` maps every saved path to its checkpoint.
std::vector<std::string> paths_of(
    const detail::Checkpoint& checkpoint,
    const std::multimap<std::string, const detail::Checkpoint*>& all) {
  std::vector<std::string> paths;
  paths.reserve(checkpoint.parts.size());
  for (const detail::SavedPart& part : checkpoint.parts) paths.push_back(part.last.path);
  std::ranges::sort(paths);
  if (paths.size() == 1) return paths;
  std::string folder(paths[0].begin(), std::ranges::mismatch(paths[0], paths.back()).in1);
  folder.resize(folder.rfind('/') + 1);
  for (auto at = all.lower_bound(folder); at != all.end() && at->first.starts_with(folder); ++at) {
    if (at->second != &checkpoint) return paths;
  }
  return folder.size() <= 1 ? paths : std::vector{folder.substr(0, folder.size() - 1)};
}

std::vector<CheckedCheckpoint> inspect(const std::vector<detail::Checkpoint>& checkpoints) {
  std::multimap<std::string, const detail::Checkpoint*> all;
  for (const detail::Checkpoint& checkpoint : checkpoints) {
    for (const detail::SavedPart& part : checkpoint.parts) all.emplace(part.last.path, &checkpoint);
  }
  std::vector<CheckedCheckpoint> listed;
  for (const detail::Checkpoint& checkpoint : checkpoints) {
    std::string state;
    for (const detail::SavedPart& part : checkpoint.parts) {
      if (state.empty()) state = damage_to(part);
    }
    if (state.empty()) state = checkpoint.is_cleared ? "cleared" : "may_be_tainted";
    listed.push_back({&checkpoint, state, paths_of(checkpoint, all)});
  }
  return listed;
}

struct Exclusion {
  std::set<std::string> nodes;
  std::set<std::string> devices;
  std::vector<std::string> commands;
};

/// The nodes and GPUs with a proof against them, and commands that leave them out.
Exclusion exclusion_for(const Verdict& verdict, const std::vector<detail::Attempt>& attempts) {
  Exclusion out;
  for (const Finding& finding : verdict.findings) {
    if (finding.grade != Grade::kProof || finding.component != Component::kGpu) continue;
    out.nodes.insert(finding.node_id);
    if (!finding.gpu_uuid.empty()) out.devices.insert(finding.gpu_uuid);
  }
  if (out.nodes.empty()) return out;
  out.commands.push_back(fmt::format(
      "sbatch {} JOB_SCRIPT", for_shell(fmt::format("--exclude={}", fmt::join(out.nodes, ",")))));
  for (const std::string& node : out.nodes) {
    out.commands.push_back("kubectl cordon -- " + for_shell(node));
    std::vector<std::string> others;
    for (const auto& log : attempts.back()) {
      const detail::Identity& who = log->identity;
      if (who.node_id == node && who.gpu_uuid.starts_with("GPU-") &&
          !out.devices.contains(who.gpu_uuid) && std::ranges::count(others, who.gpu_uuid) == 0) {
        others.push_back(who.gpu_uuid);
      }
    }
    if (others.empty()) continue;
    out.commands.push_back(fmt::format(
        "CUDA_VISIBLE_DEVICES={} torchrun --nproc-per-node {} ...  # on {}",
        for_shell(fmt::format("{}", fmt::join(others, ","))), others.size(), for_terminal(node)));
  }
  return out;
}

/// The steps with a captured NaN or spike that no replay has judged. A spike is not a finding, so
/// its step counts as clean until a replay says otherwise.
std::set<std::uint64_t> undiagnosed_steps(const std::filesystem::path& folder,
                                          const detail::JudgedJob& job) {
  const auto run_ids = job.identities_by_run_id();
  std::set<std::uint64_t> steps;
  if (!exists(folder)) return steps;
  for (const std::filesystem::path& path : find_captures(folder)) {
    try {
      const detail::CaptureInfo capture = read_capture(path);
      if (capture.is_of_anomaly() && !capture.members.empty() &&
          run_ids.contains(capture.members[0].who.run)) {
        steps.insert(capture.step);
      }
    } catch (const std::runtime_error&) {
      continue;  // It may be another user's. `diagnose` names what it cannot read.
    }
  }
  for (const auto& [name, diagnosis] : job.diagnoses) {
    if (run_ids.contains(diagnosis.run) &&
        diagnosis.verdict != detail::ReplayVerdict::kNotComparable)
      steps.erase(diagnosis.step);
  }
  return steps;
}

/// Reasons why the plan may be wrong.
std::vector<std::string> warnings_on(const detail::JudgedJob& job) {
  std::vector<std::string> warnings;
  for (const Gap& gap : job.verdict.gaps) {
    // These two gaps need no warning, since no step after them is cleared.
    if (gap.kind != "not_closed" && gap.kind != "left_early")
      warnings.push_back(fmt::format("evidence is missing ({}): {}", gap.kind, gap.detail));
  }
  const std::vector<detail::AttemptVerdict>& attempts = job.attempt_verdicts;
  for (std::size_t i = 1; i < attempts.size(); ++i) {
    if (attempts[i].resumed_at > attempts[0].resumed_at || attempts[i - 1].saved.empty() ||
        static_cast<detail::Step>(attempts[i - 1].saved.back().last.step) - 1 <=
            attempts[i - 1].last_clean)
      continue;
    warnings.push_back(
        fmt::format("attempt {} counts its steps afresh; if it loaded a checkpoint of the attempt "
                    "before, it may be tainted too (set first_step when resuming)",
                    i));
  }
  return warnings;
}

Json checkpoint_json(const CheckedCheckpoint& each) {
  return {{"paths", each.paths},
          {"step", each.checkpoint->step},
          {"attempt", each.checkpoint->attempt},
          {"saver", name_of(each.checkpoint->parts[0].last.saver)},
          {"state", each.state},
          {"is_cleared", each.checkpoint->is_cleared},
          {"overwritten", each.checkpoint->overwritten}};
}

}  // namespace

Json resume_plan(const std::string& folder, const detail::JudgedJob& job) {
  const Verdict& verdict = job.verdict;
  const Exclusion exclusion = exclusion_for(verdict, job.attempts);
  const std::vector<detail::Checkpoint> checkpoints = list_checkpoints(job.attempt_verdicts);
  const std::vector<CheckedCheckpoint> listed = inspect(checkpoints);
  const auto best = std::ranges::find(listed, "cleared", &CheckedCheckpoint::state);
  std::set<std::uint64_t> spike_steps;
  if (best != listed.end()) {
    spike_steps = undiagnosed_steps(capture_folder(folder), job);
    spike_steps.erase(spike_steps.lower_bound(best->checkpoint->step), spike_steps.end());
  }
  Json json = {{"format", 1},
               {"verdict", to_string(verdict.outcome())},
               {"has_numeric_findings",
                std::ranges::count(verdict.findings, FindingKind::kNumeric, &Finding::kind) != 0},
               {"last_clean_step", or_null(verdict.last_clean_step)},
               {"resume_from", best != listed.end() ? checkpoint_json(*best) : Json()},
               {"checkpoints", Json::array()},
               {"undiagnosed_steps", spike_steps},
               {"warnings", warnings_on(job)},
               {"bad_nodes", exclusion.nodes},
               {"bad_devices", exclusion.devices},
               {"commands", exclusion.commands}};
  for (const CheckedCheckpoint& each : listed) json["checkpoints"].push_back(checkpoint_json(each));
  return json;
}

}  // namespace sdcwatch::cli
