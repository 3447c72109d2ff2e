// `sdcwatch dump`: prints the entries of evidence logs as JSON Lines or CSV. The rows' types and
// fields are public; docs/formats.md lists them.

#include <fmt/ranges.h>

#include <sdcwatch/evidence/reader.hpp>
#include <sdcwatch/scan/summary.hpp>

#include "commands.hpp"
#include "common/text.hpp"

namespace sdcwatch::cli {
namespace {

using namespace detail;

constexpr const char* kCsvColumns[] = {
    "type",       "job_id",        "attempt",     "rank",
    "node_id",    "gpu_uuid",      "pci_address", "world_size",
    "step",       "order",         "site",        "group",
    "group_id",   "group_size",    "member",      "operation",
    "reduction",  "factor",        "peer",        "sequence",
    "replay",     "fold",          "dtype",       "count",
    "digest",     "l2_norm",       "abs_max",     "kurtosis",
    "nan_count",  "inf_count",     "zero_count",  "sketch",
    "histogram",  "l2_distance",   "cause",       "first_step",
    "last_step",  "value",         "kind",        "method",
    "changes",    "seed",          "ruling",      "shape",
    "elements",   "first_element", "bits",        "largest",
    "seen",       "graphed",       "picked",      "checked",
    "seconds",    "saver",         "state",       "path",
    "from",       "job_name",      "software",    "unix_ms",
    "role",       "step_us",       "waited_us",   "model_us",
    "starved_us", "tensors",       "bytes",       "transfer_us",
    "idle_ms",    "still_ms",      "ending",      "has_failed",
    "stage",      "gpu_model",     "one_in",      "clock",
    "part",       "elapsed_ns",    "spent_ns",    "may_be_rounding",
    "obstacle",   "work_ns",       "barred_ns",   "checked_ns",
    "loose_ns",   "tried",         "failed",      "work",
    "act",        "has_ceased",    "run"};

std::string hex(std::uint64_t value) { return fmt::format("0x{:016x}", value); }

void add_summary(Json& row, const ScanResult& result) {
  const Summary summary(result);
  row["count"] = summary.count();
  if (summary.has(Parts::kDigest)) row["digest"] = hex(summary.digest());
  if (!summary.has(Parts::kMoments)) return;
  row["l2_norm"] = summary.l2_norm();
  row["abs_max"] = summary.abs_max();
  row["kurtosis"] = static_cast<float>(summary.kurtosis());
  row["nan_count"] = summary.nan_count();
  row["inf_count"] = summary.inf_count();
  row["zero_count"] = summary.zero_count();
  if (summary.has(Parts::kSketch)) {
    const Moments& moments = result.totals.moments;
    for (const double entry : moments.sketch)
      row["sketch"].push_back(std::ldexp(entry, moments.unit()));
  }
  if (summary.has(Parts::kHistogram)) row["histogram"] = result.histogram;
}

/// A visitor of one log's entries, which prints a row or several for each.
class Dumper {
 public:
  Dumper(const Identity& who, int attempt, bool csv) : who_(who), attempt_(attempt), csv_(csv) {
    print(start("rank", {{"job_id", who.job_id},
                         {"node_id", who.node_id},
                         {"gpu_uuid", who.gpu_uuid},
                         {"pci_address", who.pci_address},
                         {"world_size", who.world_size},
                         {"job_name", or_null(who.job_name)},
                         {"software", or_null(who.software)},
                         {"gpu_model", or_null(who.gpu_model)},
                         {"run", fmt::format("{:016x}", who.run)}}));
  }

  void operator()(const Record& record) {
    constexpr const char* kReductions[] = {"sum", "avg", "premul_sum", "other"};
    const Label& label = record.label;
    Json row = start(name_of(label.kind));
    row["step"] = label.step;
    if (label.kind == Kind::kUnwatched) row["cause"] = look_up(names_, label.site);
    if (label.kind == Kind::kLoss) row["value"] = record.loss();
    if (label.kind == Kind::kStep || label.kind == Kind::kUnwatched || label.kind == Kind::kLoss)
      return print(row);
    if (is_named(label)) row["site"] = look_up(names_, label.site);
    row["group"] = look_up(groups_, label.group);
    if (label.kind == Kind::kUnscanned || label.kind == Kind::kDistance) {
      row["count"] = record.result.totals.count;
      if (label.kind == Kind::kDistance)
        row.update({{"peer", label.peer}, {"l2_distance", record.distance()}});
      return print(row);
    }
    row["order"] = label.order;
    if (is_transfer(label.kind)) {
      row["operation"] = name_of(label.operation);
      row["peer"] = label.peer;
      if (reduces(label.operation))
        row["reduction"] = kReductions[static_cast<int>(label.reduction)];
      if (label.kind == Kind::kInput && label.reduction == Reduction::kPremultipliedSum)
        row["factor"] = record.multiplier();
    }
    if (label.has(kAggregate)) {
      row["fold"] = hex(label.sequence);
    } else {
      row["sequence"] = label.sequence;
      row["dtype"] = name_of(label.dtype);
    }
    if (label.has(kInGraph)) row["replay"] = label.graph_launch;
    if (label.one_in != 0) row["one_in"] = label.one_in;
    if (label.work != 0) row["work"] = fmt::format("0x{:08x}", label.work);
    add_summary(row, record.result);
    print(row);
  }

