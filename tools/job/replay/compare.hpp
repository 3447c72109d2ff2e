#pragma once

// Compares a suspect's trace with those of reference devices. docs/replay.md lists the verdicts.

#include <algorithm>
#include <sdcwatch/evidence/diagnosis.hpp>
#include <span>

#include "traces.hpp"

namespace sdcwatch::cli {

using detail::ReplayVerdict;

/// The result of comparing traces.
struct Comparison {
  ReplayVerdict verdict = ReplayVerdict::kNotComparable;
  std::string detail{};
  std::size_t member = 0;           ///< The index of the member that the result is about.
  std::optional<std::size_t> op{};  ///< That member's first op that differs, or is unstable.
  std::uint64_t runs = 0;
  std::uint64_t failures = 0;
  std::optional<Deviation> deviation{};
  std::optional<std::size_t> reference{};  ///< The reference that has kept `op`'s right result.
  std::vector<std::string> notes{};
  std::vector<int> sms{};              ///< Those among which the fault is, if they are known.
  bool wants_more_references = false;  ///< Replaying on further references would add to it.
};

/// The lowest failure rate that `runs` runs expose 99 times in 100.
inline double rate_ruled_out(std::uint64_t runs) noexcept {
  return 1 - std::pow(0.01, 1 / static_cast<double>(runs));
}

/// Blames the suspect only for an op that got the same operands as on the reference, gave another
/// result, and is stable there. An op is *stable* on a device if all its runs there agree.
class TraceComparer {
 public:
  /// References on the same devices count as one. `is_trusted` says that one reference is enough,
  /// as when the user named it. Throws `EvidenceError` if the traces are not of the same work.
  TraceComparer(const Trace& suspect, std::span<const Trace> references, bool is_trusted)
      : suspect_(suspect), references_(references), is_trusted_(is_trusted) {
    for (const Trace& reference : references) {
      if (!std::ranges::equal(suspect.members, reference.members, {}, &MemberTrace::subject,
                              &MemberTrace::subject)) {
        throw EvidenceError(fmt::format("{} and {} are not traces of the same capture and step",
                                        suspect.path, reference.path));
      }
    }
    result_.runs = suspect.members.at(0).runs;
    for (const MemberTrace& member : suspect.members) {
      for (const std::string& text : member.notes) note(text);
    }
  }

  Comparison judge() && {
    if (references_.empty()) {
      judge_alone();
    } else if (choose_reference() && !find_fault()) {
      judge_agreement();
    }
    return std::move(result_);
  }

 private:
  static bool share_a_device(const Trace& one, const Trace& other) {
    return std::ranges::any_of(one.members, [&](const MemberTrace& a) {
      return std::ranges::any_of(other.members,
                                 [&](const MemberTrace& b) { return a.device.is(b.device); });
    });
  }

  /// Whether two traces agree in all ops up to the first that is unstable in either.
  static bool agree(const Trace& one, const Trace& other) {
    return std::ranges::equal(one.members, other.members, [](const auto& a, const auto& b) {
      return a.first_difference(0, b) >= std::min(a.first_unstable_op(), b.first_unstable_op());
    });
  }

  static std::size_t stable_ops(const Trace& trace) {
    std::size_t ops = 0;
    for (const MemberTrace& member : trace.members) ops += member.first_unstable_op();
    return ops;
  }

  void note(const std::string& text) {
    if (std::ranges::count(result_.notes, text) == 0) result_.notes.push_back(text);
  }

  /// Sets the verdict to not comparable, and returns false.
  bool refuse(std::string why) {
    result_.verdict = ReplayVerdict::kNotComparable;
    result_.detail = std::move(why);
    return false;
  }

  /// Points the result at an unstable op of `trace`, if it has one. A collective is chosen last,
  /// since it may only have received another member's unstable result.
  bool find_unstable_op(const Trace& trace) {
    for (std::size_t m = 0; m < trace.members.size(); ++m) {
      const MemberTrace& member = trace.members[m];
      const std::size_t op = member.first_unstable_op();
      if (op == member.ops.size() || op >= suspect_.members[m].ops.size()) continue;
      if (result_.op && member.ops[op].determinism == TracedOp::kCollective) continue;
      result_.member = m;
      result_.op = op;
    }
    return result_.op.has_value();
  }

  [[nodiscard]] std::string site() const {
    return suspect_.members[result_.member].ops[result_.op.value_or(0)].site();
  }

  void judge_alone() {
    refuse(
        find_unstable_op(suspect_)
            ? fmt::format(
                  "the suspect's runs differ in {}, but only a reference can tell a fault from an "
                  "operation that is not deterministic",
                  site())
            : "the suspect was replayed alone, and its runs agree; only a reference can show a "
              "fault that repeats");
  }

