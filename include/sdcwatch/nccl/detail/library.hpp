#pragma once

// NCCL's own functions and types, as the hook sees them.

#include <nccl.h>

#include <optional>
#include <sdcwatch/ring/record.hpp>

// The profiling names reach NCCL past the preload shim, so a call that both could see is recorded
// once. The shim, which must load without NCCL, defines this to look them up at run time.
#ifndef SDCWATCH_DETAIL_NCCL
#define SDCWATCH_DETAIL_NCCL(name) p##name
#endif

namespace sdcwatch::detail {

/// Empty for a type that is newer than this code.
inline std::optional<Dtype> dtype_of(ncclDataType_t type) noexcept {
  // By value, since the names of the later ones depend on the versions of NCCL and CUDA.
  constexpr Dtype kTypes[] = {Dtype::kInt8,     Dtype::kInt8,       Dtype::kInt32,
                              Dtype::kInt32,    Dtype::kInt64,      Dtype::kInt64,
                              Dtype::kFloat16,  Dtype::kFloat32,    Dtype::kFloat64,
                              Dtype::kBFloat16, Dtype::kFloat8E4M3, Dtype::kFloat8E5M2};
  const auto index = static_cast<std::size_t>(type);
  return index < std::size(kTypes) ? std::optional(kTypes[index]) : std::nullopt;
}

inline bool accepted(ncclResult_t result) noexcept {
  return result == ncclSuccess || result == ncclInProgress;
}

}  // namespace sdcwatch::detail
