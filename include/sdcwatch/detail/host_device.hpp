#pragma once

// Macros for code that compiles both as C++ and as CUDA.

// Marks the per-element definitions that the CPU and the GPU share.
#ifdef __CUDACC__
#define SDCWATCH_HOST_DEVICE __host__ __device__
#else
#define SDCWATCH_HOST_DEVICE
#endif

// Indexing an array by a loop variable keeps it in GPU registers only if the loop is unrolled.
#ifdef __CUDA_ARCH__
#define SDCWATCH_UNROLL _Pragma("unroll")
#else
#define SDCWATCH_UNROLL
#endif
