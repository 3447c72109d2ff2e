#pragma once

#include <cuda_runtime.h>

#include <cstdlib>
#include <span>
#include <vector>

#include "../../examples/common/cuda_ranks.cuh"

namespace test {

using example::check;

inline bool simulated() { return std::getenv("CUDASIM") != nullptr; }

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(std::size_t count) : count_(count) {
    check(cudaMalloc(&data_, std::max<std::size_t>(1, count * sizeof(T))));
  }
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) { write(values); }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  [[nodiscard]] T* get() const { return data_; }

  /// Both wait for the whole GPU.
  void write(std::span<const T> values, std::size_t first = 0) const {
    check(cudaDeviceSynchronize());
    check(cudaMemcpy(data_ + first, values.data(), values.size_bytes(), cudaMemcpyHostToDevice));
    check(cudaDeviceSynchronize());
  }
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(count_);
    check(cudaDeviceSynchronize());
    check(cudaMemcpy(values.data(), data_, count_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  std::size_t count_;
  T* data_ = nullptr;
};

class OwnedStream {
 public:
  OwnedStream() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream() { cudaStreamDestroy(stream_); }
  operator cudaStream_t() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

/// Captured in the strictest mode, which refuses any call that allocates or waits.
class Graph {
 public:
  template <class Work>
  Graph(cudaStream_t stream, Work&& work) {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphGetNodes(graph, nullptr, &nodes));
    check(cudaGraphInstantiate(&instance_, graph, 0));
    check(cudaGraphDestroy(graph));
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { cudaGraphExecDestroy(instance_); }

  void launch(cudaStream_t stream) const { check(cudaGraphLaunch(instance_, stream)); }

  std::size_t nodes = 0;

 private:
  cudaGraphExec_t instance_ = nullptr;
};

}  // namespace test