  void operator()(const GroupEntry& group) {
    if (!groups_.try_emplace(group.index, group.name).second) return;
    print(start("group", {{"group", group.name},
                          {"group_id", hex(group.id)},
                          {"group_size", group.size},
                          {"member", group.member}}));
  }

  void operator()(const Drop& drop) {
    print(start("loss", {{"cause", name_of(drop.cause)},
                         {"count", drop.count},
                         {"first_step", drop.first_step},
                         {"last_step", drop.last_step}}));
  }

  void operator()(const CheckEntry& check) {
    Json row = start("trial", {{"step", check.step},
                               {"kind", hex(check.signature)},
                               {"method", name_of(check.method)},
                               {"changes", check.transform},
                               {"seed", check.seed},
                               {"ruling", name_of(check.outcome)},
                               {"count", check.count}});
    if (check.outcome != CheckOutcome::kAgreed) {
      row.update({{"site", check.site},
                  {"shape", check.shape},
                  {"elements", check.elements},
                  {"first_element", check.first_element},
                  {"bits", hex(check.bits)},
                  {"largest", check.largest}});
      if (check.may_be_rounding) row["may_be_rounding"] = true;
      if (check.is_other_work) row["cause"] = "other_work";
    }
    print(row);
  }

  void operator()(const VerifyStats& stats) {
    print(start(stats.checkpointing ? "checkpointing" : "effort",
                {{"step", stats.step},
                 {"seen", stats.seen},
                 {"graphed", stats.graphed},
                 {"picked", stats.picked},
                 {"checked", stats.checked},
                 {"seconds", static_cast<double>(stats.nanoseconds) / 1e9}}));
  }

  void operator()(const CallDigest& call) {
    print(start("call", {{"step", call.step},
                         {"site", call.site},
                         {"kind", hex(call.operands)},
                         {"digest", hex(call.result)}}));
  }

  void operator()(const SmEntry& sms) {
    print(start("sms", {{"step", sms.step}, {"cause", sms.outcome}}));
  }

  void operator()(const OnsetEntry& onset) {
    print(start("onset", {{"step", onset.step}, {"count", onset.steps_back}}));
  }

  void operator()(const ActEntry& act) {
    print(start("act", {{"step", act.step},
                        {"act", act.what},
                        {"work", fmt::format("0x{:08x}", act.hash)},
                        {"has_ceased", act.has_ceased}}));
  }

  void operator()(const KernelEntry& kernel) {
    print(start("kernel", {{"step", kernel.step},
                           {"site", kernel.name},
                           {"obstacle", name_of(kernel.obstacle)},
                           {"work_ns", kernel.work_ns},
                           {"barred_ns", kernel.barred_ns},
                           {"checked_ns", kernel.checked_ns},
                           {"loose_ns", kernel.loose_ns},
                           {"tried", kernel.tried},
                           {"failed", kernel.failed}}));
  }

  void operator()(const OverheadEntry& overhead) {
    for (std::size_t part = 0; part < kCostParts; ++part) {
      print(start("overhead", {{"step", overhead.step},
                               {"clock", overhead.on_device ? "device" : "host"},
                               {"part", name_of(static_cast<CostPart>(part))},
                               {"elapsed_ns", overhead.elapsed_ns},
                               {"spent_ns", overhead.spent_ns[part]}}));
    }
  }

  void operator()(const Timestamp& timestamp) {
    print(start("moment", {{"step", timestamp.step}, {"unix_ms", timestamp.unix_ms}}));
  }

  void operator()(const StepTiming& timing) {
    print(start("pace", {{"step", timing.step},
                         {"role", hex(timing.role)},
                         {"step_us", timing.step_us},
                         {"waited_us", timing.waited_us},
                         {"model_us", timing.model_us},
                         {"starved_us", timing.starved_us},
                         {"elements", timing.elements},
                         {"tensors", timing.tensors}}));
    for (const StepTiming::CollectiveTiming& collective : timing.collectives) {
      print(start("passage", {{"step", timing.step},
                              {"group", look_up(groups_, collective.group)},
                              {"operation", name_of(collective.operation)},
                              {"sequence", collective.sequence},
                              {"bytes", collective.bytes},
                              {"transfer_us", collective.microseconds}}));
    }
  }

