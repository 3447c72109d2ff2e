// Every kind of kernel, compiled for every architecture, for bench/hot_loop.py to read.

#include <sdcwatch/kernels/difference.cuh>
#include <sdcwatch/kernels/pass.cuh>
#include <sdcwatch/kernels/scan.cuh>
#include <sdcwatch/kernels/step.cuh>
#include <sdcwatch/verify/detail/passes/bounds.hpp>
#include <sdcwatch/verify/detail/passes/exact.hpp>

namespace sdcwatch::detail {

const void* all_kernels[] = {reinterpret_cast<const void*>(scan_kernel<ScanPolicy>),
                             reinterpret_cast<const void*>(step_kernel<>),
                             reinterpret_cast<const void*>(check_kernel<>),
                             reinterpret_cast<const void*>(pass_kernel<ComparePass>),
                             reinterpret_cast<const void*>(pass_kernel<BoundPass>),
                             reinterpret_cast<const void*>(difference_kernel<256>)};

}  // namespace sdcwatch::detail
