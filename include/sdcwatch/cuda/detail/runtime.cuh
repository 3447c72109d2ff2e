#pragma once

// Wrappers around the CUDA runtime that leave the job's state alone: its last error, its current
// GPU, its streams and its graph captures.

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <memory>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/detail/stopwatch.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/monitor/detail/record/device.hpp>
#include <span>

namespace sdcwatch::detail {

/// Runs a runtime call. If that fails, throws `Error` with "cannot `what`". The job must not find
/// this error in its own `cudaGetLastError`, so the error is cleared, unless one of the job's was
/// already pending.
template <class Call>
void checked(const char* what, Call&& call) {
  const cudaError_t waiting = cudaPeekAtLastError();
  const cudaError_t error = call();
  if (error == cudaSuccess) return;
  if (waiting == cudaSuccess) cudaGetLastError();
  throw Error(
      fmt::format("cannot {}: {} ({})", what, cudaGetErrorString(error), cudaGetErrorName(error)));
}

/// Launches a kernel through `checked`.
template <class Kernel>
void launch_kernel(const char* what, Kernel* kernel, std::uint64_t blocks, unsigned threads,
                   void** arguments, cudaStream_t stream) {
  // A longer launch is waiting for room in the GPU's queue. The job's next launch would have waited
  // instead, so that time is not overhead.
  const Stopwatch::AtMost charged(20'000);
  checked(what, [&] {
    return cudaLaunchKernel(kernel, static_cast<unsigned>(blocks), threads, arguments, 0, stream);
  });
}

inline int current_device() {
  int device = 0;
  checked("find the current GPU", [&] { return cudaGetDevice(&device); });
  return device;
}

inline cudaPointerAttributes locate(const void* data) {
  cudaPointerAttributes where{};
  checked("locate memory", [&] { return cudaPointerGetAttributes(&where, data); });
  return where;
}

/// Whether `cudaDeviceReset` has invalidated these two allocations. Testing the device memory is
/// not enough, since the job may have been given its address again. The host memory stays mapped,
/// so its address cannot be reused, and a reset unpins it.
inline bool is_lost_to_reset(const void* on_device, const void* pinned) {
  return locate(on_device).type != cudaMemoryTypeDevice ||
         locate(pinned).type != cudaMemoryTypeHost;
}

/// Makes a GPU current for a scope, and then restores the previous one.
///
/// A thread that never chose a GPU reports GPU 0, and selecting that would create a context on it.
/// So such a thread is restored to having no context.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : saved_(current_device()), changed_(saved_ != device) {
    if (!changed_) return;
    void* context = nullptr;
    had_none_ = driver().get != nullptr && driver().get(&context) == 0 && context == nullptr;
    checked("select the GPU", [&] { return cudaSetDevice(device); });
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (had_none_) {
      driver().set(nullptr);
    } else if (changed_) {
      cudaSetDevice(saved_);
    }
  }

 private:
  /// Functions from the driver library that the runtime has loaded, so that sdcwatch need not link
  /// it.
  struct Driver {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    int (*get)(void**) = reinterpret_cast<int (*)(void**)>(find("cuCtxGetCurrent"));
    int (*set)(void*) = reinterpret_cast<int (*)(void*)>(find("cuCtxSetCurrent"));

    void* find(const char* name) const {
      return library != nullptr ? dlsym(library, name) : nullptr;
    }
  };
  static const Driver& driver() {
    static const Driver functions;
    return functions;
  }

  int saved_;
  bool changed_;
  bool had_none_ = false;
};

/// A scope in which this thread's calls do not break another thread's graph capture.
class RelaxedCapture {
 public:
  RelaxedCapture() noexcept { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// A scope for allocating and copying on one GPU. It uses a stream of its own and the relaxed
/// capture mode, so that it neither waits for the job's streams nor breaks a graph capture.
class SetUp {
 public:
  explicit SetUp(int device) : guard_(device) {
    checked("create a stream",
            [&] { return cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking); });
  }
  SetUp(const SetUp&) = delete;
  SetUp& operator=(const SetUp&) = delete;
  ~SetUp() { cudaStreamDestroy(stream_); }

  struct Free {
    void operator()(void* memory) const noexcept { cudaFree(memory); }
  };
  template <class T>
  using Array = std::unique_ptr<T[], Free>;

  /// Allocates device memory that holds a copy of `values`, or zeros if that is null.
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

  /// Allocates `bytes`, or one part in `parts` of the free memory if that is less. Empty if that
  /// would be under `kLeastSpareBytes`.
  [[nodiscard]] std::span<std::byte> spare_memory(std::uint64_t bytes, std::uint64_t parts) const {
    std::size_t free = 0;
    std::size_t total = 0;
    checked("query the GPU's memory", [&] { return cudaMemGetInfo(&free, &total); });
    const std::uint64_t size = std::min<std::uint64_t>(bytes, free / parts);
    if (size < std::min(bytes, kLeastSpareBytes)) return {};
    std::byte* memory = nullptr;
    try {
      checked("allocate GPU memory", [&] { return cudaMalloc(&memory, size); });
    } catch (const Error&) {
      return {};
    }
    return {memory, size};
  }

  /// It waits for the whole GPU.
  void free(std::span<std::byte> memory) const {
    if (!memory.empty()) checked("free GPU memory", [&] { return cudaFree(memory.data()); });
  }

  /// For memory that no work uses. It waits for no other stream, which may be waiting for the host.
  void free_idle(std::span<std::byte> memory) const {
    if (memory.empty()) return;
    checked("free GPU memory", [&] { return cudaFreeAsync(memory.data(), stream_); });
    checked("free GPU memory", [&] { return cudaStreamSynchronize(stream_); });
  }

  void download(const void* from, void* to, std::size_t bytes) const {
    checked("read GPU memory",
            [&] { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_); });
    checked("read GPU memory", [&] { return cudaStreamSynchronize(stream_); });
  }

 private:
  DeviceGuard guard_;
  RelaxedCapture relaxed_;
  cudaStream_t stream_ = nullptr;
};

/// Zeroed, pinned host memory that the current GPU can access. It comes from `mmap` and is only
/// registered with CUDA, so that `cudaDeviceReset` cannot free it while the drain thread reads it.
template <class T>
class Mapped {
 public:
  explicit Mapped(std::size_t count) : host_(nullptr, Unmap{count * sizeof(T)}) {
    const std::size_t bytes = count * sizeof(T);
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    host_.reset(static_cast<T*>(memory));
    // On kernels before 5.9, a write after a fork would copy the page away from the GPU.
    madvise(memory, bytes, MADV_DONTFORK);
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
  struct Unmap {
    std::size_t bytes;
    void operator()(T* memory) const noexcept { munmap(memory, bytes); }
  };

  std::unique_ptr<T, Unmap> host_;
  T* device_ = nullptr;
};

}  // namespace sdcwatch::detail
