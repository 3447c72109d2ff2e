#pragma once

#include <cstdint>

namespace sdcwatch::detail {

/// Sets `seen[i]` if a block runs on SM i. Large blocks fill an SM, so many reach all that there
/// are.
template <unsigned kMostSms>
__global__ void sm_ids_kernel(std::uint8_t* seen) {
  unsigned sm = 0;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  if (threadIdx.x == 0 && sm < kMostSms) seen[sm] = 1;
  __threadfence_system();
}

}  // namespace sdcwatch::detail
