#pragma once

// Starts one rank for each GPU of this machine, and gives them all the same NCCL id.

#include <cuda_runtime.h>
#include <nccl.h>

#include <atomic>
#include <stdexcept>

#include "ranks.hpp"

namespace example {

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

inline void check(ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error(ncclGetErrorString(result));
}

/// Runs `body(rank, id)` in one process per GPU, with that GPU current.
template <class Body>
int run_gpu_ranks(int count, Body&& body) {
  struct Rendezvous {
    ncclUniqueId id;
    std::atomic<bool> ready;
  };
  Rendezvous& shared = *shared_array<Rendezvous>(1);
  return run_ranks(count, [&](int rank) {
    check(cudaSetDevice(rank));
    if (rank == 0) {
      check(ncclGetUniqueId(&shared.id));
      shared.ready = true;
    }
    while (!shared.ready) usleep(1000);
    body(rank, shared.id);
  });
}

}  // namespace example
