#pragma once

// Small guards around the CUDA runtime.

#include <cuda_runtime.h>

#include <memory>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>

namespace sdcwatch::detail {

/// Runs a runtime call, and throws if it fails. The job must not find our error in its own
/// `cudaGetLastError`, so that is cleared, unless one of the job's was waiting there.
template <class Call>
void checked(const char* what, Call&& call) {
  const cudaError_t waiting = cudaPeekAtLastError();
  const cudaError_t error = call();
  if (error == cudaSuccess) return;
  if (waiting == cudaSuccess) cudaGetLastError();
  throw Error(
      fmt::format("cannot {}: {} ({})", what, cudaGetErrorString(error), cudaGetErrorName(error)));
}

inline int current_device() {
  int device = 0;
  checked("find the current GPU", [&] { return cudaGetDevice(&device); });
  return device;
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : saved_(current_device()), changed_(saved_ != device) {
    if (changed_) checked("select the GPU", [&] { return cudaSetDevice(device); });
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (changed_) cudaSetDevice(saved_);
  }

 private:
  int saved_;
  bool changed_;
};

/// A scope for allocating and copying, which waits for none of the job's streams and breaks none
/// of its graph captures.
class SetUp {
 public:
  explicit SetUp(int device) : guard_(device) {
    checked("create a stream",
            [&] { return cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking); });
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  SetUp(const SetUp&) = delete;
  SetUp& operator=(const SetUp&) = delete;
  ~SetUp() {
    cudaStreamDestroy(stream_);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }

  struct Free {
    void operator()(void* memory) const noexcept { cudaFree(memory); }
  };
  template <class T>
  using Array = std::unique_ptr<T[], Free>;

  /// Device memory that holds a copy of `values`, or else zeros.
  template <class T>
  [[nodiscard]] Array<T> array(std::size_t count, const T* values = nullptr) const {
    const std::size_t bytes = count * sizeof(T);
    T* memory = nullptr;
    checked("allocate GPU memory", [&] { return cudaMalloc(&memory, bytes); });
    Array<T> owned(memory);
    checked("fill GPU memory", [&] {
      return values != nullptr
                 ? cudaMemcpyAsync(memory, values, bytes, cudaMemcpyHostToDevice, stream_)
                 : cudaMemsetAsync(memory, 0, bytes, stream_);
    });
    checked("fill GPU memory", [&] { return cudaStreamSynchronize(stream_); });
    return owned;
  }

 private:
  DeviceGuard guard_;
  cudaStream_t stream_ = nullptr;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Zeroed host memory that the current GPU can reach. It is registered, not allocated by CUDA, so
/// that a `cudaDeviceReset` cannot take it away from under the drain thread.
template <class T>
class Mapped {
 public:
  explicit Mapped(std::size_t count) {
    constexpr std::size_t kPage = 64 << 10;
    const std::size_t bytes = (count * sizeof(T) + kPage - 1) / kPage * kPage;
    host_.reset(static_cast<T*>(std::aligned_alloc(kPage, bytes)));
    if (!host_) throw std::bad_alloc();
    std::memset(static_cast<void*>(host_.get()), 0, bytes);
    checked("pin host memory",
            [&] { return cudaHostRegister(host_.get(), bytes, cudaHostRegisterMapped); });
    checked("map host memory", [&] { return cudaHostGetDevicePointer(&device_, host_.get(), 0); });
  }
  Mapped(const Mapped&) = delete;
  Mapped& operator=(const Mapped&) = delete;
  ~Mapped() { cudaHostUnregister(host_.get()); }

  [[nodiscard]] T* on_host() const noexcept { return host_.get(); }
  [[nodiscard]] T* on_device() const noexcept { return device_; }

 private:
  struct Free {
    void operator()(T* memory) const noexcept { std::free(memory); }
  };

  std::unique_ptr<T, Free> host_;
  T* device_ = nullptr;
};

}  // namespace sdcwatch::detail
