#pragma once

// Functions of NCCL 2.32, declared so that any nccl.h will do, and one of a release yet to come.

#include <nccl.h>

ncclResult_t all_reduce_config(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                               const void* config) __asm__("ncclAllReduceConfig");
ncclResult_t put_signal(const void* input, size_t count, ncclDataType_t type, int peer,
                        void* window, size_t offset, int signal, int context, unsigned flags,
                        ncclComm_t comm, cudaStream_t stream) __asm__("ncclPutSignal");
ncclResult_t shuffle() __asm__("ncclShuffle");
