#pragma once

// Says what a call of a c10d op reads and writes, in the terms of NCCL's collectives.

#include <ATen/core/ivalue.h>

#include <sdcwatch/monitor/detail/record/collective_buffers.hpp>

#include "../core/tensors.hpp"

namespace sdcwatch::pytorch {

/// Memory that a collective reads or writes. It keeps nothing alive.
struct Region {
  Tensor view;
  c10::Device device = c10::kCPU;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;  ///< Empty if unreadable.

  /// Backends differ in the order in which they send the elements of a tensor that is not
  /// contiguous. That does not matter `in_place`.
  explicit Region(const at::Tensor& tensor, bool in_place = false) : device(tensor.device()) {
    view.count = static_cast<std::uint64_t>(tensor.numel());
    if (!is_readable(tensor) ||
        !(in_place ? tensor.is_non_overlapping_and_dense() : tensor.is_contiguous())) {
      return;
    }
    view = view_of(tensor);
    storage = tensor.storage().getWeakStorageImpl();
  }

  [[nodiscard]] bool overlaps(const Region& other) const noexcept {
    return other.storage && !other.storage->expired() && overlaps(other.view);
  }

  [[nodiscard]] bool overlaps(const Tensor& other) const noexcept {
    const auto mine = reinterpret_cast<std::uintptr_t>(view.data);
    const auto theirs = reinterpret_cast<std::uintptr_t>(other.data);
    return storage && !storage->expired() && mine < theirs + other.size_bytes() &&
           theirs < mine + view.size_bytes();
  }

  /// Keeps the memory for a scan. Null if it is gone, or has moved, as FSDP's does when resized.
  [[nodiscard]] c10::intrusive_ptr<c10::StorageImpl> pin() const {
    auto held = storage ? storage->lock() : nullptr;
    if (!held || view.count == 0) return held;
    const auto begin = reinterpret_cast<std::uintptr_t>(held->data());
    const auto first = reinterpret_cast<std::uintptr_t>(view.data);
    return begin <= first && first + view.size_bytes() <= begin + held->nbytes() ? held : nullptr;
  }
};

/// One collective. A side has one region, or one for each member if `is_piecewise`, or none.
struct Transfer {
  Operation operation;
  std::vector<Region> inputs;
  std::vector<Region> outputs;
  int peer = 0;
  PendingCollective pending{};
  bool is_barrier = false;  ///< Its input only says which backend it is for.

  [[nodiscard]] const std::vector<Region>& side(detail::Kind kind) const noexcept {
    return kind == detail::Kind::kInput ? inputs : outputs;
  }

  [[nodiscard]] bool writes(const Tensor& tensor) const noexcept {
    return std::ranges::any_of(outputs,
                               [&](const Region& output) { return output.overlaps(tensor); });
  }

  [[nodiscard]] const Region& first_region() const {
    return (inputs.empty() ? outputs : inputs).at(0);
  }

  /// The call as the recorder takes it. Where members' counts may differ, the count is never 0,
  /// since all must number the call alike.
  [[nodiscard]] Collective as_collective(std::uint64_t size) const {
    const bool by_output = inputs.empty() || operation == Operation::kReduceScatter;
    const std::vector<Region>& measure = by_output ? outputs : inputs;
    Collective call{operation};
    if (is_barrier) return call;
    call.peer = peer;
    if (!inputs.empty()) call.input = inputs[0].view.data;
    if (!outputs.empty()) call.output = outputs[0].view.data;
    if (!measure.empty()) call.dtype = measure[0].view.dtype;
    for (const Region& region : measure) call.count += region.view.count;
    if (detail::is_piecewise(operation))
      call.count = std::max<std::uint64_t>(1, call.count / (measure.size() > 1 ? size : 1));
    return call;
  }

  /// Whether the regions are what `buffers` will scan. A call for which they are not is wrong or
  /// exotic, and must not be read out of bounds.
  [[nodiscard]] bool fits(const detail::CollectiveBuffers& buffers, c10::Device device) const {
    for (const detail::Kind kind : {detail::Kind::kInput, detail::Kind::kOutput}) {
      const std::vector<Region>& regions = side(kind);
      const std::uint32_t pieces = buffers.pieces(kind);
      if (pieces == 0) continue;
      const bool piecewise = detail::is_piecewise(operation);
      if (regions.size() != (piecewise ? pieces : 1)) return false;
      for (const Region& region : regions) {
        if (!region.storage || region.device != device || region.view.dtype != buffers.call.dtype ||
            (!piecewise && region.view.count != buffers.buffer(kind).count)) {
          return false;
        }
      }
    }
    return true;
  }
};

/// The arguments of a call that say what it moves.
struct CallArguments {
  c10::ArrayRef<c10::IValue> arguments;
  int size;
  int member;
  int peer;  ///< The root, or the other end of a message.

  /// Flattens a tensor, a list of them, or a list of lists.
  [[nodiscard]] std::vector<Region> regions(std::size_t index, bool in_place = false) const {
    std::vector<Region> all;
    collect(arguments[index], in_place, all);
    return all;
  }

