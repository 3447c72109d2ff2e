#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <sdcwatch/evidence/progress.hpp>

namespace sdcwatch::detail {

/// Keeps the latest collectives of each group and how far each has got, so that a heartbeat can say
/// where the rank is stuck. Thread-safe. It allocates only at a group's first call.
class FlightRecorder {
 public:
  struct Status {
    std::uint64_t changes = 0;  ///< Counts the times that a collective was entered or moved on.
    bool has_failed = false;
  };

  /// The host has issued a collective.
  void enter(const CollectiveState& call) {
    const std::lock_guard lock(mutex_);
    if (status_.has_failed) return;
    if (call.group >= groups_.size()) groups_.resize(std::size_t{call.group} + 1);
    if (!groups_[call.group]) groups_[call.group] = std::make_unique<GroupHistory>();
    GroupHistory& history = *groups_[call.group];
    CollectiveState& slot = history.collectives[history.count++ % kHistoryLength];
    if (history.count > kHistoryLength && !slot.is_message()) history.evicted = slot;
    slot = call;
    ++status_.changes;
  }

  /// The collective with this label has got to `stage`. It never moves backwards.
  void move(const Label& label, CollectiveStage stage) noexcept {
    const std::lock_guard lock(mutex_);
    if (status_.has_failed || label.group >= groups_.size() || !groups_[label.group]) return;
    GroupHistory& history = *groups_[label.group];
    for (std::uint64_t age = 0; age < history.size(); ++age) {
      CollectiveState& call = history.at(age);
      if (call.sequence != label.sequence || call.operation != label.operation ||
          (call.is_message() && call.peer != label.peer)) {
        continue;
      }
      // An input's record may arrive after the job has let go of the call.
      if (call.stage == CollectiveStage::kLeft ||
          (stage == CollectiveStage::kInside && call.stage != CollectiveStage::kIssued))
        return;
      call.stage = stage;
      ++status_.changes;
      return;
    }
  }

  /// Freezes the history after a failed collective. An abort lets the queued work run to its end,
  /// which would hide where the rank was.
  void fail() noexcept {
    const std::lock_guard lock(mutex_);
    status_.has_failed = true;
  }

  /// Unfreezes the history, since the job has gone on after the failure.
  void recover() noexcept {
    const std::lock_guard lock(mutex_);
    status_.has_failed = false;
    for (const std::unique_ptr<GroupHistory>& history : groups_) {
      for (std::uint64_t age = 0; history && age < history->size(); ++age)
        history->at(age).stage = CollectiveStage::kLeft;
    }
  }

  [[nodiscard]] Status status() const noexcept {
    const std::lock_guard lock(mutex_);
    return status_;
  }

  /// Fills in the heartbeat's collectives: each group's latest, and then as many others as fit.
  void describe(Heartbeat& heartbeat) const {
    std::vector<CollectiveState> further;
    const std::lock_guard lock(mutex_);
    for (const std::unique_ptr<GroupHistory>& history : groups_) {
      if (history) history->describe(heartbeat.collectives, further);
    }
    heartbeat.is_whole = heartbeat.collectives.size() <= Heartbeat::kMaxCollectives;
    std::ranges::stable_sort(further, {}, [](const CollectiveState& call) {
      return call.stage == CollectiveStage::kLeft || call.stage == CollectiveStage::kUnknown;
    });
    heartbeat.collectives.insert(heartbeat.collectives.end(), further.begin(), further.end());
    heartbeat.collectives.resize(
        std::min(heartbeat.collectives.size(), Heartbeat::kMaxCollectives));
  }

 private:
  static constexpr std::uint64_t kHistoryLength =
      512;  ///< A host may run this far ahead of its GPU.

  struct GroupHistory {
    std::array<CollectiveState, kHistoryLength> collectives{};
    std::uint64_t count = 0;
    std::optional<CollectiveState>
        evicted;  ///< The latest collective that sends and receives pushed out.

    [[nodiscard]] std::uint64_t size() const noexcept { return std::min(count, kHistoryLength); }
    CollectiveState& at(std::uint64_t age) noexcept {
      return collectives[(count - 1 - age) % kHistoryLength];
    }

    /// Adds the latest collective to `latest`. Adds to `further` the last one that has ended, and
    /// the oldest few that have not.
    void describe(std::vector<CollectiveState>& latest, std::vector<CollectiveState>& further) {
      constexpr std::size_t kMostUnfinished = 8;
      std::optional<CollectiveState> last;
      std::optional<CollectiveState> left;
      std::vector<CollectiveState> unfinished;
      bool is_passed = false;
      for (std::uint64_t age = 0; age < size(); ++age) {
        CollectiveState call = at(age);
        if (is_passed && call.stage != CollectiveStage::kInside)
          call.stage = CollectiveStage::kLeft;
        is_passed = is_passed || call.stage == CollectiveStage::kInside ||
                    call.stage == CollectiveStage::kLeft;
        if (!last && !call.is_message()) {
          last = call;
        } else if (call.stage != CollectiveStage::kLeft) {
          unfinished.push_back(call);
        } else if (!left && !call.is_message()) {
          left = call;
        }
      }
      if (!last && evicted) (last = evicted)->stage = CollectiveStage::kLeft;
      if (last) latest.push_back(*last);
      if (left) further.push_back(*left);
      std::array<std::size_t, 4> listed{};
      for (auto call = unfinished.rbegin(); call != unfinished.rend(); ++call) {
        if (listed[static_cast<std::size_t>(call->stage)]++ < kMostUnfinished)
          further.push_back(*call);
      }
    }
  };

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<GroupHistory>> groups_;
  Status status_;
};

}  // namespace sdcwatch::detail
