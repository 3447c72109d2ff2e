#pragma once

// The latest collectives of each group, and how far each has got.

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <sdcwatch/evidence/progress.hpp>

namespace sdcwatch::detail {

/// Thread-safe. It allocates at a group's first call.
class FlightRecorder {
 public:
  struct Mood {
    std::uint64_t changes = 0;
    bool has_failed = false;
  };

  void enter(const CollectiveState& visit) {
    const std::lock_guard lock(mutex_);
    if (mood_.has_failed) return;
    if (visit.group >= groups_.size()) groups_.resize(std::size_t{visit.group} + 1);
    if (!groups_[visit.group]) groups_[visit.group] = std::make_unique<Page>();
    Page& page = *groups_[visit.group];
    CollectiveState& slot = page.collectives[page.count++ % kKept];
    if (page.count > kKept && !slot.is_message()) page.evicted = slot;
    slot = visit;
    ++mood_.changes;
  }

  void move(const Label& label, CollectiveStage stage) noexcept {
    const std::lock_guard lock(mutex_);
    if (mood_.has_failed || label.group >= groups_.size() || !groups_[label.group]) return;
    Page& page = *groups_[label.group];
    for (std::uint64_t age = 0; age < page.size(); ++age) {
      CollectiveState& visit = page.at(age);
      if (visit.sequence != label.sequence || visit.operation != label.operation ||
          (visit.is_message() && visit.peer != label.peer)) {
        continue;
      }
      // An input's record may arrive after the job has let go of the call.
      if (visit.stage == CollectiveStage::kLeft ||
          (stage == CollectiveStage::kInside && visit.stage != CollectiveStage::kIssued))
        return;
      visit.stage = stage;
      ++mood_.changes;
      return;
    }
  }

  /// An abort lets queued work run to its end, so the book stands still from here on.
  void fail() noexcept {
    const std::lock_guard lock(mutex_);
    mood_.has_failed = true;
  }

  /// The job has gone on after a failure.
  void recover() noexcept {
    const std::lock_guard lock(mutex_);
    mood_.has_failed = false;
    for (const std::unique_ptr<Page>& page : groups_) {
      for (std::uint64_t age = 0; page && age < page->size(); ++age)
        page->at(age).stage = CollectiveStage::kLeft;
    }
  }

  [[nodiscard]] Mood mood() const noexcept {
    const std::lock_guard lock(mutex_);
    return mood_;
  }

  void describe(Heartbeat& heartbeat) const {
    std::vector<CollectiveState> further;
    const std::lock_guard lock(mutex_);
    for (const std::unique_ptr<Page>& page : groups_) {
      if (page) page->describe(heartbeat.collectives, further);
    }
    heartbeat.is_whole = heartbeat.collectives.size() <= Heartbeat::kMaxCollectives;
    std::ranges::stable_sort(further, {}, [](const CollectiveState& visit) {
      return visit.stage == CollectiveStage::kLeft || visit.stage == CollectiveStage::kUnknown;
    });
    heartbeat.collectives.insert(heartbeat.collectives.end(), further.begin(), further.end());
    heartbeat.collectives.resize(
        std::min(heartbeat.collectives.size(), Heartbeat::kMaxCollectives));
  }

 private:
  static constexpr std::uint64_t kKept = 512;  ///< A host may run this far ahead of its GPU.

  struct Page {
    std::array<CollectiveState, kKept> collectives{};
    std::uint64_t count = 0;
    std::optional<CollectiveState>
        evicted;  ///< The latest collective, should only messages be left.

    [[nodiscard]] std::uint64_t size() const noexcept { return std::min(count, kKept); }
    CollectiveState& at(std::uint64_t age) noexcept {
      return collectives[(count - 1 - age) % kKept];
    }

    /// Adds the latest collective, and apart from it the last one left and the first unfinished.
    void describe(std::vector<CollectiveState>& latest, std::vector<CollectiveState>& further) {
      constexpr std::size_t kMostUnfinished = 8;
      std::optional<CollectiveState> last;
      std::optional<CollectiveState> left;
      std::vector<CollectiveState> unfinished;
      bool is_passed = false;
      for (std::uint64_t age = 0; age < size(); ++age) {
        CollectiveState visit = at(age);
        if (is_passed && visit.stage != CollectiveStage::kInside)
          visit.stage = CollectiveStage::kLeft;
        is_passed = is_passed || visit.stage == CollectiveStage::kInside ||
                    visit.stage == CollectiveStage::kLeft;
        if (!last && !visit.is_message()) {
          last = visit;
        } else if (visit.stage != CollectiveStage::kLeft) {
          unfinished.push_back(visit);
        } else if (!left && !visit.is_message()) {
          left = visit;
        }
      }
      if (!last && evicted) (last = evicted)->stage = CollectiveStage::kLeft;
      if (last) latest.push_back(*last);
      if (left) further.push_back(*left);
      std::array<std::size_t, 4> listed{};
      for (auto visit = unfinished.rbegin(); visit != unfinished.rend(); ++visit) {
        if (listed[static_cast<std::size_t>(visit->stage)]++ < kMostUnfinished)
          further.push_back(*visit);
      }
    }
  };

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<Page>> groups_;
  Mood mood_;
};

}  // namespace sdcwatch::detail
