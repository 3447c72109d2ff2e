#pragma once

#include <sdcwatch/detail/bits.hpp>
#include <sdcwatch/detail/fmt.hpp>

#include "../tests/cuda/support.cuh"
#include "timing.hpp"

namespace bench {

using test::check;

/// Bytes that are finite and of ordinary size in every type.
template <class Word>
__global__ void fill(Word* words, std::size_t count) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    words[i] = (sdcwatch::detail::mix(i) & 0x8787878787878787) | 0x3838383838383838;
  }
}

/// Ten calls are queued at a time, and the buffers are several times the size of L2.
template <class Work>
double gpu_seconds(Work&& work) {
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  work();
  check(cudaEventRecord(events[0]));
  for (int i = 0; i < 10; ++i) work();
  check(cudaEventRecord(events[1]));
  check(cudaEventSynchronize(events[1]));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  return milliseconds / 1e4;
}

template <class Subject, class Baseline>
void report(const std::string& name, const char* against, std::size_t bytes, Subject&& subject,
            Baseline&& baseline) {
  const auto result =
      compare(15, [&] { return gpu_seconds(subject); }, [&] { return gpu_seconds(baseline); });
  fmt::print("{:<40}{:6.0f} GB/s   {} {:6.0f} GB/s   {:3.0f}%\n", name,
             bytes / result.subject_seconds / 1e9, against, bytes / result.baseline_seconds / 1e9,
             100 * result.speed_ratio);
}

/// Prints the GPU's name. False, with a note, if there is no real one to time.
inline bool has_real_gpu(std::string_view benchmark) {
  cudaDeviceProp gpu{};
  const bool is_real = !test::simulated() && cudaGetDeviceProperties(&gpu, 0) == cudaSuccess;
  fmt::print("{}\n", is_real ? gpu.name
                             : fmt::format("{} skipped: there is no real GPU to time", benchmark));
  return is_real;
}

}  // namespace bench