  /// Cuts a tensor into one region for each member: by `rows`, or else into equal ones.
  [[nodiscard]] std::vector<Region> split(std::size_t index,
                                          std::vector<std::int64_t> rows = {}) const {
    const at::Tensor& tensor = arguments[index].toTensor();
    const Region whole(tensor);
    const std::int64_t height = rows.empty() ? size : tensor.dim() == 0 ? 1 : tensor.size(0);
    if (rows.empty()) rows.assign(static_cast<std::size_t>(size), 1);
    const std::uint64_t row =
        height == 0 ? 0 : whole.view.count / static_cast<std::uint64_t>(height);
    std::vector<Region> pieces;
    std::uint64_t first = 0;
    for (const std::int64_t taken : rows) {
      const std::uint64_t count = row * static_cast<std::uint64_t>(taken);
      if (!whole.storage || taken < 0 || taken > height || count > whole.view.count - first)
        return {whole};
      pieces.emplace_back(whole).view = whole.view.shard(first, count);
      pieces.back().view.offset = 0;
      first += count;
    }
    return pieces;
  }

 private:
  static void collect(const c10::IValue& value, bool in_place, std::vector<Region>& all) {
    if (value.isTensor()) return static_cast<void>(all.emplace_back(value.toTensor(), in_place));
    for (const c10::IValue& item : value.toListRef()) collect(item, in_place, all);
  }
};

using Transfers = std::vector<Transfer>;

/// One function for each shape of arguments, which gives the transfers of a call.
namespace describe {

template <Operation kOperation>
Transfers in_place(const CallArguments& call) {
  const std::vector<Region> buffer = call.regions(0, true);
  return {{kOperation, buffer, buffer, call.peer}};
}

template <Operation kOperation>
Transfers out_of_place(const CallArguments& call) {
  return {{kOperation, call.regions(1), call.regions(0), call.peer}};
}

/// A coalesced op is one collective for each of its tensors.
template <Operation kOperation>
Transfers coalesced(const CallArguments& call) {
  constexpr bool kInPlace = kOperation == Operation::kAllReduce;
  const std::vector<Region> outputs = call.regions(0, kInPlace);
  const std::vector<Region> inputs = kInPlace ? outputs : call.regions(1);
  Transfers all;
  for (std::size_t i = 0; i < std::min(inputs.size(), outputs.size()); ++i)
    all.push_back({kOperation, {inputs[i]}, {outputs[i]}});
  return all;
}

/// Tensors in a list lie apart and may differ in size, so each is a broadcast by its owner.
inline Transfers all_gather_list(const CallArguments& call) {
  const std::vector<Region> inputs = call.regions(1);
  Transfers all;
  for (const Region& output : call.regions(0)) {
    if (inputs.empty()) break;
    const int root = static_cast<int>(all.size() / inputs.size());
    Transfer transfer{Operation::kBroadcast, {}, {output}, root % call.size};
    if (root == call.member) transfer.inputs = {inputs[all.size() % inputs.size()]};
    all.push_back(std::move(transfer));
  }
  return all;
}

/// Likewise, each is a reduce to its owner.
inline Transfers reduce_scatter_list(const CallArguments& call) {
  Transfers all;
  for (const Region& input : call.regions(1)) {
    const int root = static_cast<int>(all.size()) % call.size;
    all.push_back({Operation::kReduce, {input}, {}, root});
    if (root == call.member) all.back().outputs = call.regions(0);
  }
  return all;
}

inline Transfers all_to_all_single(const CallArguments& call) {
  return {{Operation::kAllToAll, call.split(1, call.arguments[4].toIntVector()),
           call.split(0, call.arguments[3].toIntVector())}};
}

inline Transfers gather_single(const CallArguments& call) {
  return {{Operation::kGather, call.regions(1), call.split(0), call.peer}};
}

inline Transfers send(const CallArguments& call) {
  return {{Operation::kSend, call.regions(0), {}, call.peer}};
}

inline Transfers receive(const CallArguments& call) {
  return {{Operation::kReceive, {}, call.regions(0), call.peer}};
}

inline Transfers barrier(const CallArguments& call) {
  return {{Operation::kAllReduce, call.regions(0), {}, 0, {}, true}};
}

}  // namespace describe

struct HookedOp {
  const char* name;
  Transfers (*describe)(const CallArguments&);
};

inline constexpr HookedOp kHookedOps[] = {
    {"allreduce_", describe::in_place<Operation::kAllReduce>},
    {"broadcast_", describe::in_place<Operation::kBroadcast>},
    {"reduce_", describe::in_place<Operation::kReduce>},
    {"_allgather_base_", describe::out_of_place<Operation::kAllGather>},
    {"_reduce_scatter_base_", describe::out_of_place<Operation::kReduceScatter>},
    {"alltoall_", describe::out_of_place<Operation::kAllToAll>},
    {"gather_", describe::out_of_place<Operation::kGather>},
    {"scatter_", describe::out_of_place<Operation::kScatter>},
    {"allreduce_coalesced_", describe::coalesced<Operation::kAllReduce>},
    {"allgather_into_tensor_coalesced_", describe::coalesced<Operation::kAllGather>},
    {"reduce_scatter_tensor_coalesced_", describe::coalesced<Operation::kReduceScatter>},
    {"allgather_", describe::all_gather_list},
    {"allgather_coalesced_", describe::all_gather_list},
    {"reduce_scatter_", describe::reduce_scatter_list},
    {"alltoall_base_", describe::all_to_all_single},
    {"gather_into_tensor_", describe::gather_single},
    {"barrier", describe::barrier},
    {"send", describe::send},
    {"recv_", describe::receive},
    {"recv_any_source_", describe::receive},
};

}  // namespace sdcwatch::pytorch
