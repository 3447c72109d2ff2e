#pragma once

// How the wrappers reach NCCL's real functions, and what its types and results mean.

#include <nccl.h>

#include <optional>
#include <sdcwatch/ring/record.hpp>

// Names one of NCCL's real functions. NCCL's profiling aliases (`pncclAllReduce`) bypass the
// preload shim, so a call through a wrapper is not recorded a second time by the shim. The shim
// itself must load without NCCL, and defines this macro to look functions up at run time.
#ifndef SDCWATCH_DETAIL_NCCL
#define SDCWATCH_DETAIL_NCCL(name) p##name
#endif

namespace sdcwatch::detail {

/// Returns nothing for a type that NCCL added after this table was written.
inline std::optional<Dtype> dtype_of(ncclDataType_t type) noexcept {
  // Indexed by number, since the names of the later types depend on the versions of NCCL and CUDA.
  constexpr Dtype kTypes[] = {Dtype::kInt8,     Dtype::kInt8,       Dtype::kInt32,
                              Dtype::kInt32,    Dtype::kInt64,      Dtype::kInt64,
                              Dtype::kFloat16,  Dtype::kFloat32,    Dtype::kFloat64,
                              Dtype::kBFloat16, Dtype::kFloat8E4M3, Dtype::kFloat8E5M2};
  const auto index = static_cast<std::size_t>(type);
  return index < std::size(kTypes) ? std::optional(kTypes[index]) : std::nullopt;
}

/// Whether NCCL has accepted a call. A non-blocking communicator may still be working on it.
inline bool accepted(ncclResult_t result) noexcept {
  return result == ncclSuccess || result == ncclInProgress;
}

}  // namespace sdcwatch::detail
