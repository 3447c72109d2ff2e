#pragma once

// The bytes of a stored judgement. judgement.hpp says what it is for, and docs/formats.md lists
// the frames.

#include <sdcwatch/evidence/codec.hpp>
#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>
#include <set>

namespace sdcwatch::detail {

inline constexpr std::string_view kJudgementMagic = "SDCWJUDG";
inline constexpr std::uint64_t kJudgementVersion = 1;
inline constexpr std::size_t kMaxDetailBytes = 1200;

/// The first byte of a frame. Ranks belong to the finding or gap before them.
enum class JudgementPart : std::uint8_t {
  kVersion,
  kJudged,
  kFinding,
  kSide,
  kDoubt,
  kGap,
  kRanks,
  kAgreed
};

/// An optional number, as 0 or as 1 more than its value.
template <class Io, class Optional>
void optional_number(Io& io, Optional& value) {
  std::uint64_t stored = value ? static_cast<std::uint64_t>(*value) + 1 : 0;
  io.number(stored, kMaxStep);
  if constexpr (!std::is_const_v<Optional>) {
    if (stored != 0) value = static_cast<typename Optional::value_type>(stored - 1);
  }
}

template <class Io, EntryOf<Finding> Self>
void layout(Io& io, Self& finding) {
  io.number(finding.kind, up_to(FindingKind::kHang));
  io.number(finding.grade, up_to(Grade::kProof));
  io.number(finding.component, up_to(Component::kNode));
  io.number(finding.check, up_to(Check::kProgress));
  optional_number(io, finding.rank);
  io.number(finding.events);
  io.number(finding.first_step, kMaxStep);
  io.number(finding.last_step, kMaxStep);
  io.fixed(finding.lost_gpu_hours);
  io.text(finding.id, 16);
  io.text(finding.site);
  io.text(finding.detail, kMaxDetailBytes);
}

template <class Io, EntryOf<Doubt> Self>
void layout(Io& io, Self& doubt) {
  io.fixed(doubt.id);
  io.number(doubt.kind, up_to(Doubt::Kind::kFault));
  io.number(doubt.check, up_to(Check::kProgress));
  io.number(doubt.rests_on_replicas, 1);
  for (auto* step : {&doubt.last_clean, &doubt.seen_at, &doubt.until}) io.fixed(*step);
  io.require(doubt.last_clean >= kLongAgo && doubt.last_clean <= static_cast<Step>(kMaxStep) &&
             doubt.seen_at >= kNever && doubt.seen_at <= static_cast<Step>(kMaxStep));
  io.fixed(doubt.gpu_of_rank);
  io.text(doubt.what);
}

template <class Io, EntryOf<Gap> Self>
void layout(Io& io, Self& gap) {
  optional_number(io, gap.first_step);
  optional_number(io, gap.last_step);
  io.text(gap.kind);
  io.text(gap.detail, kMaxDetailBytes);
}

/// Sorts ranges of steps, and merges those that touch.
inline std::vector<std::pair<Step, Step>> joined(std::vector<std::pair<Step, Step>> ranges) {
  std::ranges::sort(ranges);
  std::vector<std::pair<Step, Step>> list;
  for (const auto& range : ranges) {
    if (list.empty() || range.first > list.back().second + 1) list.push_back(range);
    list.back().second = std::max(list.back().second, range.second);
  }
  return list;
}

inline std::string encode_judgement(const AttemptVerdict& verdict) {
  constexpr std::size_t kRanksInFrame = 512;
  std::string bytes(kJudgementMagic);
  const auto frame = [&](JudgementPart part, auto&& fill) {
    Encoder io;
    io.number(part);
    fill(io);
    append_frame(bytes, io.payload());
  };
  const auto add_ranks = [&](std::span<const int> ranks) {
    for (std::size_t first = 0; first < ranks.size(); first += kRanksInFrame) {
      frame(JudgementPart::kRanks, [&](Encoder& io) {
        for (const int rank : ranks.subspan(first, std::min(kRanksInFrame, ranks.size() - first)))
          io.number(rank);
      });
    }
  };
  frame(JudgementPart::kVersion, [](Encoder& io) { io.number(kJudgementVersion); });
  for (const Finding& finding : verdict.findings) {
    frame(JudgementPart::kFinding, [&](Encoder& io) { layout(io, finding); });
    for (const std::vector<int>& side : finding.sides) {
      frame(JudgementPart::kSide, [](Encoder& /*io*/) {});
      add_ranks(side);
    }
  }
  for (const Doubt& doubt : verdict.doubts) {
    if (doubt.kind == Doubt::Kind::kFault ||
        (doubt.kind == Doubt::Kind::kUnchecked && doubt.until != kForever))
      frame(JudgementPart::kDoubt, [&](Encoder& io) { layout(io, doubt); });
  }
  // The other gaps are about how the logs stand now.
  const std::set<std::string_view> lasting = {"ring_full",    "not_recorded", "forked_child",
                                              "write_failed", "damaged",      "unwatched"};
  for (const Gap& gap : verdict.gaps) {
    if (!lasting.contains(gap.kind)) continue;
    frame(JudgementPart::kGap, [&](Encoder& io) { layout(io, gap); });
    add_ranks(gap.ranks);
  }
  if (verdict.replicas_agreed != kForever && verdict.replicas_agreed != kNever)
    frame(JudgementPart::kAgreed, [&](Encoder& io) { io.number(verdict.replicas_agreed); });
  // These come last, so that a file which is cut short vouches for no step.
  for (const auto& range : joined(verdict.judged)) {
    frame(JudgementPart::kJudged, [&](Encoder& io) {
      io.number(range.first);
      io.number(range.second);
    });
  }
  return bytes;
}

/// Reads up to the first frame that is damaged, or is of another version.
inline AttemptVerdict decode_judgement(std::string_view bytes) {
  AttemptVerdict verdict;
  std::vector<int>* ranks = nullptr;
  bytes.remove_prefix(bytes.starts_with(kJudgementMagic) ? kJudgementMagic.size() : bytes.size());
  for (std::string_view payload; !(payload = frame_payload(bytes)).empty();
       bytes.remove_prefix(kFrameHead + payload.size() + 4)) {
    Decoder io(payload);
    JudgementPart part{};
    io.number(part, up_to(JudgementPart::kAgreed));
    if (part != JudgementPart::kRanks) ranks = nullptr;
    const auto read_into = [&](auto& list) {
      layout(io, list.emplace_back());
      if (!io.valid()) list.pop_back();
    };
    if (part == JudgementPart::kVersion) {
      std::uint64_t version = 0;
      io.number(version);
      io.require(version == kJudgementVersion);
    } else if (part == JudgementPart::kFinding) {
      read_into(verdict.findings);
    } else if (part == JudgementPart::kSide && !verdict.findings.empty()) {
      ranks = &verdict.findings.back().sides.emplace_back();
    } else if (part == JudgementPart::kDoubt) {
      read_into(verdict.doubts);
    } else if (part == JudgementPart::kGap) {
      read_into(verdict.gaps);
      if (io.valid()) ranks = &verdict.gaps.back().ranks;
    } else if (part == JudgementPart::kAgreed) {
      io.number(verdict.replicas_agreed, kMaxStep);
    } else if (part == JudgementPart::kJudged) {
      auto& range = verdict.judged.emplace_back();
      io.number(range.first, kMaxStep);
      io.number(range.second, kMaxStep);
    }
    while (ranks != nullptr && io.valid() && io.has_more())
      io.number(ranks->emplace_back(), kMaxRanks);
    if (!io.valid()) break;
  }
  return verdict;
}

}  // namespace sdcwatch::detail
