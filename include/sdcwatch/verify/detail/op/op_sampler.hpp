#pragma once

#include <array>
#include <bit>
#include <functional>
#include <memory>
#include <optional>
#include <sdcwatch/monitor/detail/budget/allotment.hpp>
#include <sdcwatch/verify/detail/op/kernel_kind.hpp>

namespace sdcwatch::detail {

struct GraphSite;

/// What the verifier is to do with one operation.
struct Pick {
  enum Task : std::uint8_t {
    kNothing,
    kObserve,  ///< It is not sampled, but the verifier has to see the call.
    kCheck,
  };

  KernelKind* kind = nullptr;
  Task task = kNothing;
  std::uint64_t number = 0;           ///< Among the step's calls of its kind.
  bool has_twin = false;              ///< Its digests are wanted. See Note [Twins].
  std::shared_ptr<GraphSite> site{};  ///< Set if a CUDA graph is capturing it.

  explicit operator bool() const noexcept { return task != kNothing; }
};

/// How much a step may verify.
struct Allowance {
  std::optional<double> given;      ///< The user's share of all calls, which has a floor.
  std::optional<double> verify_ns;  ///< Else the plan's time.
  double blind = 0;                 ///< Else, and for a kind whose work is not known, this share.
  std::function<double(double)> raise = std::identity();  ///< What the control file makes of each.
  bool has_proof = false;                                 ///< A fault is proven, on some rank.
};

/// Picks the operations to verify. A step waits for its slowest rank, so the choice follows from
/// the step and the call's number within its kind alone, and all ranks pay in the same steps. There
/// are two exceptions. After a mismatch, the rank favours that kind, and after a proof pursues it.
/// And for a few steps after a `SamplingHint`, it spends its checks in a *focus*: on the main
/// kernels just before the anomalous record.
///
/// Thread-safe. `count` takes a lock for a kind's first call alone, and `stops` and `is_picked`
/// never do. A hook may keep the sampler after the verifier is gone.
class OpSampler {
 public:
  /// The calls of a step, and their work.
  struct Totals {
    std::uint64_t calls = 0;
    double work_ns = 0;
  };

  /// Counts a call, and returns its number.
  std::uint64_t count(KernelKind& kind) noexcept {
    if (kind.sampler_.load(std::memory_order_acquire) != this) [[unlikely]]
      enlist(kind);
    return kind.calls_.fetch_add(1, std::memory_order_relaxed);
  }

  /// Counts the calls that a CUDA graph replays, and returns the first one's number.
  std::uint64_t count_replayed(KernelKind& kind, std::uint64_t calls) noexcept {
    if (kind.sampler_.load(std::memory_order_acquire) != this) enlist(kind);
    replayed_ += calls;
    return kind.calls_.fetch_add(calls, std::memory_order_relaxed);
  }

  /// The share of the kind's calls that this step is to check.
  static double share_of(const KernelKind& kind) noexcept {
    return 0x1p-64 * static_cast<double>(kind.share_);
  }

  /// A quick test of whether the verifier or the meter must see the call.
  [[nodiscard]] bool stops(const KernelKind& kind, std::uint64_t number) const noexcept {
    return is_due(kind, number) || kind.is_metered_ || kind.is_in_focus_ || kind.has_twins_ ||
           is_awaited(kind);
  }

  /// `order` is that of the monitor's next record, and so says where in the step the job is.
  bool is_picked(const KernelKind& kind, std::uint64_t number, std::uint32_t order) noexcept {
    if (const std::uint32_t focus = focus_; focus != 0)
      return kind.is_in_focus_ && is_due_in_focus(focus - 1, order);
    return is_due(kind, number);
  }

  /// See `CheckTracker::awaited`.
  void await(std::array<const KernelKind*, 2> kinds) noexcept {
    std::ranges::copy(kinds, awaited_);
  }
  [[nodiscard]] bool is_awaited(const KernelKind& kind) const noexcept {
    return awaited_[0] == &kind || awaited_[1] == &kind;
  }

  /// Stops every call of the kinds for which `has_twins(kind)` is true.
  template <class HasTwins>
  void watch_twins(HasTwins&& has_twins) {
    const std::lock_guard lock(mutex_);
    for (const Member& member : members_) member.kind->has_twins_ = has_twins(*member.kind);
  }

  /// Has the hooks measure every call of the next step.
  void meter_next_step() noexcept { meters_next_step_ = true; }

  /// The calls that have passed a hook in this step so far.
  std::uint64_t calls() {
    const std::lock_guard lock(mutex_);
    std::uint64_t sum = 0;
    for (const Member& member : members_) sum += member.kind->calls_;
    return sum - std::min(sum, replayed_.load());
  }