  /// Why a reference cannot be used, or nothing.
  [[nodiscard]] std::string why_unusable(const Trace& reference) const {
    if (share_a_device(suspect_, reference)) return "the reference is the suspect itself";
    if (reference.members[0].runs < 2) return "a reference needs two runs to agree with itself";
    for (std::size_t m = 0; m < reference.members.size(); ++m) {
      auto ours = suspect_.members[m].platform;
      auto theirs = reference.members[m].platform;
      for (const auto& [key, value] : theirs) ours.try_emplace(key, "none");
      for (const auto& [key, value] : ours) {
        if (const std::string& other = theirs.try_emplace(key, "none").first->second;
            other != value) {
          return fmt::format("{} is {} on the suspect, but {} on the reference", key, value, other);
        }
      }
    }
    return {};
  }

  /// Sets `reference_` to the most stable of the references that a majority of them agrees with.
  bool choose_reference() {
    std::vector<const Trace*> usable;
    std::string last_reason;
    for (const Trace& reference : references_) {
      const std::string why = why_unusable(reference);
      if (why.empty()) usable.push_back(&reference);
      if (!why.empty()) last_reason = why;
    }
    result_.wants_more_references = !is_trusted_;
    if (usable.empty()) return refuse(last_reason);
    if (!last_reason.empty()) note("a reference was left out: " + last_reason);
    for (const Trace* candidate : usable) {
      std::vector<const Trace*> agreeing;
      for (const Trace* other : usable) {
        if (agree(*candidate, *other)) agreeing.push_back(other);
      }
      if (2 * agreeing.size() <= usable.size()) continue;
      if (reference_ != nullptr && stable_ops(*candidate) <= stable_ops(*reference_)) continue;
      reference_ = candidate;
      agreeing_ = std::move(agreeing);
    }
    if (reference_ == nullptr) return refuse("the references disagree among themselves");
    for (const Trace* other : usable) {
      if (agree(*reference_, *other) && stable_ops(*other) == stable_ops(*reference_)) continue;
      std::erase(agreeing_, other);
      const DeviceId& device = other->members[0].device;
      note(fmt::format(
          "the reference {} on node {} disagrees with the other references; test it next",
          device.gpu_uuid, device.node_id));
    }
    return true;
  }

  struct Failures {
    std::size_t op = 0;  ///< The earliest.
    std::uint64_t runs = 0;
  };

  /// Counts the runs in which member `m` computed wrongly. Other differences only set `doubt_`.
  Failures failures_of(std::size_t m) {
    const MemberTrace& ours = suspect_.members[m];
    const MemberTrace& theirs = reference_->members[m];
    const std::size_t stable_until = theirs.first_unstable_op();
    Failures found{ours.ops.size(), 0};
    for (std::size_t run = 0; run < ours.runs; ++run) {
      const std::size_t op = ours.first_difference(run, theirs);
      if (op >= stable_until) continue;
      if (op == ours.ops.size() ||
          ours.operands[run * ours.ops.size() + op] != theirs.operands[op]) {
        doubt_ = fmt::format("the two did not run the same code on the same data, at {}",
                             theirs.ops[op].site());
      } else if (ours.ops[op].determinism == TracedOp::kInexact) {
        doubt_ = fmt::format("{} is not deterministic", ours.ops[op].site());
      } else if (ours.ops[op].determinism != TracedOp::kCollective) {
        found = {std::min(found.op, op), found.runs + 1};
      } else if (doubt_.empty()) {
        doubt_ = fmt::format(
            "the first difference is in the collective {}, which a replay runs on the host",
            ours.ops[op].site());
      }
    }
    return found;
  }

  /// The probability that all `failures` fall on the suspect's runs, if all devices fail alike.
  [[nodiscard]] double chance_of(std::uint64_t failures) const {
    double others = 0;
    for (const Trace* other : agreeing_) others += static_cast<double>(other->members[0].runs);
    double chance = 1;
    for (std::uint64_t i = 0; i < failures; ++i) {
      const auto left = static_cast<double>(result_.runs - i);
      chance *= left / (left + others);
    }
    return chance;
  }

