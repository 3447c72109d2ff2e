// libsdcwatch_preload.so: exports the NCCL wrappers under NCCL's own names, so that LD_PRELOAD can
// watch a program that cannot be rebuilt.

// This must come before the wrappers.
// clang-format off
#include "real_nccl.hpp"
// clang-format on

#include <sdcwatch/nccl/nccl.hpp>

#include "auto_monitor.cuh"

namespace {

using sdcwatch::preload::AutoMonitor;

void install_auto_monitor() noexcept {
  sdcwatch::detail::NcclHook::try_run([](auto& hook) { hook.auto_monitor = &AutoMonitor::get(); });
}

/// If `result` is a success, tells the `AutoMonitor` of a new communicator on `device`, or by
/// default on the current GPU.
ncclResult_t created(ncclResult_t result, int rank, int size, int device = -1) noexcept {
  return sdcwatch::detail::NcclHook::if_accepted(result, [&](auto& /*hook*/) {
    AutoMonitor::get().created(device >= 0 ? device : sdcwatch::detail::current_device(),
                               {rank, size});
  });
}

// The wrappers that need extra work in the shim. The using-directive supplies all the others.
namespace wrappers {

using namespace sdcwatch::nccl;

ncclResult_t init_rank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return created(comm_init_rank(comm, size, id, rank), rank, size);
}

ncclResult_t init_rank_config(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                              ncclConfig_t* config) {
  return created(comm_init_rank_config(comm, size, id, rank, config), rank, size);
}

#if NCCL_VERSION_CODE >= 22300
ncclResult_t init_rank_scalable(ncclComm_t* comm, int size, int rank, int id_count,
                                ncclUniqueId* ids, ncclConfig_t* config) {
  return created(comm_init_rank_scalable(comm, size, rank, id_count, ids, config), rank, size);
}
#endif

ncclResult_t init_all(ncclComm_t* comms, int size, const int* devices) {
  const ncclResult_t result = comm_init_all(comms, size, devices);
  for (int rank = 0; rank < size; ++rank)
    created(result, rank, size, devices != nullptr ? devices[rank] : rank);
  return result;
}

ncclResult_t broadcast_in_place(void* buffer, size_t count, ncclDataType_t type, int root,
                                ncclComm_t comm, cudaStream_t stream) {
  return broadcast(buffer, buffer, count, type, root, comm, stream);
}

}  // namespace wrappers
}  // namespace

// Exports `name`, which calls `wrapper`. NCCL's calls to its own functions go straight through.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are lists that bring their own.
#define SDCWATCH_INTERPOSE(name, wrapper, parameters, arguments)                     \
  extern "C" __attribute__((visibility("default"))) ncclResult_t name parameters {   \
    if (sdcwatch::preload::inside_nccl) return SDCWATCH_DETAIL_NCCL(name) arguments; \
    install_auto_monitor();                                                          \
    return wrappers::wrapper arguments;                                              \
  }
// NOLINTEND(bugprone-macro-parentheses)

SDCWATCH_INTERPOSE(ncclCommInitRank, init_rank,
                   (ncclComm_t * comm, int size, ncclUniqueId id, int rank), (comm, size, id, rank))
SDCWATCH_INTERPOSE(ncclCommInitRankConfig, init_rank_config,
                   (ncclComm_t * comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config),
                   (comm, size, id, rank, config))
#if NCCL_VERSION_CODE >= 22300
SDCWATCH_INTERPOSE(ncclCommInitRankScalable, init_rank_scalable,
                   (ncclComm_t * comm, int size, int rank, int id_count, ncclUniqueId* ids,
                    ncclConfig_t* config),
                   (comm, size, rank, id_count, ids, config))
#endif
SDCWATCH_INTERPOSE(ncclCommInitAll, init_all, (ncclComm_t * comms, int size, const int* devices),
                   (comms, size, devices))
SDCWATCH_INTERPOSE(ncclCommSplit, comm_split,
                   (ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t* config),
                   (comm, color, key, child, config))
SDCWATCH_INTERPOSE(ncclCommDestroy, comm_destroy, (ncclComm_t comm), (comm))
SDCWATCH_INTERPOSE(ncclCommAbort, comm_abort, (ncclComm_t comm), (comm))
SDCWATCH_INTERPOSE(ncclCommGetAsyncError, comm_get_async_error,
                   (ncclComm_t comm, ncclResult_t* state), (comm, state))
