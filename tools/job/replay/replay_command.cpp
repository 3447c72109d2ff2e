// `sdcwatch replay`, `compare` and `export`. Unlike `diagnose`, they take their captures and
// devices from the user.

#include "common/terminal.hpp"
#include "files.hpp"
#include "results.hpp"
#include "runner.hpp"

namespace sdcwatch::cli {
namespace {

std::filesystem::path folder_around(const std::filesystem::path& path) {
  return is_directory(path) ? path : absolute(path).parent_path();
}

/// The devices in --device, or else those that the capture came from.
DeviceSet suspect_of(const ReplayArguments& arguments, const CaptureInfo& capture) {
  if (!arguments.device.empty()) return parse_device_set(arguments.device);
  Candidate candidate{&capture, {}};
  for (const auto& member : capture.members) {
    if (member.who.node_id == capture.members[0].who.node_id)
      candidate.owners.push_back(member.who);
  }
  DeviceSet device_set = candidate.device_set();
  // Without a launcher, look for a GPU on this host: its UUID identifies it. A CPU needs its node.
  if (arguments.options.launcher.empty() && device_set.devices[0] != "cpu")
    device_set.node_id.clear();
  return device_set;
}

/// The node's other GPUs, as peers.
std::vector<DeviceSet> neighbours_of(const Trace& trace, const DeviceSet& suspect) {
  std::vector<std::string> free = trace.members[0].neighbours;
  for (const MemberTrace& member : trace.members) std::erase(free, member.device.gpu_uuid);
  const std::size_t size = std::clamp<std::size_t>(free.size() / kVoters, 1, trace.members.size());
  std::vector<DeviceSet> device_sets;
  for (std::span<const std::string> rest = free; rest.size() >= size; rest = rest.subspan(size))
    device_sets.push_back({suspect.node_id, {rest.begin(), rest.first(size).end()}});
  return device_sets;
}

/// Replays against the user's references, or else against the node's other GPUs.
ReplayOutcome replay_as_asked(const ReplayArguments& arguments, Runner& runner,
                              const CaptureInfo& capture, std::optional<std::uint64_t> tile = {}) {
  const Replayer replay = runner.replayer(capture, tile);
  const DeviceSet suspect = suspect_of(arguments, capture);
  std::vector<DeviceSet> references = runner.references_for(suspect);
  ReplayOutcome done =
      replay_and_compare(suspect, references, arguments.options.references.size() == 1, replay);
  if (references.empty()) {
    references = neighbours_of(done.suspect, suspect);
    if (!references.empty()) done = replay_and_compare(suspect, references, false, replay);
  }
  adjust_for_capture(done, capture);
  if (!tile) runner.locate_sms(done, capture, suspect);
  return done;
}

void require_unused(const std::filesystem::path& folder) {
  if (exists(folder) && !(is_directory(folder) && is_empty(folder)))
    throw ConfigError(fmt::format("{} exists already; name a new folder", folder.string()));
}

/// `replay --trace`.
int trace_only(const ReplayArguments& arguments) {
  require_unused(arguments.trace);
  const CaptureInfo capture = read_capture(arguments.capture);
  Runner runner(arguments.options, folder_around(arguments.capture));
  const Replayer replay = runner.replayer(capture);
  const Trace like = arguments.like.empty() ? Trace{} : read_trace(arguments.like);
  const Trace trace =
      replay(suspect_of(arguments, capture), arguments.like.empty() ? nullptr : &like);
  std::filesystem::create_directories(arguments.trace);
  permissions(std::filesystem::path(arguments.trace), std::filesystem::perms::owner_all);
  std::filesystem::copy(trace.path, arguments.trace);
  print_answer(arguments.options.json, {{"format", 1}, {"trace", arguments.trace}}, "");
  return kClean;
}

}  // namespace

int replay_command(const ReplayArguments& arguments) {
  if (!arguments.trace.empty()) return trace_only(arguments);
  std::vector<CaptureInfo> captures;
  std::ranges::transform(find_captures(arguments.capture), std::back_inserter(captures),
                         read_capture);
  if (captures.empty()) throw EvidenceError(fmt::format("{} holds no capture", arguments.capture));
  Runner runner(arguments.options, folder_around(arguments.capture));
  // Refuse any capture that cannot be replayed before the first replay takes time.
  for (const CaptureInfo& capture : captures) static_cast<void>(runner.replayer(capture));

  auto verdict = ReplayVerdict::kNotReproduced;
  Json results = Json::array();
  std::size_t passed = 0;
  for (const CaptureInfo& capture : captures) {
    runner.report(capture.path);
    const ReplayOutcome done = replay_as_asked(arguments, runner, capture);
    verdict = more_severe(verdict, done.comparison.verdict);
    passed += status_of(done.comparison.verdict) == kClean ? 1 : 0;
    const std::string kept = arguments.keep.empty() ? "" : keep_operation(done, arguments.keep);
    results.push_back(as_json(done, capture.path, kept));
    if (!arguments.options.json) print_text(as_text(done, capture.path, kept));
    std::fflush(stdout);
  }
  const std::string summary =
      fmt::format("the device has passed {} of {} captures\n", passed, captures.size());
  print_answer(arguments.options.json,
               {{"format", 1}, {"verdict", name_of(verdict)}, {"results", results}},
               captures.size() > 1 ? summary : "");
  return status_of(verdict);
}

int compare_command(const CompareArguments& arguments) {
  ReplayOutcome done{read_trace(arguments.suspect), {}, {}};
  std::ranges::transform(arguments.references, std::back_inserter(done.references), read_trace);
  const bool is_one_device = std::ranges::all_of(done.references, [&](const Trace& trace) {
    return trace.members[0].device.is(done.references[0].members[0].device);
  });
  done.comparison = TraceComparer(done.suspect, done.references, is_one_device).judge();
  const Json json = {{"format", 1},
                     {"verdict", name_of(done.comparison.verdict)},
                     {"results", Json::array({as_json(done)})}};
  print_answer(arguments.json, json, as_text(done));
  return status_of(done.comparison.verdict);
}

int export_command(const ReplayArguments& arguments) {
  require_unused(arguments.bundle);
  const CaptureInfo capture = read_capture(arguments.capture);
  Runner runner(arguments.options, folder_around(arguments.capture));
  const auto require_failure = [](const ReplayOutcome& done) {
    const Comparison& found = done.comparison;
    if (!found.deviation || !found.reference || found.verdict != ReplayVerdict::kHardware)
      throw Error("there is no failure to export: " + found.detail);
    if (!exists(kept_operation(done.suspect, found.member)))
      throw Error("the failure is in a kernel outside torch, so it cannot be cut out");
    return std::pair(found.deviation->first_element, done.references[*found.reference].path);
  };
  const ReplayOutcome whole = replay_as_asked(arguments, runner, capture);
  const std::uint64_t element = require_failure(whole).first;

  runner.report("looking for the smallest part of the operation that still fails");
  const std::size_t member = whole.comparison.member;
  const CaptureInfo operation = read_capture(kept_operation(whole.suspect, member));
  const DeviceSet suspect = suspect_of(arguments, capture);
  ReplayArguments narrowed = arguments;
  narrowed.device = describe({suspect.node_id, {suspect.devices[member % suspect.devices.size()]}});
  const ReplayOutcome tile = replay_as_asked(narrowed, runner, operation, element);

  if (tile.comparison.verdict != ReplayVerdict::kHardware) {
    throw Error(
        "the device fails the capture, but not that operation alone; give the vendor the capture "
        "and the factory");
  }

  const Json report = {
      {"sms", whole.comparison.sms}, {"tile", as_json(tile)}, {"whole", as_json(whole)}};
  runner.run_request({{"bundle", std::filesystem::absolute(arguments.bundle).string()},
                      {"reference", require_failure(tile).second},
                      {"suspect", tile.suspect.path},
                      {"rank", tile.suspect.members[0].rank},
                      {"report", report}},
                     suspect.node_id);
  const Json json = {{"format", 1}, {"bundle", arguments.bundle}, {"report", report}};
  print_answer(arguments.options.json, json, as_text(tile) + labelled("bundle:", arguments.bundle));
  return kClean;
}

}  // namespace sdcwatch::cli