  /// If some member failed, sets the verdict and returns true.
  bool find_fault() {
    std::vector<Failures> all;
    all.reserve(suspect_.members.size());
    for (std::size_t m = 0; m < suspect_.members.size(); ++m) all.push_back(failures_of(m));
    const Failures worst = std::ranges::max(all, {}, &Failures::runs);
    if (worst.runs == 0) return false;
    result_.member =
        static_cast<std::size_t>(std::ranges::find(all, worst.runs, &Failures::runs) - all.begin());
    result_.op = worst.op;
    result_.failures = worst.runs;
    result_.wants_more_references = true;
    const MemberTrace& ours = suspect_.members[result_.member];
    measure(ours, worst.op);

    const bool is_confirmed = std::ranges::any_of(
        agreeing_, [&](const Trace* other) { return !share_a_device(*reference_, *other); });
    const bool is_stable = ours.first_unstable_op() > worst.op;
    bool has_same_failure = false;
    for (std::size_t m = 0; m < all.size(); ++m) {
      const MemberTrace& other = suspect_.members[m];
      has_same_failure =
          has_same_failure || (!other.device.is(ours.device) && all[m].op == worst.op);
    }
    if (has_same_failure && is_stable) {
      refuse(
          fmt::format("several devices differ alike from the reference, in {}; look for a "
                      "difference in the nodes' software",
                      site()));
    } else if (!is_trusted_ && !is_confirmed && is_stable) {
      refuse(
          fmt::format("the suspect and one peer differ in {}, and no third device tells which is "
                      "right",
                      site()));
    } else if (ours.ops[worst.op].determinism == TracedOp::kOpaque &&
               chance_of(worst.runs) > 1e-3) {
      refuse(
          fmt::format("{} differs in {} of {} runs, but a kernel outside torch may not be "
                      "deterministic; more runs would tell",
                      site(), worst.runs, result_.runs));
    } else {
      result_.verdict = ReplayVerdict::kHardware;
      result_.detail = fmt::format("{} of {} runs differ from {}, given the same operands",
                                   worst.runs, result_.runs,
                                   is_confirmed ? "peers that agree with each other"
                                                : "a reference that agrees with itself");
      if (result_.deviation) result_.detail += ": " + describe(*result_.deviation);
    }
    return true;
  }

  /// Says how the op's result differs, if the suspect and a reference have both kept it.
  void measure(const MemberTrace& ours, std::size_t op) {
    for (const Trace* other : agreeing_) {
      const std::optional<KeptResult>& right = other->members[result_.member].kept;
      if (!ours.kept || !right || ours.kept->op != op || right->op != op ||
          ours.kept->bytes.size() != right->bytes.size() || ours.kept->bytes == right->bytes) {
        continue;
      }
      result_.deviation = deviation_of(*ours.kept, *right);
      result_.reference = static_cast<std::size_t>(other - references_.data());
    }
  }

  /// Sets the verdict when no member failed.
  void judge_agreement() {
    const auto any = [](const Trace& trace, std::optional<bool> MemberTrace::* field, bool value) {
      return std::ranges::any_of(trace.members, [&](const auto& m) { return m.*field == value; });
    };
    const bool is_unstable = find_unstable_op(*reference_);
    result_.wants_more_references = !is_trusted_ && is_unstable;
    if (any(suspect_, &MemberTrace::shows_symptom, true) &&
        any(*reference_, &MemberTrace::shows_symptom, true)) {
      result_.verdict = ReplayVerdict::kDataOrSoftware;
      result_.detail = "every device gives the NaN or spike, from these weights and inputs";
      if (is_unstable) doubt_ = site() + " is not deterministic";
      if (!doubt_.empty()) note("their bits could not be compared to the end: " + doubt_);
      result_.op.reset();
    } else if (is_unstable) {
      refuse(site() + " is not deterministic: the reference's own runs differ in it");
    } else if (!doubt_.empty()) {
      refuse(doubt_);
    } else {
      result_.verdict = ReplayVerdict::kNotReproduced;
      result_.detail = fmt::format(
          "all {} runs agree with the reference, which rules out a fault in over {:.2g}% of runs, "
          "with 99% confidence",
          result_.runs, 100 * rate_ruled_out(result_.runs));
      if (any(suspect_, &MemberTrace::shows_symptom, false))
        note("no device gives the job's NaN or spike");
      if (any(suspect_, &MemberTrace::matches_job, false))
        note(
            "the job's own output differs from the replay's: the fault was transient, or the job "
            "ran other kernels, as under torch.compile");
    }
  }

  const Trace& suspect_;
  std::span<const Trace> references_;
  bool is_trusted_;
  const Trace* reference_ = nullptr;
  std::vector<const Trace*> agreeing_;  ///< The references that agree with it, itself included.
  std::string doubt_;                   ///< Why a difference could not be counted as a failure.
  Comparison result_;
};

}  // namespace sdcwatch::cli
