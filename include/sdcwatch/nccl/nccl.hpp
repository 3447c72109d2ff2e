#pragma once

// Wrappers for NCCL's functions, with the same arguments and results. They record each collective
// in the `cuda::Monitor` of the communicator's GPU, and without a monitor they only forward the
// call.
//
// Use the wrapper for every function that has one. The wrappers learn a communicator's identity
// when it is created, and they learn from the group and polling functions when its work is queued.
// docs/cpp.md is the manual.

#include <sdcwatch/nccl/detail/hook.hpp>

namespace sdcwatch::nccl {

// Communicators.

inline ncclResult_t comm_init_rank(ncclComm_t* comm, int nranks, ncclUniqueId id,
                                   int rank) noexcept {
  const ncclResult_t result = SDCWATCH_DETAIL_NCCL(ncclCommInitRank)(comm, nranks, id, rank);
  return detail::NcclHook::if_accepted(result,
                                       [&](auto& hook) { hook.communicators.created(*comm, id); });
}

inline ncclResult_t comm_init_rank_config(ncclComm_t* comm, int nranks, ncclUniqueId id, int rank,
                                          ncclConfig_t* config) noexcept {
  const ncclResult_t result =
      SDCWATCH_DETAIL_NCCL(ncclCommInitRankConfig)(comm, nranks, id, rank, config);
  return detail::NcclHook::if_accepted(result,
                                       [&](auto& hook) { hook.communicators.created(*comm, id); });
}

#if NCCL_VERSION_CODE >= 22300
inline ncclResult_t comm_init_rank_scalable(ncclComm_t* comm, int nranks, int rank, int id_count,
                                            ncclUniqueId* ids, ncclConfig_t* config) noexcept {
  const ncclResult_t result =
      SDCWATCH_DETAIL_NCCL(ncclCommInitRankScalable)(comm, nranks, rank, id_count, ids, config);
  return detail::NcclHook::if_accepted(
      result, [&](auto& hook) { hook.communicators.created(*comm, ids[0]); });
}
#endif

inline ncclResult_t comm_init_all(ncclComm_t* comms, int count, const int* devices) noexcept {
  const ncclResult_t result = SDCWATCH_DETAIL_NCCL(ncclCommInitAll)(comms, count, devices);
  return detail::NcclHook::if_accepted(result, [&](auto& hook) {
    hook.communicators.created(std::span(comms, static_cast<std::size_t>(count)));
  });
}

inline ncclResult_t comm_split(ncclComm_t comm, int color, int key, ncclComm_t* child,
                               ncclConfig_t* config) noexcept {
  const ncclResult_t result = SDCWATCH_DETAIL_NCCL(ncclCommSplit)(comm, color, key, child, config);
  return detail::NcclHook::if_accepted(
      result, [&](auto& hook) { hook.communicators.split(comm, color, child); });
}

inline ncclResult_t comm_destroy(ncclComm_t comm) noexcept {
  // This comes first, since NCCL may reuse the address for a new communicator at once.
  detail::NcclHook::try_run([&](auto& hook) { hook.communicators.destroyed(comm); });
  return SDCWATCH_DETAIL_NCCL(ncclCommDestroy)(comm);
}

/// Scans that are still queued would read the buffers of unfinished collectives, so they are
/// reported as a gap.
inline ncclResult_t comm_abort(ncclComm_t comm) noexcept {
  detail::NcclHook::try_run([&](auto& hook) {
    hook.interrupted(comm);
    hook.communicators.destroyed(comm);
  });
  return SDCWATCH_DETAIL_NCCL(ncclCommAbort)(comm);
}

#ifdef NCCL_REVOKE_DEFAULT
inline ncclResult_t comm_revoke(ncclComm_t comm, int flags) noexcept {
  detail::NcclHook::try_run([&](auto& hook) { hook.interrupted(comm); });
  return SDCWATCH_DETAIL_NCCL(ncclCommRevoke)(comm, flags);
}
#endif

#ifdef NCCL_SHRINK_ABORT
inline ncclResult_t comm_shrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                                ncclConfig_t* config, int flags) noexcept {
  if ((flags & NCCL_SHRINK_ABORT) != 0)
    detail::NcclHook::try_run([&](auto& hook) { hook.interrupted(comm); });
  const ncclResult_t result =
      SDCWATCH_DETAIL_NCCL(ncclCommShrink)(comm, excluded, count, child, config, flags);
  return detail::NcclHook::if_accepted(result, [&](auto& hook) {
    hook.communicators.shrink(comm, {excluded, static_cast<std::size_t>(count)}, child);
  });
}
#endif

/// On a non-blocking communicator, a collective's outputs are scanned when this function reports
/// success to the thread that started the collective.
inline ncclResult_t comm_get_async_error(ncclComm_t comm, ncclResult_t* state) noexcept {
  const ncclResult_t result = SDCWATCH_DETAIL_NCCL(ncclCommGetAsyncError)(comm, state);
  return detail::NcclHook::if_accepted(result, [&](auto& hook) { hook.polled(comm, *state); });
}