#ifdef NCCL_REVOKE_DEFAULT
SDCWATCH_INTERPOSE(ncclCommRevoke, comm_revoke, (ncclComm_t comm, int flags), (comm, flags))
#endif
#ifdef NCCL_SHRINK_ABORT
SDCWATCH_INTERPOSE(ncclCommShrink, comm_shrink,
                   (ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                    ncclConfig_t* config, int flags),
                   (comm, excluded, count, child, config, flags))
#endif
#ifdef NCCL_SIM_INFO_INITIALIZER
SDCWATCH_INTERPOSE(ncclGroupSimulateEnd, group_simulate_end, (ncclSimInfo_t * info), (info))
#endif
SDCWATCH_INTERPOSE(ncclGroupStart, group_start, (), ())
SDCWATCH_INTERPOSE(ncclGroupEnd, group_end, (), ())
SDCWATCH_INTERPOSE(ncclRedOpCreatePreMulSum, red_op_create_pre_mul_sum,
                   (ncclRedOp_t * op, void* scalar, ncclDataType_t type,
                    ncclScalarResidence_t residence, ncclComm_t comm),
                   (op, scalar, type, residence, comm))
SDCWATCH_INTERPOSE(ncclRedOpDestroy, red_op_destroy, (ncclRedOp_t op, ncclComm_t comm), (op, comm))
SDCWATCH_INTERPOSE(ncclAllReduce, all_reduce,
                   (const void* input, void* output, size_t count, ncclDataType_t type,
                    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream),
                   (input, output, count, type, op, comm, stream))
SDCWATCH_INTERPOSE(ncclReduceScatter, reduce_scatter,
                   (const void* input, void* output, size_t count, ncclDataType_t type,
                    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream),
                   (input, output, count, type, op, comm, stream))
SDCWATCH_INTERPOSE(ncclReduce, reduce,
                   (const void* input, void* output, size_t count, ncclDataType_t type,
                    ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream),
                   (input, output, count, type, op, root, comm, stream))
SDCWATCH_INTERPOSE(ncclAllGather, all_gather,
                   (const void* input, void* output, size_t count, ncclDataType_t type,
                    ncclComm_t comm, cudaStream_t stream),
                   (input, output, count, type, comm, stream))
SDCWATCH_INTERPOSE(ncclBroadcast, broadcast,
                   (const void* input, void* output, size_t count, ncclDataType_t type, int root,
                    ncclComm_t comm, cudaStream_t stream),
                   (input, output, count, type, root, comm, stream))
SDCWATCH_INTERPOSE(ncclBcast, broadcast_in_place,
                   (void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                    cudaStream_t stream),
                   (buffer, count, type, root, comm, stream))
#if NCCL_VERSION_CODE >= 22800
SDCWATCH_INTERPOSE(ncclAlltoAll, all_to_all,
                   (const void* input, void* output, size_t count, ncclDataType_t type,
                    ncclComm_t comm, cudaStream_t stream),
                   (input, output, count, type, comm, stream))
SDCWATCH_INTERPOSE(ncclGather, gather,
                   (const void* input, void* output, size_t count, ncclDataType_t type, int root,
                    ncclComm_t comm, cudaStream_t stream),
                   (input, output, count, type, root, comm, stream))
SDCWATCH_INTERPOSE(ncclScatter, scatter,
                   (const void* input, void* output, size_t count, ncclDataType_t type, int root,
                    ncclComm_t comm, cudaStream_t stream),
                   (input, output, count, type, root, comm, stream))
#endif
SDCWATCH_INTERPOSE(ncclSend, send,
                   (const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                    cudaStream_t stream),
                   (input, count, type, peer, comm, stream))
SDCWATCH_INTERPOSE(ncclRecv, recv,
                   (void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                    cudaStream_t stream),
                   (output, count, type, peer, comm, stream))

// The shim may run with a newer NCCL than it was built with. So the functions below are declared
// here, with untyped pointers, and get NCCL's names only in the object file.
// NOLINTBEGIN(bugprone-macro-parentheses): as above.
#define SDCWATCH_EXPORT_AS(name, parameters)                                          \
  extern "C" __attribute__((                                                          \
      visibility("default"))) ncclResult_t exported_##name parameters __asm__(#name); \
  static sdcwatch::preload::RealFunction<ncclResult_t parameters> real_##name(#name); \
  ncclResult_t exported_##name parameters

