// Parses the manifests that the Python package writes into captures and traces.

#include "files.hpp"

#include <set>

#include "common/tensor_file.hpp"
#include "common/text.hpp"

namespace sdcwatch::cli {
namespace {

namespace fs = std::filesystem;
using Tree = TensorFile::Tree;

std::vector<fs::path> visible_in(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with('.')) paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths;
}

/// The files rankN.safetensors in a folder, or else the file at `path`.
std::vector<fs::path> member_files(const fs::path& path) {
  if (!exists(path)) throw EvidenceError(fmt::format("{} does not exist", path.string()));
  if (!is_directory(path)) return {path};
  std::vector<fs::path> files = visible_in(path);
  std::erase_if(files, [](const fs::path& file) {
    const std::string stem = file.stem().string();
    return file.extension() != ".safetensors" || !stem.starts_with("rank") || stem.size() == 4 ||
           stem.find_first_not_of("0123456789", 4) != std::string::npos;
  });
  return files;
}

/// The enumerator at the position of `name` in `names`.
template <class Enum, std::size_t kCount>
Enum named(const TensorFile& file, const Tree& name, const std::string_view (&names)[kCount]) {
  const auto* found = std::ranges::find(names, name.get<std::string>());
  if (found == std::end(names)) file.refuse(fmt::format("has an unknown value, {}", name.dump()));
  return static_cast<Enum>(found - names);
}

/// Reads a number that may be stored as text, as it is in operand files.
std::uint64_t number_in(const Tree& value, int base = 10) {
  if (!value.is_string()) return value.get<std::uint64_t>();
  return std::strtoull(value.get_ref<const std::string&>().c_str(), nullptr, base);
}

detail::Identity identity_in(const Tree& fields) {
  detail::Identity who{fields.at("job_id"), fields.at("node_id"), fields.at("gpu_uuid"),
                       fields.value("pci_address", "")};
  who.rank = static_cast<std::uint32_t>(number_in(fields.at("rank")));
  who.run = number_in(fields.value("run", Tree("")), 16);
  return who;
}

/// Why a member cannot be replayed, and how to get one that can.
std::string why_not_replayable(const Tree& manifest) {
  const Tree& calls = manifest.at("calls");
  Tree why = manifest.at("missing");
  if (why.is_null() &&
      std::ranges::none_of(calls, [](auto& c) { return c.at("missing").is_null(); }))
    why = calls.at(0).at("missing");
  if (why.is_null()) return {};
  const Tree& checkpoint = manifest.at("checkpoint");
  const std::string start =
      checkpoint.is_null()
          ? "where it began"
          : fmt::format("{}, which resumes with step {},", checkpoint.at("path").get<std::string>(),
                        checkpoint.at("step").get<std::uint64_t>());
  return fmt::format(
      "{}. To get the step, run the job from {} with SDCWATCH_CAPTURE_STEP={} "
      "SDCWATCH_CAPTURE_RANK={}",
      why.get<std::string>(), start, number_in(manifest.at("step")),
      number_in(manifest.at("rank")));
}

void add_member(detail::CaptureInfo& capture, const TensorFile& file, const fs::path& path) {
  const bool is_operands = file.format() == kOperandsFormat;
  const Tree& fields = is_operands ? file.metadata() : file.manifest();
  detail::CaptureInfo::Member member{path.string(), identity_in(fields), {}};
  capture.step = number_in(fields.at("step"));
  capture.is_operation = is_operands || fields.at("kind") == "operation";
  capture.needs_code = is_operands && !fields.contains("alpha") &&
                       !fields.value("operation", std::string()).starts_with("aten::");
  capture.failure_rate = fields.value("failure_rate", 0.0);
  if (!capture.is_operation) {
    constexpr std::string_view kReasons[] = {"nan",       "spike", "finding",
                                             "follow_up", "call",  "request"};
    capture.reason = named<detail::CaptureReason>(file, fields.at("occasion"), kReasons);
    capture.has_other_stages = capture.has_other_stages || fields.at("has_other_stages");
    if (std::string lack = why_not_replayable(fields); !lack.empty()) {
      capture.missing = std::move(lack);
      return;
    }
    if (const Tree command = fields.value("command", Tree()); !command.is_null()) {
      std::string text = "cd " + for_shell(command.at("folder").get<std::string>()) + " && python";
      for (const Tree& word : command.at("arguments"))
        text += ' ' + for_shell(word.get<std::string>());
      member.command = command.dump();
      // The operator must see all that would run.
      if (capture.command.find(text) == std::string::npos)
        capture.command += (capture.command.empty() ? "" : "; ") + text;
    }
    member.is_downstream = fields.at("is_downstream");
    if (const Tree& symptom = fields.at("symptom"); !symptom.is_null()) {
      using detail::Kind;
      for (const Kind kind : {Kind::kGradient, Kind::kActivation, Kind::kLoss}) {
        if (symptom.at("kind").get<std::string>() == name_of(kind)) member.symptom = kind;
      }
    }
  }
  capture.members.push_back(std::move(member));
}

std::vector<std::uint64_t> words_in(const std::string& bytes) {
  std::vector<std::uint64_t> words(bytes.size() / 8);
  bytes.copy(reinterpret_cast<char*>(words.data()), 8 * words.size());
  return words;
}

Dtype dtype_named(const std::string& name) {
  constexpr std::string_view kNames[] = {"float32",     "bfloat16", "float16", "float8_e4m3fn",
                                         "float8_e5m2", "float64",  "int8",    "int16",
                                         "int32",       "int64"};
  const auto* found = std::ranges::find(kNames, name);
  return found == std::end(kNames) ? Dtype::kInt8 : static_cast<Dtype>(found - kNames);
}

MemberTrace member_trace(const TensorFile& file) {
  constexpr std::string_view kDeterminisms[] = {"exact", "inexact", "opaque", "collective"};
  const Tree& fields = file.manifest();
  const auto answer = [&](const char* key) {
    return fields.at(key).is_null() ? std::nullopt : std::optional(fields.at(key).get<bool>());
  };
  MemberTrace trace;
  fields.at("subject").get_to(trace.subject);
  fields.at("rank").get_to(trace.rank);
  fields.at("step").get_to(trace.step);
  fields.at("platform").get_to(trace.platform);
  fields.at("notes").get_to(trace.notes);
  fields.at("neighbours").get_to(trace.neighbours);
  trace.device = {fields.at("node_id"), fields.at("gpu_uuid"), fields.at("pci_address")};
  trace.shows_symptom = answer("shows_symptom");
  trace.matches_job = answer("matches_job");
  for (const Tree& op : fields.at("entries")) {
    trace.ops.push_back({op.at(0), op.at(1), op.at(2), op.at(3), op.at(4),
                         named<TracedOp::Determinism>(file, op.at(5), kDeterminisms)});
  }
  trace.results = words_in(file.read("results"));
  trace.operands = words_in(file.read("operands"));
  trace.runs = trace.ops.empty() ? 0 : trace.results.size() / trace.ops.size();
  if (trace.runs == 0 || trace.operands.size() != trace.results.size())
    file.refuse("holds no run of any operation");
  if (const Tree& kept = fields.at("kept"); !kept.is_null())
    trace.kept = {kept.at("index"), dtype_named(kept.at("dtype")), file.read("kept")};
  return trace;
}

}  // namespace

