// Renders the outcomes of replays. docs/replay.md specifies the JSON.

#include "results.hpp"

#include "common/exit_status.hpp"
#include "files.hpp"
#include "job/render.hpp"

namespace sdcwatch::cli {
namespace {

Json device_json(const DeviceId& device) {
  return {{"node_id", device.node_id},
          {"gpu_uuid", or_null(device.gpu_uuid)},
          {"pci_address", or_null(device.pci_address)}};
}

Json devices_json(const Trace& trace) {
  Json devices = Json::array();
  for (const MemberTrace& member : trace.members) devices.push_back(device_json(member.device));
  return devices;
}

/// Whether a sound device's replay gave the job's own outputs. Empty if that is unknown.
std::optional<bool> matches_job(const ReplayOutcome& outcome) {
  const bool is_wrong = outcome.comparison.verdict == ReplayVerdict::kHardware;
  std::optional<bool> all;
  if (is_wrong && outcome.references.empty()) return all;
  for (const auto& member : (is_wrong ? outcome.references[0] : outcome.suspect).members) {
    if (member.matches_job) all = all.value_or(true) && *member.matches_job;
  }
  return all;
}

}  // namespace

int status_of(ReplayVerdict verdict) {
  if (verdict == ReplayVerdict::kHardware) return kFindings;
  return verdict == ReplayVerdict::kNotComparable ? kCannotJudge : kClean;
}

ReplayVerdict more_severe(ReplayVerdict one, ReplayVerdict other) {
  constexpr int kWeights[] = {3, 1, 0, 2};
  return kWeights[static_cast<int>(one)] >= kWeights[static_cast<int>(other)] ? one : other;
}

Json as_json(const ReplayOutcome& outcome) {
  const Comparison& found = outcome.comparison;
  const MemberTrace& member = outcome.suspect.members[found.member];
  const bool is_hardware = found.verdict == ReplayVerdict::kHardware;
  Json json = {
      {"verdict", name_of(found.verdict)},
      {"detail", found.detail},
      {"step", member.step},
      {"rank", is_hardware ? Json(member.rank) : Json()},
      {"device", is_hardware ? device_json(member.device) : Json()},
      {"operation", Json()},
      {"difference", Json()},
      {"sms", found.sms},
      {"runs", found.runs},
      {"failures", found.failures},
      {"rate_ruled_out",
       found.verdict == ReplayVerdict::kNotReproduced ? Json(rate_ruled_out(found.runs)) : Json()},
      {"matches_job", or_null(matches_job(outcome))},
      {"suspects", devices_json(outcome.suspect)},
      {"references", Json::array()},
      {"notes", found.notes}};
  for (const Trace& trace : outcome.references) json["references"].push_back(devices_json(trace));
  if (found.op) {
    const TracedOp& op = member.ops[*found.op];
    json["operation"] = {{"name", op.name}, {"module", op.module}, {"phase", op.phase},
                         {"call", op.call}, {"index", *found.op},  {"shape", op.shape}};
  }
  if (const auto& deviation = found.deviation) {
    json["difference"] = {{"elements", deviation->elements},
                          {"of", deviation->of},
                          {"first_element", deviation->first_element},
                          {"bits", fmt::format("{:#x}", deviation->bits)},
                          {"largest", deviation->largest},
                          {"non_finite", deviation->non_finite},
                          {"period", or_null(deviation->period)}};
  }
  return json;
}

Json as_json(const ReplayOutcome& outcome, const std::string& capture, const std::string& kept) {
  Json json = as_json(outcome);
  json.update({{"capture", capture}, {"kept", or_null(kept)}});
  return json;
}

std::string labelled(std::string_view label, const std::string& value) {
  return fmt::format("  {:<11}{}\n", label, for_terminal(value));
}

std::string as_text(const ReplayOutcome& outcome, const std::string& capture,
                    const std::string& kept) {
  return as_text(outcome) + labelled("capture:", capture) +
         (kept.empty() ? "" : labelled("kept:", kept));
}

std::string as_text(const ReplayOutcome& outcome) {
  const Comparison& found = outcome.comparison;
  const MemberTrace& member = outcome.suspect.members[found.member];
  std::string verdict(name_of(found.verdict));
  std::ranges::replace(verdict, '_', ' ');
  std::string text = fmt::format("verdict: {} (step {})\n", verdict, member.step);

  if (found.verdict == ReplayVerdict::kHardware) {
    const TracedOp& op = member.ops[found.op.value_or(0)];
    const auto& [node, uuid, pci] = member.device;
    text += labelled("device:", fmt::format("{}, with the work of rank {}",
                                            describe_device(node, uuid, pci), member.rank));
    text +=
        labelled("operation:", fmt::format("{} (microbatch {}, {})", op.site(), op.call, op.shape));
  }
  text += labelled("seen:", found.detail);
  for (const std::string& note : found.notes) text += labelled("note:", note);
  if (found.verdict == ReplayVerdict::kHardware && !found.deviation && !outcome.references.empty())
    text += labelled(
        "note:",
        "to see which bits differ, trace each device again with --like and the other device's "
        "trace");
  return text;
}

std::string keep_operation(const ReplayOutcome& outcome, const std::filesystem::path& folder) {
  const Comparison& found = outcome.comparison;
  const MemberTrace& member = outcome.suspect.members[found.member];
  const std::filesystem::path source = kept_operation(outcome.suspect, found.member);
  if (found.verdict != ReplayVerdict::kHardware || !member.kept || member.kept->op != found.op ||
      !exists(source))
    return {};
  std::string bytes(file_size(source), '\0');
  detail::File::open(source).read_at(0, bytes.data(), bytes.size());
  const std::filesystem::path path =
      folder / fmt::format("step{}-rank{}-operation-{:016x}.safetensors", member.step, member.rank,
                           detail::mix(detail::hash_text(member.subject), member.kept->op));
  detail::write_whole(path, bytes, 0600);
  return path.string();
}

}  // namespace sdcwatch::cli
