// A replay's request is a JSON file, and its answer is a folder of traces.

#include "runner.hpp"

#include <fmt/ranges.h>

#include <fstream>
#include <iostream>
#include <sdcwatch/monitor/detail/settings/identity.hpp>
#include <sdcwatch/version.hpp>

#include "common/process.hpp"
#include "common/terminal.hpp"
#include "files.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {
namespace {

constexpr int kNoSuchFunction = 78;  ///< A replay's exit status if --factory is wrong.

/// Makes a path safe as an argument. A launcher such as ssh would pass it through a shell.
std::string percent_encoded(const std::string& path) {
  std::string word;
  for (const unsigned char c : path) {
    const bool is_plain = (c < 128 && std::isalnum(c) != 0) || c == '/' || c == '.' || c == '-';
    word += is_plain ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02x}", c);
  }
  return word;
}

std::filesystem::path make_work_folder(const std::filesystem::path& near, bool must_be_near) {
  for (std::filesystem::path above = near.parent_path(); above.has_relative_path();
       above = above.parent_path()) {
    if (detail::is_spool(above)) return make_work_folder(above, must_be_near);
  }
  std::string name = (absolute(near) / ".replay-XXXXXX").string();
  if (mkdtemp(name.data()) != nullptr) return name;
  if (!must_be_near) return make_work_folder(std::filesystem::temp_directory_path(), true);
  throw std::system_error(errno, std::generic_category(),
                          "cannot make a folder for traces in " + near.string());
}

bool is_this_host(const std::string& node_id) {
  using detail::environment;
  return node_id.empty() || node_id == detail::host_name() ||
         node_id == environment("SDCWATCH_NODE_ID") || node_id == environment("SLURMD_NODENAME");
}

/// Compares only names. If one device has two names, the comparison of traces notices it.
bool share_a_device(const DeviceSet& one, const DeviceSet& other) {
  return (one.node_id == other.node_id ||
          (is_this_host(one.node_id) && is_this_host(other.node_id))) &&
         std::ranges::find_first_of(one.devices, other.devices) != one.devices.end();
}

}  // namespace

DeviceSet parse_device_set(const std::string& text) {
  const std::size_t slash = text.find('/');
  DeviceSet device_set{slash == std::string::npos ? "" : text.substr(0, slash), {}};
  std::istringstream list(text.substr(slash + 1) + ',');
  for (std::string name; std::getline(list, name, ',');) device_set.devices.push_back(name);
  if (std::ranges::count(device_set.devices, "") != 0) {
    throw ConfigError(fmt::format(
        "'{}' names no device; write cuda:0, a UUID or cpu, after NODE/ if on another node", text));
  }
  return device_set;
}

std::string describe(const DeviceSet& device_set) {
  return fmt::format("{}{}{}", device_set.node_id, device_set.node_id.empty() ? "" : "/",
                     fmt::join(device_set.devices, ","));
}

Runner::Runner(ReplayOptions options, const std::filesystem::path& near)
    : options_(std::move(options)), launcher_(options_.launcher) {
  if (options_.python.empty()) options_.python = default_python();
  std::ranges::transform(options_.references, std::back_inserter(references_), parse_device_set);
  if (!options_.factory.empty()) {
    const std::size_t colon = options_.factory.rfind(':');
    if (colon == std::string::npos || colon == 0 || colon + 1 == options_.factory.size()) {
      throw ConfigError(fmt::format(
          "--factory must be MODULE:FUNCTION or FILE.py:FUNCTION, not '{}'", options_.factory));
    }
    if (const std::string file = options_.factory.substr(0, colon); file.ends_with(".py")) {
      if (launcher_.empty() && !std::filesystem::exists(file))
        throw ConfigError(fmt::format("the factory's file {} does not exist", file));
      options_.factory = std::filesystem::absolute(options_.factory).string();
    }
  }
  for (std::string& place : options_.imports) {
    if (place.ends_with(".py")) place = std::filesystem::absolute(place).string();
  }
  install_signal_handlers();  // The traces hold training data, and must not be left behind.
  work_ = make_work_folder(near, !launcher_.empty());
}

