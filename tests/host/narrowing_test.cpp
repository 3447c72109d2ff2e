#include <job/replay/candidates.hpp>
#include <sdcwatch/monitor/detail/control/capture_trigger.hpp>

#include "../support/catch.hpp"
#include "../support/evidence.hpp"
#include "../support/folder.hpp"
#include "../support/traces.hpp"

namespace narrowing_test {

using namespace sdcwatch;
using namespace sdcwatch::cli;
using namespace sdcwatch::detail;

/// Ranks count through tensor, data and pipeline parallelism. A node has one tensor-parallel group.
struct HybridJob {
  static constexpr std::uint32_t kTensor = 8;
  static constexpr std::uint64_t kBadStep = 9;

  std::uint32_t data;
  std::uint32_t stages;
  std::uint32_t faulty;
  bool is_nan;
  bool is_backward;

  [[nodiscard]] std::uint32_t ranks() const { return kTensor * data * stages; }
  [[nodiscard]] std::uint32_t stage(std::uint32_t rank) const { return rank / kTensor / data; }
  [[nodiscard]] bool is_in_faulty_replica(std::uint32_t rank) const {
    return rank / kTensor % data == faulty / kTensor % data;
  }
  [[nodiscard]] Identity identity(std::uint32_t rank) const {
    return {"hybrid",
            fmt::format("n{}", rank / kTensor),
            fmt::format("GPU-{}", rank),
            "",
            rank,
            ranks(),
            rank + 1};
  }

  /// A forward error spoils the later stages, and then every gradient of the replica. A backward
  /// one spoils the gradients from its stage back. Either reaches all ranks with the gradients'
  /// norm.
  [[nodiscard]] std::vector<Record> records(std::uint32_t rank, std::uint64_t step) const {
    const bool is_hit = step == kBadStep && is_in_faulty_replica(rank);
    const std::pair<Kind, bool> sites[] = {
        {Kind::kActivation, is_hit && !is_backward && stage(rank) >= stage(faulty)},
        {Kind::kGradient, is_hit && (!is_backward || stage(rank) <= stage(faulty))},
        {Kind::kOutput, step == kBadStep}};
    std::vector<Record> made;
    for (const auto& [kind, is_odd] : sites) {
      Record& record = made.emplace_back();
      record.label.kind = kind;
      record.label.step = step;
      record.label.order = static_cast<std::uint32_t>(made.size());
      record.result.parts = Parts::kMoments;
      record.result.totals.count = 100;
      record.result.totals.nan_count = is_odd && is_nan ? 1 : 0;
      record.result.totals.moments = {is_odd ? 1000.0 : 1.0, 10, 3, {}};
    }
    return made;
  }