/// The communicator's ranks, for `Monitor::record`. Throws `ConfigError` if its GPU has no monitor.
[[nodiscard]] inline Group group_of(ncclComm_t comm) {
  const auto [recorder, group] = detail::NcclHook::get().group_of(comm);
  if (!recorder)
    throw ConfigError("group_of needs a ready communicator, whose GPU has a cuda::Monitor");
  return group;
}

// Groups and operators.

inline ncclResult_t group_start() noexcept {
  return detail::NcclHook::if_accepted(SDCWATCH_DETAIL_NCCL(ncclGroupStart)(),
                                       [](auto& hook) { hook.enter_group(); });
}

inline ncclResult_t group_end() noexcept {
  detail::NcclHook::try_run([](auto& hook) { hook.leave_group(); });
  const ncclResult_t result =
      detail::NcclHook::launch([] { return SDCWATCH_DETAIL_NCCL(ncclGroupEnd)(); });
  return detail::NcclHook::if_accepted(result,
                                       [](auto& hook) { hook.communicators.finish_splits(); });
}

#ifdef NCCL_SIM_INFO_INITIALIZER
inline ncclResult_t group_simulate_end(ncclSimInfo_t* info) noexcept {
  detail::NcclHook::try_run([](auto& hook) { hook.discard_group(); });
  return SDCWATCH_DETAIL_NCCL(ncclGroupSimulateEnd)(info);
}
#endif

inline ncclResult_t red_op_create_pre_mul_sum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                              ncclScalarResidence_t residence,
                                              ncclComm_t comm) noexcept {
  const ncclResult_t result =
      SDCWATCH_DETAIL_NCCL(ncclRedOpCreatePreMulSum)(op, scalar, type, residence, comm);
  return detail::NcclHook::if_accepted(result, [&](auto& hook) {
    hook.communicators.find(comm)->add_factor(*op, scalar, type, residence);
  });
}

inline ncclResult_t red_op_destroy(ncclRedOp_t op, ncclComm_t comm) noexcept {
  const ncclResult_t result = SDCWATCH_DETAIL_NCCL(ncclRedOpDestroy)(op, comm);
  return detail::NcclHook::if_accepted(
      result, [&](auto& hook) { hook.communicators.find(comm)->remove_factor(op); });
}

// Collectives.

inline ncclResult_t all_reduce(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kAllReduce, input, output, count, type, comm, stream, 0, op}, [&] {
        return SDCWATCH_DETAIL_NCCL(ncclAllReduce)(input, output, count, type, op, comm, stream);
      });
}

inline ncclResult_t reduce_scatter(const void* input, void* output, std::size_t count,
                                   ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                   cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kReduceScatter, input, output, count, type, comm, stream, 0, op}, [&] {
        return SDCWATCH_DETAIL_NCCL(ncclReduceScatter)(input, output, count, type, op, comm,
                                                       stream);
      });
}

inline ncclResult_t reduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, int root, ncclComm_t comm,
                           cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kReduce, input, output, count, type, comm, stream, root, op}, [&] {
        return SDCWATCH_DETAIL_NCCL(ncclReduce)(input, output, count, type, op, root, comm, stream);
      });
}

inline ncclResult_t all_gather(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kAllGather, input, output, count, type, comm, stream}, [&] {
        return SDCWATCH_DETAIL_NCCL(ncclAllGather)(input, output, count, type, comm, stream);
      });
}

inline ncclResult_t broadcast(const void* input, void* output, std::size_t count,
                              ncclDataType_t type, int root, ncclComm_t comm,
                              cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kBroadcast, input, output, count, type, comm, stream, root}, [&] {
        return SDCWATCH_DETAIL_NCCL(ncclBroadcast)(input, output, count, type, root, comm, stream);
      });
}

#if NCCL_VERSION_CODE >= 22800
inline ncclResult_t all_to_all(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kAllToAll, input, output, count, type, comm, stream},
      [&] { return SDCWATCH_DETAIL_NCCL(ncclAlltoAll)(input, output, count, type, comm, stream); });
}

inline ncclResult_t gather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kGather, input, output, count, type, comm, stream, root}, [&] {
        return SDCWATCH_DETAIL_NCCL(ncclGather)(input, output, count, type, root, comm, stream);
      });
}

inline ncclResult_t scatter(const void* input, void* output, std::size_t count, ncclDataType_t type,
                            int root, ncclComm_t comm, cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kScatter, input, output, count, type, comm, stream, root}, [&] {
        return SDCWATCH_DETAIL_NCCL(ncclScatter)(input, output, count, type, root, comm, stream);
      });
}
#endif

inline ncclResult_t send(const void* input, std::size_t count, ncclDataType_t type, int peer,
                         ncclComm_t comm, cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kSend, input, nullptr, count, type, comm, stream, peer},
      [&] { return SDCWATCH_DETAIL_NCCL(ncclSend)(input, count, type, peer, comm, stream); });
}

inline ncclResult_t recv(void* output, std::size_t count, ncclDataType_t type, int peer,
                         ncclComm_t comm, cudaStream_t stream) noexcept {
  return detail::NcclHook::collective(
      {Operation::kReceive, nullptr, output, count, type, comm, stream, peer},
      [&] { return SDCWATCH_DETAIL_NCCL(ncclRecv)(output, count, type, peer, comm, stream); });
}

}  // namespace sdcwatch::nccl
