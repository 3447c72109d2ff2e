#pragma once

#include <sdcwatch/monitor/collective.hpp>
#include <sdcwatch/monitor/detail/record/device.hpp>

namespace sdcwatch::detail {

/// Which bytes a collective reads and writes on one member, and how the judge needs them scanned.
/// A `side` is `Kind::kInput` or `Kind::kOutput`.
struct CollectiveBuffers {
  const Collective& call;
  std::uint32_t size;
  std::uint32_t member;

  /// How many times `count` elements this rank reads or writes: 0, 1 or the group's size.
  [[nodiscard]] std::uint32_t pieces(Kind side) const noexcept {
    const bool input = side == Kind::kInput;
    const bool root = member == static_cast<std::uint32_t>(call.peer);
    switch (call.operation) {
      case Operation::kAllReduce:
        return 1;
      case Operation::kReduceScatter:
        return input ? size : 1;
      case Operation::kReduce:
        return input || root ? 1 : 0;
      case Operation::kAllGather:
        return input ? 1 : size;
      case Operation::kBroadcast:
        return (input ? root : !root || call.input != call.output) ? 1 : 0;
      case Operation::kAllToAll:
        return size;
      case Operation::kGather:
        return input ? 1 : root ? size : 0;
      case Operation::kScatter:
        return !input ? 1 : root ? size : 0;
      case Operation::kSend:
        return input ? 1 : 0;
      default:
        return input ? 0 : 1;
    }
  }

  [[nodiscard]] Tensor buffer(Kind side) const noexcept {
    return {side == Kind::kInput ? call.input : call.output, pieces(side) * call.count, call.dtype};
  }

  [[nodiscard]] bool is_scanned(Kind side) const noexcept {
    return pieces(side) != 0 && parts_for(call.dtype, parts(side)) != Parts::kNone;
  }

  /// The most bytes that any member scans, so that all charge the budget alike. Each piece costs
  /// about what reading 64 KiB does.
  [[nodiscard]] std::uint64_t cost_bytes() const noexcept {
    const std::uint64_t bytes = call.count * size_of(call.dtype);
    const std::uint64_t piece = bytes + (64 << 10);
    switch (call.operation) {
      case Operation::kReduceScatter:
      case Operation::kAllGather:
        return bytes * (size + 1);
      case Operation::kAllToAll:
        return piece * 2 * size;
      case Operation::kGather:
      case Operation::kScatter:
        return piece * (size + 1);
      case Operation::kSend:
      case Operation::kReceive:
        return bytes;
      default:
        return 2 * bytes;
    }
  }

  /// Calls `emit(const Request&)` for each scan of a side that has any. `scattered`, unless it is
  /// empty, has the pieces of an operation whose messages are not equal parts of one buffer.
  template <class Emit>
  void requests(Kind side, Label label, const void* device_factor,
                std::span<const Tensor> scattered, Emit&& emit) const {
    label.kind = side;
    Request request{buffer(side), parts(side), label, call.factor, device_factor};
    const std::uint32_t count = pieces(side);
    if (!is_piecewise(call.operation)) {
      const Operation sharded =
          side == Kind::kInput ? Operation::kAllGather : Operation::kReduceScatter;
      if (call.operation == sharded) request.tensor.offset = member * call.count;
      return emit(request);
    }
    const Tensor whole = request.tensor;
    for (std::uint32_t piece = 0; piece < count; ++piece) {
      request.tensor =
          scattered.empty() ? whole.shard(piece * call.count, call.count) : scattered[piece];
      request.tensor.offset = 0;
      if (count > 1) request.label.peer = piece;
      emit(request);
    }
  }

 private:
  /// What to compute for a side. Every output has moments, since a NaN that was received is not the
  /// receiver's fault.
  [[nodiscard]] Parts parts(Kind side) const noexcept {
    const bool input = side == Kind::kInput;
    if (!reduces(call.operation)) return input ? Parts::kDigest : Parts::kDigest | Parts::kMoments;
    const bool linear = call.reduction != Reduction::kOther;
    if (input) return linear ? Parts::kSketch : Parts::kNone;
    const Parts values = linear ? Parts::kSketch : Parts::kMoments;
    return call.operation == Operation::kAllReduce ? values | Parts::kDigest : values;
  }
};

}  // namespace sdcwatch::detail
