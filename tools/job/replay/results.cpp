#include "results.hpp"

#include "common/exit_status.hpp"
#include "files.hpp"

namespace sdcwatch::cli {
namespace {

using detail::ReplayVerdict;

std::string seat_text(const detail::DeviceId& seat) {
  std::string text = "node " + seat.node_id;
  for (const std::string& part : {seat.gpu_uuid, seat.pci_address}) {
    if (!part.empty()) text += ", " + part;
  }
  return text;
}

Json seat_json(const detail::DeviceId& seat) {
  return {{"node_id", seat.node_id},
          {"gpu_uuid", or_null(seat.gpu_uuid)},
          {"pci_address", or_null(seat.pci_address)}};
}

Json seats_json(const detail::Trace& trace) {
  Json seats = Json::array();
  for (const detail::MemberTrace& member : trace.members) seats.push_back(seat_json(member.seat));
  return seats;
}

std::optional<bool> matches_job(const detail::ReplayPlan& examination) {
  const bool is_wrong = examination.comparison.verdict == ReplayVerdict::kHardware;
  std::optional<bool> all;
  for (const auto& member : (is_wrong ? examination.references[0] : examination.suspect).members) {
    if (member.matches_job) all = all.value_or(true) && *member.matches_job;
  }
  return all;
}

}  // namespace

int status_of(ReplayVerdict verdict) {
  if (verdict == ReplayVerdict::kHardware) return kFindings;
  return verdict == ReplayVerdict::kNotComparable ? kCannotJudge : kClean;
}

ReplayVerdict gravest(ReplayVerdict one, ReplayVerdict other) {
  constexpr int kWeights[] = {3, 1, 0, 2};
  return kWeights[static_cast<int>(one)] >= kWeights[static_cast<int>(other)] ? one : other;
}

Json as_json(const detail::ReplayPlan& examination) {
  const detail::Comparison& found = examination.comparison;
  const detail::MemberTrace& member = examination.suspect.members[found.member];
  const bool is_hardware = found.verdict == ReplayVerdict::kHardware;
  Json json = {{"verdict", name_of(found.verdict)},
               {"detail", found.detail},
               {"step", member.step},
               {"rank", is_hardware ? Json(member.rank) : Json()},
               {"device", is_hardware ? seat_json(member.seat) : Json()},
               {"operation", Json()},
               {"difference", Json()},
               {"runs", found.runs},
               {"failures", found.failures},
               {"rate_ruled_out", found.verdict == ReplayVerdict::kNotReproduced
                                      ? Json(detail::rate_ruled_out(found.runs))
                                      : Json()},
               {"matches_job", or_null(matches_job(examination))},
               {"suspects", seats_json(examination.suspect)},
               {"references", Json::array()},
               {"notes", found.notes}};
  for (const detail::Trace& trace : examination.references)
    json["references"].push_back(seats_json(trace));
  if (found.op) {
    const detail::TracedOp& op = member.ops[*found.op];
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

std::string as_text(const detail::ReplayPlan& examination) {
  const detail::Comparison& found = examination.comparison;
  const detail::MemberTrace& member = examination.suspect.members[found.member];
  std::string verdict(name_of(found.verdict));
  std::ranges::replace(verdict, '_', ' ');
  std::string text = fmt::format("verdict: {} (step {})\n", verdict, member.step);
  const auto line = [&](std::string_view label, const std::string& value) {
    text += fmt::format("  {:<11}{}\n", label, for_terminal(value));
  };
  if (found.verdict == ReplayVerdict::kHardware) {
    const detail::TracedOp& op = member.ops[found.op.value_or(0)];
    line("device:",
         fmt::format("{}, with the work of rank {}", seat_text(member.seat), member.rank));
    line("operation:", fmt::format("{} (microbatch {}, {})", op.site(), op.call, op.shape));
  }
  line("seen:", found.detail);
  for (const std::string& note : found.notes) line("note:", note);
  if (found.verdict == ReplayVerdict::kHardware && !found.deviation)
    line("note:",
         "for the bits that differ, trace each side again with --like and the other's trace");
  return text;
}

std::optional<std::filesystem::path> keep_operation(const detail::ReplayPlan& examination,
                                                    const std::filesystem::path& folder) {
  const detail::Comparison& found = examination.comparison;
  const detail::MemberTrace& member = examination.suspect.members[found.member];
  const std::filesystem::path source = kept_operation(examination.suspect, found.member);
  if (found.verdict != ReplayVerdict::kHardware || !member.kept || member.kept->op != found.op ||
      !exists(source)) {
    return std::nullopt;
  }
  std::string bytes(file_size(source), '\0');
  detail::File::open(source).read_at(0, bytes.data(), bytes.size());
  std::filesystem::path path =
      folder / fmt::format("step{}-rank{}-operation-{:016x}.safetensors", member.step, member.rank,
                           detail::mix(detail::hash_text(member.subject), member.kept->op));
  detail::write_whole(path, bytes, 0600);
  return path;
}

}  // namespace sdcwatch::cli
