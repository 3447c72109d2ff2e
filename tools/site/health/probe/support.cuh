#pragma once

// What the probe's tests share: error handling, output, device memory, timing and launch sizes.
//
// The output is one JSON object a line, with `test`, `gpu` and `ms`. The other fields are the
// test's measurements, or `begun` at its start, or `unable` if it cannot run, or `error` if the GPU
// failed.

#include <cuda_runtime.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <sdcwatch/detail/fmt.hpp>
#include <stdexcept>
#include <vector>

namespace sdcwatch::probe {

inline const std::chrono::steady_clock::time_point start_time = std::chrono::steady_clock::now();

/// The test cannot run, which says nothing of the GPU's health.
class TestUnavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws `std::runtime_error` for an error that a healthy GPU cannot give in these tests, and
/// `TestUnavailable` for any other.
inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  const std::string text =
      fmt::format("{} ({})", cudaGetErrorString(error), cudaGetErrorName(error));
  constexpr auto kContained = static_cast<cudaError_t>(226);  // Older headers lack it.
  for (const cudaError_t fault :
       {cudaErrorECCUncorrectable, cudaErrorNvlinkUncorrectable, cudaErrorIllegalAddress,
        cudaErrorIllegalInstruction, cudaErrorMisalignedAddress, cudaErrorInvalidPc,
        cudaErrorHardwareStackError, cudaErrorLaunchFailure, kContained}) {
    if (error == fault) throw std::runtime_error(text);
  }
  throw TestUnavailable(text);
}

/// `text` as a JSON string. Characters that would need an escape become spaces.
inline std::string quoted(std::string text) {
  for (char& c : text) c = c == '"' || c == '\\' || c < ' ' ? ' ' : c;
  return '"' + text + '"';
}

struct GpuUnderTest {
  int index = 0;
  int sms = 0;
  std::string uuid;

  /// Prints one line of output. `fields` are JSON members without braces. The line is flushed, so
  /// that it survives if the probe is killed.
  void print_line(const char* test, const std::string& fields) const {
    const auto ms = (std::chrono::steady_clock::now() - start_time) / std::chrono::milliseconds(1);
    const std::string line =
        fmt::format(R"({{"test":"{}","gpu":"{}","ms":{},{}}})", test, uuid, ms, fields) + '\n';
    std::fputs(line.c_str(), stdout);
    std::fflush(stdout);
  }

  /// Runs `body` with this GPU current, and prints `fields` followed by the fields that `body`
  /// returns, or by its error. Returns false if the GPU has failed, which leaves its context
  /// unusable.
  template <class Body>
  bool run_test(const char* test, const std::string& fields, Body&& body) const {
    try {
      check(cudaSetDevice(index));
      print_line(test, fields + body());
    } catch (const TestUnavailable& error) {
      print_line(test, fields + "\"unable\":" + quoted(error.what()));
      cudaGetLastError();
    } catch (const std::runtime_error& error) {
      print_line(test, fields + "\"error\":" + quoted(error.what()));
      return false;
    }
    return true;
  }
};

/// Owns an array on the GPU that is current at construction.
template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(std::size_t count) : count_(count) {
    check(cudaMalloc(&data_, count * sizeof(T)));
  }
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    check(cudaMemcpy(data_, values.data(), count_ * sizeof(T), cudaMemcpyHostToDevice));
  }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  [[nodiscard]] T* get() const noexcept { return data_; }

  /// Copies the array to the host, after waiting for earlier kernels.
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(count_);
    check(cudaGetLastError());
    check(cudaMemcpy(values.data(), data_, count_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  std::size_t count_;
  T* data_ = nullptr;
};

/// Times work on the current GPU's default stream, with two CUDA events.
class EventTimer {
 public:
  EventTimer() {
    for (cudaEvent_t& event : events_) check(cudaEventCreate(&event));
  }
  EventTimer(const EventTimer&) = delete;
  EventTimer& operator=(const EventTimer&) = delete;
  ~EventTimer() {
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  void start() const { check(cudaEventRecord(events_[0])); }
  void stop() const { check(cudaEventRecord(events_[1])); }
  [[nodiscard]] double microseconds() const {
    float milliseconds = 0;
    check(cudaEventSynchronize(events_[1]));
    check(cudaEventElapsedTime(&milliseconds, events_[0], events_[1]));
    return 1000.0 * milliseconds;
  }

 private:
  cudaEvent_t events_[2] = {};
};

inline constexpr int kThreads = 256;

/// The grid size for a kernel that calls `for_each_index` on `count` elements.
inline unsigned blocks_for(std::uint64_t count, const GpuUnderTest& gpu) {
  return static_cast<unsigned>(
      std::min<std::uint64_t>((count + kThreads - 1) / kThreads, 8ULL * gpu.sms));
}

/// A grid-stride loop, for blocks of `kThreads`.
template <class Body>
__device__ void for_each_index(std::uint64_t count, Body body) {
  const std::uint64_t stride = std::uint64_t{gridDim.x} * kThreads;
  for (std::uint64_t i = std::uint64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += stride)
    body(i);
}

/// A cheap hash, from which host and device derive the same test data.
__host__ __device__ inline std::uint64_t mix_bits(std::uint64_t value) {
  value = (value + 1) * 0x9e3779b97f4a7c15;
  return (value ^ value >> 29) * 0xbf58476d1ce4e5b9;
}

}  // namespace sdcwatch::probe
