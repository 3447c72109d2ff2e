#pragma once

// Finds the calls in an NCCL group whose buffers cannot be scanned reliably. A group's inputs are
// all scanned before it, and its outputs all after it.

#include <sdcwatch/nccl/detail/communicators.hpp>

namespace sdcwatch::detail {

/// Holds the scratch space for these searches, so that they rarely allocate.
class Overlaps {
 public:
  /// Visits both calls of each pair in which one writes memory that the other reads or writes. The
  /// scans around the group would not see what such a call alone did.
  template <class Visit>
  void for_each(std::span<PendingCall> calls, Visit&& visit) {
    if (calls.size() < 2) return;
    ranges_.clear();
    for (PendingCall& call : calls) {
      for (const Kind side : {Kind::kInput, Kind::kOutput}) {
        const Tensor buffer = CollectiveRecorder::buffers(call.pending).buffer(side);
        const auto begin = reinterpret_cast<std::uintptr_t>(buffer.data);
        if (buffer.count != 0)
          ranges_.push_back({begin, begin + buffer.size_bytes(), &call, side == Kind::kOutput});
      }
    }
    std::sort(ranges_.begin(), ranges_.end(),
              [](const Range& a, const Range& b) { return a.begin < b.begin; });
    for (auto a = ranges_.begin(); a != ranges_.end(); ++a) {
      for (auto b = a + 1; b != ranges_.end() && b->begin < a->end; ++b) {
        if (a->call == b->call || !(a->written || b->written)) continue;
        visit(*a->call);
        visit(*b->call);
      }
    }
  }

  /// Visits the calls of each communicator that uses several streams in the group. NCCL waits for
  /// all of those streams, so an input may still be being written in a stream other than its
  /// scan's.
  template <class Visit>
  void for_each_joined(std::span<PendingCall> calls, Visit&& visit) {
    if (calls.size() < 2) return;
    streams_.clear();
    for (const PendingCall& each : calls) {
      const std::pair stream(each.call.comm, each.call.stream);
      if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
    }
    for (PendingCall& each : calls) {
      if (std::ranges::count(streams_, each.call.comm, &StreamOf::first) > 1) visit(each);
    }
  }

 private:
  using StreamOf = std::pair<ncclComm_t, cudaStream_t>;

  struct Range {
    std::uintptr_t begin;
    std::uintptr_t end;
    PendingCall* call;
    bool written;
  };

  std::vector<Range> ranges_;
  std::vector<StreamOf> streams_;
};

}  // namespace sdcwatch::detail
