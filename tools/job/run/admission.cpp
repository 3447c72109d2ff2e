// The judge of `sdcwatch run` admits its job's attempts. Without one, rank 0 starts `_admit`.

#include "admission.hpp"

#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/evidence/journal.hpp>

#include "common/process.hpp"
#include "common/terminal.hpp"
#include "job/bad_devices.hpp"
#include "job/render.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {
namespace {

bool has_logged_its_start(const std::shared_ptr<const detail::RunLog>& log) {
  bool has_start = false;
  detail::read_journal(log->journal, [&](const detail::Entry& entry) {
    has_start = has_start || std::holds_alternative<detail::WeightsEntry>(entry);
  });
  return has_start;
}

}  // namespace

const detail::Attempt* Applicant::ready_in(const Follower& follower) {
  // A C++ job need not log its start at all.
  constexpr std::chrono::seconds kPatience{5};
  const detail::Attempt* logs = follower.attempt_of(run_);
  if (logs == nullptr || !detail::has_all_ranks(*logs)) return nullptr;
  const auto now = std::chrono::steady_clock::now();
  const auto since = whole_since_.value_or(now);
  whole_since_ = since;
  return now - since > kPatience || std::ranges::all_of(*logs, has_logged_its_start) ? logs
                                                                                     : nullptr;
}

Objections objections_to(const detail::Attempt& logs, Follower& follower,
                         const std::string& folder) {
  Objections objections{follower.findings_before(logs)};
  for (const BadDevice& bad : bad_devices_in(objections.earlier)) {
    const auto seated = std::ranges::find_if(logs, [&](const auto& log) {
      const detail::Identity& who = log->identity;
      return bad.gpu_uuid.empty() ? who.node_id == bad.node_id : who.gpu_uuid == bad.gpu_uuid;
    });
    if (seated == logs.end()) continue;
    const detail::Identity& who = (*seated)->identity;
    objections.reasons.push_back(
        fmt::format("rank {} starts on a device that an earlier attempt has proven faulty: {}",
                    who.rank, describe_device(who.node_id, who.gpu_uuid, who.pci_address)));
  }
  if (const std::string taint = follower.start_of(logs).taint; !taint.empty()) {
    objections.is_tainted = true;
    objections.reasons.push_back(
        fmt::format("the job starts from weights that may be tainted ({}); for a cleared "
                    "checkpoint, run: sdcwatch checkpoint {}",
                    taint, for_shell(folder)));
  }
  return objections;
}

void answer(const detail::Attempt& logs, const Objections& objections, const std::string& folder) {
  std::ranges::for_each(objections.reasons, say);
  const detail::Identity& who = logs[0]->identity;
  try {
    detail::ControlFile(folder, who)
        .append(objections.reasons.empty() ? "admit" : "refuse", who.attempt_key());
  } catch (const std::system_error& error) {
    say(fmt::format("warning: cannot tell the job: {}", error.what()));
  }
}

int admit_command(const AdmitArguments& arguments) {
  constexpr std::chrono::minutes kPatience{10};
  const Evidence evidence(arguments.folder);
  const auto mirror = evidence.follow(Fetch::kLogs);
  Follower follower(evidence.path(), arguments.job, 1, 30);
  Applicant applicant(arguments.run);
  const pid_t rank = getppid();
  const auto end = std::chrono::steady_clock::now() + kPatience;
  for (; getppid() == rank && std::chrono::steady_clock::now() < end; follower.refresh()) {
    if (const detail::Attempt* logs = applicant.ready_in(follower)) {
      answer(*logs, objections_to(*logs, follower, evidence.path()), evidence.path());
      return kClean;
    }
    const detail::Attempt* logs = follower.attempt_of(arguments.run);
    sleep_unless_interrupted(0.1 +
                             (logs != nullptr ? (*logs)[0]->identity.world_size / 1000.0 : 0));
  }
  return kCannotJudge;
}

}  // namespace sdcwatch::cli