// A collective of NCCL 2.32 that also takes a configuration, which changes neither its buffers nor
// its result. The last arguments are the `peer` and the `op` of its `NcclCall`.
#define SDCWATCH_INTERPOSE_CONFIGURED(name, operation, parameters, arguments, ...)               \
  SDCWATCH_EXPORT_AS(name, parameters) {                                                         \
    if (sdcwatch::preload::inside_nccl) return real_##name arguments;                            \
    install_auto_monitor();                                                                      \
    return sdcwatch::detail::NcclHook::collective(                                               \
        {sdcwatch::Operation::operation, input, output, count, type, comm, stream, __VA_ARGS__}, \
        [&] { return real_##name arguments; });                                                  \
  }

// A function whose traffic has no matching call on its peer, and so cannot be checked.
#define SDCWATCH_INTERPOSE_AS_GAP(name, why, parameters, arguments)                              \
  SDCWATCH_EXPORT_AS(name, parameters) {                                                         \
    if (!sdcwatch::preload::inside_nccl) {                                                       \
      install_auto_monitor();                                                                    \
      sdcwatch::detail::NcclHook::try_run([&](auto& hook) { hook.note_unrecorded(comm, why); }); \
    }                                                                                            \
    return real_##name arguments;                                                                \
  }
// NOLINTEND(bugprone-macro-parentheses)

SDCWATCH_INTERPOSE_CONFIGURED(ncclAllReduceConfig, kAllReduce,
                              (const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                               const void* config),
                              (input, output, count, type, op, comm, stream, config), 0, op)
SDCWATCH_INTERPOSE_CONFIGURED(ncclReduceScatterConfig, kReduceScatter,
                              (const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                               const void* config),
                              (input, output, count, type, op, comm, stream, config), 0, op)
SDCWATCH_INTERPOSE_CONFIGURED(ncclReduceConfig, kReduce,
                              (const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                               const void* config),
                              (input, output, count, type, op, root, comm, stream, config), root,
                              op)
SDCWATCH_INTERPOSE_CONFIGURED(ncclAllGatherConfig, kAllGather,
                              (const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclComm_t comm, cudaStream_t stream, const void* config),
                              (input, output, count, type, comm, stream, config), 0)
SDCWATCH_INTERPOSE_CONFIGURED(ncclBroadcastConfig, kBroadcast,
                              (const void* input, void* output, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream, const void* config),
                              (input, output, count, type, root, comm, stream, config), root)
SDCWATCH_INTERPOSE_CONFIGURED(ncclAlltoAllConfig, kAllToAll,
                              (const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclComm_t comm, cudaStream_t stream, const void* config),
                              (input, output, count, type, comm, stream, config), 0)
SDCWATCH_INTERPOSE_CONFIGURED(ncclGatherConfig, kGather,
                              (const void* input, void* output, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream, const void* config),
                              (input, output, count, type, root, comm, stream, config), root)
SDCWATCH_INTERPOSE_CONFIGURED(ncclScatterConfig, kScatter,
                              (const void* input, void* output, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream, const void* config),
                              (input, output, count, type, root, comm, stream, config), root)
SDCWATCH_INTERPOSE_AS_GAP(
    ncclPutSignal, "ncclPutSignal writes into a peer's memory, which is not checked",
    (const void* input, size_t count, ncclDataType_t type, int peer, void* window, size_t offset,
     int signal, int context, unsigned flags, ncclComm_t comm, cudaStream_t stream),
    (input, count, type, peer, window, offset, signal, context, flags, comm, stream))
SDCWATCH_INTERPOSE_AS_GAP(ncclDevCommCreate,
                          "kernels communicate through NCCL's device API, which is not checked",
                          (ncclComm_t comm, const void* requirements, void* created),
                          (comm, requirements, created))

/// The table of singletons that the program shares with the shim. See `detail::process_wide`.
extern "C" __attribute__((visibility("default"))) void* sdcwatch_shared_object(const char* key,
                                                                               void* (*make)()) {
  static auto* mutex = new std::recursive_mutex();  // One object may ask for another.
  static auto* objects = new std::map<std::string, void*>();
  const std::lock_guard lock(*mutex);
  void*& object = (*objects)[key];
  if (object == nullptr) object = make();
  return object;
}
