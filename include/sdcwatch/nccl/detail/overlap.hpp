#pragma once

#include <sdcwatch/nccl/detail/communicators.hpp>

namespace sdcwatch::detail {

/// A group is scanned before and after as a whole. So if one of its calls writes what another reads
/// or writes, neither scan sees what that call did. This finds such calls.
class Overlaps {
 public:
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

  /// The calls of a communicator that has several streams in the group. NCCL waits for them all, so
  /// an input may be made in another stream than its scan's.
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