  void operator()(const Heartbeat& heartbeat) {
    print(start("pulse", {{"step", heartbeat.step},
                          {"idle_ms", heartbeat.idle_ms},
                          {"still_ms", heartbeat.still_ms},
                          {"ending", name_of(heartbeat.ending)},
                          {"has_failed", heartbeat.has_failed}}));
    for (const CollectiveState& call : heartbeat.collectives) {
      print(start("visit", {{"step", heartbeat.step},
                            {"group", look_up(groups_, call.group)},
                            {"operation", name_of(call.operation)},
                            {"sequence", call.sequence},
                            {"peer", call.peer},
                            {"dtype", name_of(call.dtype)},
                            {"count", call.count},
                            {"stage", name_of(call.stage)}}));
    }
  }

  void operator()(const CheckpointEntry& checkpoint) {
    Json row = start("checkpoint", {{"step", checkpoint.step},
                                    {"saver", name_of(checkpoint.saver)},
                                    {"state", name_of(checkpoint.state)},
                                    {"path", checkpoint.path}});
    if (checkpoint.state == Saving::kMoved) row["from"] = checkpoint.from;
    print(row);
  }

  void operator()(const WeightsEntry& weights) {
    const Json row = {{"step", weights.step}, {"cause", name_of(weights.occasion)}};
    for (const std::uint64_t fingerprint : weights.fingerprints) {
      Json model = start("weights", row);
      model["digest"] = hex(fingerprint);
      print(model);
    }
    for (const ReplicaDigest& replicas : weights.replicas) {
      Json copy = start("copy", row);
      copy.update({{"group_id", hex(replicas.group)},
                   {"tensors", replicas.tensors},
                   {"digest", hex(replicas.digest)}});
      print(copy);
    }
  }

  void operator()(const NameEntry& name) { names_[name.index] = name.name; }
  void operator()(const Trailer& /*trailer*/) { print(start("closed")); }
  void operator()(const Header& /*header*/) {}

 private:
  using Names = std::map<std::uint32_t, std::string>;

  static Json look_up(const Names& names, std::uint32_t index) {
    const auto found = names.find(index);
    return found != names.end() ? Json(found->second) : Json();
  }

  /// A row with the columns that all rows have, and then `fields`.
  [[nodiscard]] Json start(std::string_view type, const Json& fields = {}) const {
    Json row = {{"type", type}, {"attempt", attempt_}, {"rank", who_.rank}};
    if (!fields.is_null()) row.update(fields);
    return row;
  }

  static std::string csv_field(const Json& value) {
    if (value.is_string()) return for_csv(value.get_ref<const std::string&>());
    if (!value.is_array()) return value.is_null() ? "" : serialise(value);
    return '"' + serialise(value) + '"';
  }

  void print(const Json& row) const {
    if (!csv_) return fmt::print("{}\n", serialise(row));
    std::string line;
    for (const char* column : kCsvColumns) {
      if (const auto found = row.find(column); found != row.end()) line += csv_field(*found);
      line += ',';
    }
    line.back() = '\n';
    fmt::print("{}", line);
  }

  const Identity& who_;
  int attempt_;
  bool csv_;
  Names names_;
  Names groups_;
};

}  // namespace

int dump_command(const DumpArguments& arguments) {
  EvidenceFolder folder(arguments.folder, arguments.job);
  folder.refresh();
  std::vector<std::pair<int, std::shared_ptr<const RunLog>>> chosen;
  int attempt = 0;
  for (const Attempt& logs : folder.attempts()) {
    for (const auto& log : logs) {
      if (arguments.rank < 0 || static_cast<int>(log->identity.rank) == arguments.rank)
        chosen.emplace_back(attempt, log);
    }
    ++attempt;
  }
  if (chosen.empty())
    throw EvidenceError(
        fmt::format("{} holds no log of rank {}", arguments.folder, arguments.rank));
  for (const std::string& why : folder.unreadable())
    fmt::print(stderr, "sdcwatch: warning: {}\n", for_terminal(why));

  const bool csv = arguments.format == "csv";
  if (csv) fmt::print("{}\n", fmt::join(kCsvColumns, ","));
  for (const auto& [number, log] : chosen) {
    Dumper dumper(log->identity, number, csv);
    read_journal(log->journal, [&](const Entry& entry) {
      const auto* checkpoint = std::get_if<CheckpointEntry>(&entry);
      const bool is_load = checkpoint != nullptr && checkpoint->state == Saving::kLoaded;
      if (is_load || std::holds_alternative<WeightsEntry>(entry)) std::visit(dumper, entry);
    });
    LogReader reader(log, 1 << 20);
    for (Entry entry; reader.next(entry, false) == EntrySource::Status::kEntry;)
      std::visit(dumper, entry);
  }
  return kClean;
}

}  // namespace sdcwatch::cli
