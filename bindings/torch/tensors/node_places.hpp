#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

namespace sdcwatch::pytorch {

/// Finds the layer whose forward pass made a node of autograd. Each thread numbers its nodes in
/// order, so a layer's call is a range of numbers. Thread-safe.
class NodePlaces {
 public:
  /// Call it as the layer returns. `first` was the next number when it was called.
  static void add(const std::shared_ptr<const std::string>& layer, std::uint64_t first) {
    const std::uint64_t end = at::sequence_number::peek();
    if (end == first) return;
    State& all = state();
    const std::lock_guard lock(all.mutex);
    all.calls[all.count++ % kCalls] = {layer, at::RecordFunction::currentThreadId(), first, end};
  }

  /// The innermost such layer. Empty if there is none among the latest calls.
  static std::string layer_of(const torch::autograd::Node& node) {
    State& all = state();
    const std::lock_guard lock(all.mutex);
    const Call* best = nullptr;
    for (const Call& call : std::span(all.calls).first(std::min(all.count, kCalls))) {
      const bool has_it = call.thread == node.thread_id() && call.first <= node.sequence_nr() &&
                          node.sequence_nr() < call.end;
      if (has_it && (best == nullptr || call.end - call.first < best->end - best->first))
        best = &call;
    }
    return best != nullptr ? *best->layer : "";
  }

 private:
  static constexpr std::size_t kCalls = 2048;

  struct Call {
    std::shared_ptr<const std::string> layer;
    std::uint64_t thread;
    std::uint64_t first;
    std::uint64_t end;
  };

  struct State {
    std::mutex mutex;
    std::array<Call, kCalls> calls{};
    std::size_t count = 0;
  };

  static State& state() {
    static auto* all = new State();
    return *all;
  }
};

}  // namespace sdcwatch::pytorch
