// Holds the checkpoints that the logs name against the disk, and builds the resume plan.

#include "resume_plan.hpp"

#include <fmt/ranges.h>

#include <sdcwatch/evidence/stamp.hpp>

#include "job/replay/files.hpp"
#include "judging.hpp"

namespace sdcwatch::cli {
namespace {

/// Why a checkpoint is not on disk as it was saved.
struct Damage {
  std::string state;  ///< "unfinished", "missing" or "changed". Empty if there is none.
  std::string why{};
};

Damage damage_to(const detail::SavedPart& part) {
  const detail::CheckpointEntry& saved = part.last;
  Damage unfinished{"unfinished", fmt::format("the save of {} has not ended", saved.path)};
  if (part.unfinished > 0) return unfinished;
  if (detail::is_url(saved.path)) return {};
  const std::optional<detail::FileStamp> now = detail::size_and_time_of(saved.path);
  if (!now) return {"missing", fmt::format("{} is gone", saved.path)};
  if (saved.stamp.modified_ns != 0 && !now->is_unchanged_since(saved.stamp))
    return {"changed", fmt::format("{} has been written since", saved.path)};
  std::error_code ignored;
  const bool lacks_marker = saved.saver == detail::Saver::kMegatron &&
                            !exists(std::filesystem::path(saved.path) / "metadata.json", ignored);
  return lacks_marker ? unfinished : Damage{};
}

/// The parts that a job would resume from: those that its framework has named, or one whole file of
/// several alike, as Lightning's `last.ckpt` is, or else all.
std::vector<detail::SavedPart> parts_to_resume(std::vector<detail::SavedPart> parts) {
  using detail::Extent;
  using detail::SavedPart;
  const auto is_entry_point = [](const SavedPart& part) {
    return part.last.extent == Extent::kEntryPoint;
  };
  if (std::ranges::any_of(parts, is_entry_point)) std::erase_if(parts, std::not_fn(is_entry_point));
  std::ranges::sort(parts, {}, [](const SavedPart& part) { return part.last.path; });
  const auto is_alternative = [&](const SavedPart& part) {
    return part.last.extent == Extent::kWhole && part.rank == parts[0].rank;
  };
  if (!std::ranges::all_of(parts, is_alternative)) return parts;
  const auto intact = std::ranges::find_if(
      parts, [](const SavedPart& part) { return damage_to(part).state.empty(); });
  return {intact != parts.end() ? *intact : parts[0]};
}

/// A checkpoint, with its `state`, `why` and `paths` as the JSON gives them.
struct CheckedCheckpoint {
  const detail::Checkpoint* checkpoint;
  detail::Saver saver;
  std::string state;
  std::string why;
  std::vector<std::string> paths;
};

/// Transformers and PEFT load the folder that has their configuration, and not its file of weights.
std::string pretrained_folder_or(const std::filesystem::path& file) {
  const std::string name = file.stem();
  const char* marker = name == "adapter_model" ? "adapter_config.json" : "config.json";
  std::error_code ignored;
  const bool is_theirs = name == "adapter_model" || name == "model" || name == "pytorch_model";
  return is_theirs && file.extension() != ".pt" && exists(file.parent_path() / marker, ignored)
             ? file.parent_path()
             : file;
}

/// The paths to print. Several files are replaced by their folder, unless that holds other
/// checkpoints too. `all` maps every saved path to its checkpoint.
std::vector<std::string> paths_of(
    const detail::Checkpoint& checkpoint, const std::vector<detail::SavedPart>& parts,
    const std::multimap<std::string, const detail::Checkpoint*>& all) {
  std::vector<std::string> paths;
  paths.reserve(parts.size());
  for (const detail::SavedPart& part : parts) paths.push_back(part.last.path);
  if (paths.size() == 1) return {pretrained_folder_or(paths[0])};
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
    const std::vector<detail::SavedPart> parts = parts_to_resume(checkpoint.parts);
    Damage damage;
    for (const detail::SavedPart& part : parts) {
      if (damage.state.empty()) damage = damage_to(part);
    }
    if (damage.state.empty())
      damage = {checkpoint.doubts.empty() ? "cleared" : "may_be_tainted", checkpoint.why};
    listed.push_back({&checkpoint, parts[0].last.saver, damage.state, damage.why,
                      paths_of(checkpoint, parts, all)});
  }
  return listed;
}

struct Exclusion {
  std::set<std::string> nodes;
  std::set<std::string> devices;
  std::vector<std::string> commands;
};

/// The nodes and GPUs with a proof against them, and commands that leave them out.
Exclusion exclusion_for(const detail::JudgedJob& job) {
  Exclusion out;
  std::vector<Finding> findings = job.other_findings;
  for (const detail::AttemptVerdict& attempt : job.attempt_verdicts)
    findings.insert(findings.end(), attempt.findings.begin(), attempt.findings.end());
  for (const Finding& finding : findings) {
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
    for (const auto& log : job.attempts.back()) {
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
    // No step after the first three is cleared, and the last has a warning of its own.
    constexpr std::string_view kTold[] = {"not_closed", "left_early", "crashed", "unknown_start"};
    if (std::ranges::count(kTold, gap.kind) == 0)
      warnings.push_back(fmt::format("evidence is missing ({}): {}", gap.kind, gap.detail));
  }
  for (const detail::AttemptStart& start : job.starts) {
    if (start.is_warning) warnings.push_back(start.text);
  }
  return warnings;
}

Json checkpoint_json(const CheckedCheckpoint& each) {
  const detail::Checkpoint& checkpoint = *each.checkpoint;
  Json accepted;
  if (const auto& decision = checkpoint.decision) {
    accepted = {{"path", decision->path},
                {"user", decision->user},
                {"reason", decision->reason},
                {"unix_ms", decision->unix_ms}};
  }
  return {{"paths", each.paths},
          {"step", static_cast<detail::Step>(checkpoint.step) + checkpoint.offset},
          {"attempt", checkpoint.attempt},
          {"saver", name_of(each.saver)},
          {"state", each.state},
          {"is_cleared", checkpoint.doubts.empty()},
          {"why", each.why},
          {"steps_in_doubt", std::get<detail::Step>(checkpoint.risk)},
          {"accepted", accepted},
          {"overwritten", checkpoint.overwritten}};
}

/// Of the checkpoints that are intact, the one with the least risk, and of those the newest.
Json safest_of(const std::vector<CheckedCheckpoint>& listed) {
  const CheckedCheckpoint* safest = nullptr;
  for (const CheckedCheckpoint& each : listed) {
    if (each.state == "may_be_tainted" &&
        (safest == nullptr || each.checkpoint->risk < safest->checkpoint->risk))
      safest = &each;
  }
  return safest != nullptr ? checkpoint_json(*safest) : Json();
}

}  // namespace

const detail::Checkpoint* checkpoint_at(const detail::JudgedJob& job, const std::string& path) {
  const std::uint64_t sample = detail::is_url(path) ? 0 : detail::stamp_of(path).sample;
  const auto is_at_path = [&](const std::string& saved) {
    std::error_code ignored;
    return saved == path || std::filesystem::equivalent(saved, path, ignored);
  };
  const detail::Checkpoint* original = nullptr;
  for (const CheckedCheckpoint& each : inspect(job.checkpoints)) {
    bool is_here = std::ranges::any_of(each.paths, is_at_path);
    for (const detail::SavedPart& part : each.checkpoint->parts) {
      is_here = is_here || is_at_path(part.last.path);
      if (sample != 0 && sample == part.last.stamp.sample && original == nullptr)
        original = each.checkpoint;
    }
    if (is_here && each.state == "unfinished")
      throw ConfigError(fmt::format("cannot accept {}: {}", path, each.why));
    if (is_here && each.state != "changed") return each.checkpoint;
  }
  return original;
}

Json resume_plan(const std::string& folder, const detail::JudgedJob& job) {
  const Verdict& verdict = job.verdict;
  const Exclusion exclusion = exclusion_for(job);
  const std::vector<CheckedCheckpoint> listed = inspect(job.checkpoints);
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
               {"last_clean_step", or_null(job.last_clean_step)},
               {"resume_from", best != listed.end() ? checkpoint_json(*best) : Json()},
               {"safest", best == listed.end() ? safest_of(listed) : Json()},
               {"checkpoints", Json::array()},
               {"starts", Json::array()},
               {"undiagnosed_steps", spike_steps},
               {"warnings", warnings_on(job)},
               {"bad_nodes", exclusion.nodes},
               {"bad_devices", exclusion.devices},
               {"commands", exclusion.commands}};
  for (const CheckedCheckpoint& each : listed) json["checkpoints"].push_back(checkpoint_json(each));
  for (const detail::AttemptStart& start : job.starts) {
    const std::size_t attempt = json["starts"].size();
    json["starts"].push_back({{"attempt", attempt},
                              {"job_id", job.attempts[attempt][0]->identity.job_id},
                              {"step", start.step},
                              {"basis", start.basis},
                              {"parent", or_null(start.parent)},
                              {"path", start.path.empty() ? Json() : Json(start.path)},
                              {"text", start.text}});
  }
  return json;
}

}  // namespace sdcwatch::cli