Runner::~Runner() {
  std::error_code ignored;
  remove_all(work_, ignored);
  try {
    is_interrupted = false;
    if (has_used_store_) Evidence::around(with_urls(work_)).transfer("delete");
  } catch (const std::exception& error) {
    say(fmt::format("warning: traces are left in {}: {}", work_.native(), error.what()));
  }
}

bool Runner::reaches(const std::string& node_id) const {
  return !launcher_.empty() || is_this_host(node_id);
}

std::vector<DeviceSet> Runner::references_for(const DeviceSet& suspect) const {
  std::vector<DeviceSet> others = references_;
  std::erase_if(others, [&](const DeviceSet& each) { return share_a_device(each, suspect); });
  if (others.empty() && !references_.empty()) {
    throw ReplayFailure(fmt::format("the reference is the suspect itself, {}; name another device",
                                    describe(suspect)));
  }
  return others;
}

void Runner::report(std::string_view progress) const {
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began_;
  fmt::print(stderr, "[{:4.0f} s] {}\n", elapsed.count(),
             for_terminal(with_urls(std::string(progress))));
}

/// Enough runs to see a fault 99 times in 100, at the rate that the capture once showed.
std::uint64_t Runner::runs_for(const CaptureInfo& capture) const {
  if (options_.runs != 0) return options_.runs;
  const double usual = capture.is_operation ? 100 : 10;
  const double needed = capture.failure_rate > 0 ? std::log(100.0) / capture.failure_rate : 0;
  return static_cast<std::uint64_t>(std::clamp(std::ceil(needed), usual, 1e5));
}

Json Runner::request_for(const CaptureInfo& capture, const std::vector<std::string>& devices,
                         const std::filesystem::path& out) const {
  Json request = {{"files", Json::array()},
                  {"devices", devices},
                  {"runs", runs_for(capture)},
                  {"factory", options_.factory},
                  {"imports", options_.imports},
                  {"runs_source", options_.runs_source},
                  {"step", or_null(options_.step)},
                  {"tile", Json()},
                  {"like", Json()},
                  {"locates", false},
                  {"out", out.string()}};
  for (const auto& member : capture.members) {
    request["files"].push_back(member.path);
    request["commands"].push_back(member.command);
  }
  return request;
}

void Runner::locate_sms(ReplayOutcome& outcome, const CaptureInfo& capture,
                        const DeviceSet& suspect) {
  constexpr double kMostSeconds = 900;  // A kernel that needs the whole GPU at once never ends.
  Comparison& found = outcome.comparison;
  const MemberTrace& member = outcome.suspect.members[found.member];
  const bool is_proven = found.verdict == ReplayVerdict::kHardware;
  if (member.device.pci_address.empty() ||
      (!is_proven && found.verdict != ReplayVerdict::kNotComparable))
    return;
  const std::filesystem::path kept = kept_operation(outcome.suspect, found.member);
  const bool has_operation =
      !capture.is_operation && member.kept && member.kept->op == found.op && exists(kept);
  if (!has_operation && capture.members.size() != 1) {
    found.notes.emplace_back("no SM is named, since the work needs other ranks");
    return;
  }
  const std::filesystem::path out = work_ / fmt::format("sms{}", replays_);
  Json request = request_for(has_operation ? read_capture(kept) : capture,
                             {suspect.devices[found.member % suspect.devices.size()]}, out);
  request["locates"] = true;
  report("running it on each set of the GPU's SMs");
  try {
    run_request(std::move(request), suspect.node_id, kMostSeconds);
  } catch (const ReplayFailure& failure) {
    found.notes.push_back(fmt::format("no SM is named, since {}", failure.what()));
    return;
  }
  const Json answer = Json::parse(std::ifstream(out / "sms.json"));
  const std::string detail = answer.at("detail");
  if (answer.at("sms").empty() || (!is_proven && !answer.at("convicts").get<bool>())) {
    found.notes.push_back(detail);
    return;
  }
  found.sms = answer.at("sms").get<std::vector<int>>();
  found.detail = is_proven ? fmt::format("{}; {}", found.detail, detail) : detail;
  if (is_proven) return;
  found.verdict = ReplayVerdict::kHardware;
  found.op = answer.at("op").is_null() ? found.op.value_or(0) : answer.at("op").get<std::size_t>();
  found.op = std::min(*found.op, member.ops.size() - 1);
  found.failures = answer.at("failures");
  found.runs = answer.at("runs");
}

