#include <sdcwatch/cuda/monitor.cuh>
#include <sdcwatch/nccl/nccl.hpp>

#define WITH_MONITOR
#include "nccl_job.cpp"  // NOLINT(bugprone-suspicious-include): the same job, with a monitor.