detail::CaptureInfo read_capture(const fs::path& path) {
  detail::CaptureInfo capture{.path = path.string()};
  std::set<std::string> names;
  for (const fs::path& member : member_files(path)) {
    const TensorFile file(member, {"sdcwatch-capture", kOperandsFormat});
    file.parse([&] {
      add_member(capture, file, absolute(member));
      names.insert(file.manifest().value("name", member.string()));
    });
  }
  if (names.size() != 1) {
    throw EvidenceError(fmt::format("{} holds {}", path.string(),
                                    names.empty() ? "no capture" : "files of several captures"));
  }
  const auto rank_of = [](const auto& member) { return member.who.rank; };
  std::ranges::sort(capture.members, {}, rank_of);
  if (std::ranges::adjacent_find(capture.members, {}, rank_of) != capture.members.end())
    throw EvidenceError(fmt::format("{} holds two files of one rank", path.string()));
  return capture;
}

std::vector<fs::path> find_captures(const fs::path& path) {
  if (!member_files(path).empty()) return {path};
  if (is_directory(capture_folder(path))) return find_captures(capture_folder(path));
  std::vector<fs::path> found = visible_in(path);
  std::erase_if(found, [](const fs::path& each) {
    return is_directory(each) ? member_files(each).empty() : each.extension() != ".safetensors";
  });
  return found;
}

Trace read_trace(const fs::path& folder) {
  Trace trace{absolute(folder).string(), {}};
  for (const fs::path& path : member_files(folder)) {
    const TensorFile file(path, {"sdcwatch-trace"});
    file.parse([&] { trace.members.push_back(member_trace(file)); });
  }
  if (trace.members.empty()) throw EvidenceError(fmt::format("{} holds no trace", folder.string()));
  std::ranges::sort(trace.members, {}, &MemberTrace::rank);
  return trace;
}

fs::path kept_operation(const Trace& trace, std::size_t member) {
  return fs::path(trace.path) /
         fmt::format("rank{:05}-operation.safetensors", trace.members.at(member).rank);
}

}  // namespace sdcwatch::cli