  /// Writes the logs, and returns the captures that the ranks' triggers and claims lead to.
  [[nodiscard]] std::vector<CaptureInfo> run(const std::filesystem::path& out) const {
    std::map<std::uint32_t, CaptureInfo> wanted;
    for (std::uint32_t rank = 0; rank < ranks(); ++rank) {
      const Identity who = identity(rank);
      CaptureTrigger cues(rank, false);
      cues.enable(rank - rank % kTensor, false);
      std::string bytes(kFileMagic);
      encode(bytes, Header{kFormatVersion, 0, who});
      encode(bytes, GroupEntry{0, stage(rank), kTensor * data, rank % (kTensor * data), "stage"});
      encode(bytes, NameEntry{0, "layer"});
      for (std::uint64_t step = 0; step <= kBadStep; ++step) {
        for (const Record& record : records(rank, step)) {
          cues.observe(record);
          if (record.label.kind != Kind::kOutput && step + 1 >= kBadStep) encode(bytes, record);
        }
        Record mark{};
        mark.label.kind = Kind::kStep;
        mark.label.step = step;
        if (step + 1 >= kBadStep) encode(bytes, mark);
      }
      encode(bytes, Trailer{true});
      test::write_file(out / segment_name(who, 0), bytes);

      const std::optional<CaptureRequest> cue = cues.take(kBadStep, kBadStep);
      if (!cue || !cue->anomaly) continue;
      CaptureInfo& capture = wanted[rank - rank % kTensor];
      capture.step = cue->step;
      capture.reason = cue->reason;
      capture.members.push_back({"", who, cue->anomaly->label.kind, stage(rank) != stage(faulty)});
    }
    CaptureQuota claims;
    std::vector<CaptureInfo> granted;
    for (const bool is_downstream : {false, true}) {
      for (const auto& [group, capture] : wanted) {
        if (capture.is_downstream() != is_downstream) continue;
        claims.add({capture.step, group, capture.reason, 1, 100, 0});
        if (claims.find(capture.step, group)) granted.insert(granted.begin(), capture);
      }
    }
    return granted;
  }
};

TEST_CASE("The number of replays does not grow with the ranks", "[replay]") {
  const auto [data, stages] =
      GENERATE(table<std::uint32_t, std::uint32_t>({{3, 4}, {12, 8}, {96, 16}}));
  const bool is_nan = GENERATE(false, true);
  const std::uint32_t ranks = HybridJob::kTensor * data * stages;
  const HybridJob job{data, stages, static_cast<std::uint32_t>(mix(ranks, is_nan) % ranks), is_nan,
                      is_nan == (stages == 8)};
  CAPTURE(ranks, job.faulty, is_nan);
  const test::TempFolder folder;
  const std::vector<CaptureInfo> captures = job.run(folder.path);
  EvidenceFolder evidence(folder.path);
  evidence.refresh();
  const std::vector<Attempt> attempts = evidence.attempts();
  const CandidateRanker ranker(test::judge(folder.path), attempts);
  const std::string faulty = job.identity(job.faulty).gpu_uuid;
  bool comes_back = true;
  std::size_t replays = 0;
  const Replayer replay = [&](const DeviceSet& device_set, const Trace* /*like*/) {
    ++replays;
    const auto error = [&](const std::string& device, std::size_t op, std::size_t /*run*/) {
      return comes_back && device == faulty && op == 1;
    };
    return test::Chain{device_set.devices, 10, error}.trace(HybridJob::kTensor);
  };
  const auto diagnose = [&] {
    const auto replay_candidate = [&](const Candidate& candidate) {
      return replay_and_compare(candidate.device_set(),
                                ranker.peers_of(candidate, [](auto&) { return true; }), false,
                                replay);
    };
    replays = 0;
    return test_candidates(ranker.rank_all(captures), ranker.max_candidates(), replay_candidate,
                           [](const CandidateOutcome&) {})
        .back();
  };

  const CandidateOutcome found = diagnose();

  CHECK(captures.size() <= CaptureQuota::kGroupsAtOnce);
  CHECK(found.outcome.comparison.verdict == ReplayVerdict::kHardware);
  CHECK(found.candidate.owners[found.outcome.comparison.member].rank == job.faulty);
  CHECK(replays == 4);
  comes_back = false;
  CHECK(diagnose().outcome.comparison.verdict == ReplayVerdict::kNotReproduced);
  CHECK(replays <= 2 * CaptureQuota::kGroupsAtOnce);
}

TEST_CASE("Claims are limited in rate, in groups and in bytes", "[replay]") {
  CaptureQuota claims;
  const auto claim = [&](std::uint64_t step, std::uint64_t group, CaptureReason reason) {
    claims.add({step, group, reason, 10, 100, 0});
    const std::optional<CaptureGrant> grant = claims.find(step, group);
    return !grant ? '-' : grant->has_room ? 'T' : 'd';
  };
  std::string got;

  for (std::uint64_t group = 0; group < 5; ++group) got += claim(7, group, CaptureReason::kSpike);
  CHECK(got == "TTTT-");
  got.clear();
  for (const int step : {8, 106, 107, 306, 307}) got += claim(step, 9, CaptureReason::kSpike);
  CHECK(got == "--T-d");  // The pause doubles, and spikes get half of the room.
  got.clear();
  for (const int step : {308, 309}) got += claim(step, 9, CaptureReason::kNan);
  for (int step = 310; step < 316; ++step) got += claim(step, 9, CaptureReason::kRequest);
  CHECK(got == "T-TTTTdd");
}

TEST_CASE("A member that saw nothing joins its group's capture, once", "[replay]") {
  CaptureTrigger cues(5, false);
  cues.enable(4, false);
  ControlState orders;
  orders.quota.add({7, 0, CaptureReason::kSpike, 1, 100, 0});
  cues.poll(orders, 8, 10);
  CHECK(!cues.take(8, 8));

  orders.quota.add({7, 4, CaptureReason::kSpike, 1, 100, 0});
  cues.poll(orders, 8, 10);
  const CaptureRequest cue = cues.take(8, 8).value_or(CaptureRequest{});
  cues.poll(orders, 9, 11);

  CHECK((cue.step == 7 && cue.only_joins));
  CHECK(!cues.take(9, 9));
}

}  // namespace narrowing_test