  Totals end_step(const CostModel& model) {
    const std::lock_guard lock(mutex_);
    Totals totals;
    replayed_ = 0;
    for (Member& member : members_) {
      KernelKind& kind = *member.kind;
      member.calls = kind.calls_.exchange(0);
      member.last = kind.meter.end_step(static_cast<double>(member.calls), model, kind.is_gemm);
      totals.calls += member.calls;
      totals.work_ns += member.last.work_ns;
    }
    return totals;
  }

  /// Sets each kind's share for a step, from the work of the last. `anomaly` is the order of a
  /// record to focus on.
  void begin_step(std::uint64_t step, const Allowance& allowance,
                  std::optional<std::uint32_t> anomaly) {
    const std::lock_guard lock(mutex_);
    step_ = step;
    new_share_ = allowance.raise(allowance.given.value_or(allowance.blind));
    for (Member& member : members_) {
      // For a quarter of the time at most, since the kernel may merely be inexact.
      if (member.kind->is_newly_suspected_.exchange(false) && step >= member.suspect_again_from) {
        member.suspected_until = step + kSuspectSteps;
        member.suspect_again_from = step + 4 * kSuspectSteps;
      }
    }
    share_out(allowance);
    // Hashed, so as not to keep time with a job that alternates between two kinds of step.
    const bool is_metered =
        meters_next_step_.exchange(false) || ++steps_ <= kFirstSteps || mix(step) % 16 == 0;
    for (Member& member : members_) {
      const bool is_pursued = member.kind->onset.pursues(step, allowance.has_proof);
      if (is_pursued) {  // A focus would take its checks away.
        focus_ = 0;
        anomaly.reset();
      }
      const double share = is_pursued ? 1 : allowance.raise(member.share);
      const bool has_floor = allowance.given && share != 0;
      set_share(*member.kind, has_floor ? std::max(share, member.floor) : share, is_metered);
    }
    set_focus(anomaly);
  }

  /// Calls `log(KernelEntry)` for each kind that has done work since the last call.
  template <class Log>
  void take_entries(Log&& log) {
    const std::lock_guard lock(mutex_);
    for (const Member& member : members_) {
      KernelEntry entry = member.kind->meter.take_entry();
      entry.name = member.kind->name;
      if (entry.work_ns != 0 || entry.tried != 0) log(std::move(entry));
    }
  }

  /// Calls `log(OnsetEntry)` for each kind whose fault may be older than was thought.
  template <class Log>
  void take_onsets(std::uint64_t step, Log&& log) {
    const std::lock_guard lock(mutex_);
    for (const Member& member : members_) {
      if (const std::optional<OnsetEntry> entry = member.kind->onset.take_entry(step)) log(*entry);
    }
  }

 private:
  static constexpr double kFloor = 0.5;  // Checks in a step, however small the model.
  static constexpr std::uint64_t kFirstSteps = 3;
  static constexpr std::uint64_t kFocusSteps = 8;
  static constexpr std::uint64_t kSuspectSteps = 64;
  static constexpr std::uint64_t kAll = ~std::uint64_t{0};

  struct Member {
    KernelKind* kind;
    double share;  ///< Before the control file has raised it.
    double floor = 0;
    std::uint64_t calls = 0;  ///< In the last step.
    OpMeter::Step last{};
    std::uint64_t suspected_until = 0;
    std::uint64_t suspect_again_from = 0;
  };

  [[gnu::noinline]] void enlist(KernelKind& kind) noexcept {
    const std::lock_guard lock(mutex_);
    if (kind.sampler_ == this) return;
    members_.push_back({&kind, new_share_});
    kind.meter.reset();
    kind.onset = {};
    kind.calls_ = 0;
    kind.is_in_focus_ = kind.has_twins_ = kind.is_newly_suspected_ = false;
    set_share(kind, new_share_, true);
    kind.sampler_ = this;
  }

  /// A kind that the last step did not call keeps its planned share.
  void share_out(const Allowance& allowance) {
    std::uint64_t calls[2] = {};  // Of other operations, and of GEMMs.
    for (const Member& member : members_) calls[member.kind->is_gemm ? 1 : 0] += member.calls;
    const double for_gemms = calls[0] == 0 ? kFloor : calls[1] == 0 ? 0 : 0.75 * kFloor;
    const double unplanned = allowance.given.value_or(allowance.blind);
    const bool is_planned = !allowance.given && allowance.verify_ns;

    std::vector<Member*> planned;
    std::vector<KindDemand> demands;
    for (Member& member : members_) {
      member.floor = member.kind->is_gemm ? share_for(for_gemms, calls[1])
                                          : share_for(kFloor - for_gemms, calls[0]);
      if (is_planned && member.last.verify_ns > 0 && member.last.reachable_ns > 0) {
        planned.push_back(&member);
        demands.push_back(
            {member.last.reachable_ns, member.last.verify_ns, step_ < member.suspected_until});
      } else if (!is_planned || member.calls != 0) {
        member.share = unplanned;
      }
    }
    if (!is_planned) return;
    const std::vector<double> shares = allot(demands, allowance.verify_ns.value_or(0));
    for (std::size_t i = 0; i < planned.size(); ++i) planned[i]->share = shares[i];
  }

