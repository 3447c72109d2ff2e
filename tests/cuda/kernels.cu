// Every kernel, compiled for every architecture, for bench/hot_loop.py to read.

#include <sdcwatch/kernels/difference.cuh>
#include <sdcwatch/kernels/scan.cuh>
#include <sdcwatch/kernels/step.cuh>

namespace sdcwatch::detail {

const void* all_kernels[] = {reinterpret_cast<const void*>(scan_kernel<ScanPolicy>),
                             reinterpret_cast<const void*>(step_kernel<>),
                             reinterpret_cast<const void*>(difference_kernel<256>)};

}  // namespace sdcwatch::detail