std::string Runner::lack_of_code(const CaptureInfo& capture) {
  if (capture.is_operation || !options_.factory.empty()) return "";
  if (std::ranges::count(capture.members, "", &CaptureInfo::Member::command) != 0) {
    return capture.path +
           " holds a step, but neither code nor a command; name a function that builds the model, "
           "as in --factory model.py:build";
  }
  const auto [consent, is_new] = consents_.try_emplace(capture.command, options_.runs_command);
  if (is_new && consent->second) report("the model is built by: " + capture.command);
  if (is_new && !consent->second && isatty(STDIN_FILENO) != 0 && isatty(STDERR_FILENO) != 0) {
    fmt::print(stderr,
               "The job was started with:\n  {}\nRun that up to its first forward pass, to build "
               "the model? [y/N] ",
               for_terminal(capture.command));
    std::string answer;
    std::getline(std::cin, answer);
    consent->second = lower_case(trimmed(answer)) == "y" || lower_case(trimmed(answer)) == "yes";
  }
  if (consent->second) return "";
  return fmt::format(
      "{} holds a step, but no code; add --factory FILE.py:FUNCTION, or --run-command to run: {}",
      capture.path, capture.command);
}

Replayer Runner::replayer(const CaptureInfo& capture, std::optional<std::uint64_t> tile) {
  if (capture.members.empty())
    throw EvidenceError(fmt::format("{} cannot be replayed: {}", capture.path, capture.missing));
  if (const std::string lack = lack_of_code(capture); !lack.empty()) throw ConfigError(lack);
  return [this, &capture, tile](const DeviceSet& device_set, const Trace* like) {
    const std::filesystem::path out = work_ / fmt::format("trace{}", ++replays_);
    Json request = request_for(capture, device_set.devices, out);
    request.update(
        {{"tile", or_null(tile)}, {"like", like != nullptr ? Json(like->path) : Json()}});
    report(
        fmt::format("replay {}: {} runs on {}", replays_, runs_for(capture), describe(device_set)));
    run_request(std::move(request), device_set.node_id);
    Trace trace = read_trace(out);
    for (MemberTrace& member : trace.members) {
      // A container has a host name of its own, but a GPU was found by its UUID or address.
      if (!device_set.node_id.empty() && !member.device.pci_address.empty())
        member.device.node_id = device_set.node_id;
    }
    return trace;
  };
}

std::vector<std::string> Runner::command_for(const std::string& node_id) const {
  if (!reaches(node_id)) {
    throw ConfigError(fmt::format(
        "node {} is not this host; say how to reach it, as in --launcher 'srun -N1 -w {{node}}'",
        node_id));
  }
  return node_id.empty() ? std::vector<std::string>() : launcher_.to(node_id);
}

void Runner::run_request(Json request, const std::string& node_id, double most_seconds) {
  std::vector<std::string> command = command_for(node_id);
  const std::filesystem::path path =
      work_ / fmt::format("request{}-{}.json", replays_, request.size());
  request["release"] = kVersion;
  // Other nodes get the request and the traces as they get the capture: through the store.
  const Evidence shared = Evidence::around(command.empty() ? work_.string() : with_urls(work_));
  const auto for_node = [&](const std::string& text) {
    return shared.is_in_store() ? with_urls(text) : text;
  };
  detail::write_whole(path, for_node(serialise(request)), 0600);
  has_used_store_ = has_used_store_ || shared.is_in_store();
  shared.transfer("put");
  // The job has shown its libraries' warnings already.
  command.insert(command.end(), {options_.python, "-Wignore", "-m", "sdcwatch._replay",
                                 percent_encoded(for_node(path))});
  const CommandResult ended =
      execute({command, {}, std::min<double>(options_.timeout_seconds, most_seconds), true});
  if (ended.failure.empty()) return shared.transfer("get");
  if (is_interrupted) throw Error("the replay was interrupted");
  if (ended.status == kNoSuchFunction)
    throw ConfigError(fmt::format("--factory {} names no function", options_.factory));
  throw ReplayFailure(fmt::format("the replay on {} has failed: {}",
                                  node_id.empty() ? "this host" : "node " + node_id,
                                  ended.failure));
}

}  // namespace sdcwatch::cli