  void set_share(KernelKind& kind, double share, bool is_metered) const noexcept {
    const std::uint64_t width = share >= 1 ? kAll : static_cast<std::uint64_t>(share * 0x1p64);
    kind.share_ = width;
    kind.window_ = kind.phase_ + step_ * width;
    kind.is_metered_ = is_metered && kind.metering_ == KernelKind::Metering::kByHook;
  }

  /// The focus takes in the GEMMs, and any other kind that has a fiftieth of the work.
  void set_focus(std::optional<std::uint32_t> anomaly) noexcept {
    double work = 0;
    for (const Member& member : members_) work += member.last.reachable_ns;
    const auto is_main = [&](const Member& member) {
      return member.kind->is_gemm || (member.kind->metering_ == KernelKind::Metering::kByHook &&
                                      member.last.reachable_ns >= work / 50);
    };
    double calls = 0;
    double checks = 0;
    for (const Member& member : members_) {
      if (!is_main(member)) continue;
      calls += static_cast<double>(member.calls);
      checks +=
          static_cast<double>(member.calls) * 0x1p-64 * static_cast<double>(member.kind->share_);
    }
    checks_per_step_ = std::max<std::uint64_t>(1, static_cast<std::uint64_t>(checks));
    last_in_focus_ = in_focus_.exchange(0);
    if (step_ >= focused_at_ + kFocusSteps || last_in_focus_ == 0) focus_ = 0;
    // A large share reaches those kernels often enough, and must not turn away from the rest.
    if (anomaly && checks > 0 && checks < 0.25 * calls && step_ >= next_focus_from_) {
      focus_ = *anomaly + 1;
      focused_at_ = step_;
      next_focus_from_ = step_ + 4 * kFocusSteps;
    }
    for (const Member& member : members_)
      member.kind->is_in_focus_ = focus_ != 0 && is_main(member);
  }

  /// The share that gives `count` operations so many checks. The count is cut to three bits, so
  /// that peers whose counts differ a little still agree.
  static double share_for(double checks, std::uint64_t count) noexcept {
    const int cut = std::max(0, static_cast<int>(std::bit_width(count)) - 3);
    return count == 0 ? 0 : checks / static_cast<double>(count >> cut << cut);
  }

  /// The golden ratio spreads the calls evenly round a circle. A window as wide as the share moves
  /// on by its width in each step, and so reaches every call once in a rotation.
  static bool is_due(const KernelKind& kind, std::uint64_t number) noexcept {
    const std::uint64_t share = kind.share_;
    return (number + 1) * 0x9e3779b97f4a7c15 - kind.window_ < share || share == kAll;
  }

  /// The calls within two records before the anomalous one are checked in rotation.
  bool is_due_in_focus(std::uint32_t anomaly, std::uint32_t order) noexcept {
    if (order > anomaly || order + 2 < anomaly) return false;
    const std::uint64_t index = in_focus_++;
    const std::uint64_t checks = checks_per_step_;
    const std::uint64_t count = std::max(last_in_focus_.load(), index + 1);
    return (index + step_ * checks) % count < checks && (index < checks || index < last_in_focus_);
  }

  std::atomic<const KernelKind*> awaited_[2] = {};
  std::atomic<std::uint64_t> step_ = 0;
  std::atomic<std::uint64_t> replayed_ = 0;  ///< Of the calls of this step.
  std::atomic<bool> meters_next_step_ = false;
  std::atomic<std::uint32_t> focus_ = 0;  ///< One more than the anomalous record's order, or 0.
  std::atomic<std::uint64_t> checks_per_step_ = 1;
  std::atomic<std::uint64_t> in_focus_ = 0;       ///< The calls in focus so far in this step.
  std::atomic<std::uint64_t> last_in_focus_ = 0;  ///< Those of the whole last step.

  std::mutex mutex_;  // It guards the rest.
  std::vector<Member> members_;
  double new_share_ = 0;
  std::uint64_t steps_ = 0;
  std::uint64_t focused_at_ = 0;
  std::uint64_t next_focus_from_ = 0;
};

}  // namespace sdcwatch::detail
