// Trains with CUDA and NCCL, one process and one GPU per rank.

#include <sdcwatch/cuda/verifier.cuh>
#include <sdcwatch/nccl/nccl.hpp>

#include "../common/cuda_ranks.cuh"
#include "../common/train.hpp"

namespace example {

template <class Operation>
__global__ void for_each_kernel(int count, Operation operation) {
  const auto i = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (i < count) operation(i);
}

/// Runs the model's operations as kernels, on one stream.
class GpuBackend {
 public:
  GpuBackend(const ncclUniqueId& id, int rank, int ranks) {
    check(cudaStreamCreate(&stream));
    check(sdcwatch::nccl::comm_init_rank(&comm_, ranks, id, rank));
  }
  GpuBackend(const GpuBackend&) = delete;
  GpuBackend& operator=(const GpuBackend&) = delete;
  ~GpuBackend() {
    sdcwatch::nccl::comm_destroy(comm_);
    for (void* memory : arrays_) cudaFree(memory);
    cudaStreamDestroy(stream);
  }

  template <class T>
  T* array(int size) {
    void*& memory = arrays_.emplace_back();
    check(cudaMalloc(&memory, size * sizeof(T)));
    check(cudaMemsetAsync(memory, 0, size * sizeof(T), stream));
    return static_cast<T*>(memory);
  }
  template <class T>
  void upload(T* to, std::span<const T> values) const {
    check(cudaMemcpyAsync(to, values.data(), values.size_bytes(), cudaMemcpyHostToDevice, stream));
  }
  std::vector<float> download(const float* from, int size) const {
    std::vector<float> values(size);
    check(
        cudaMemcpyAsync(values.data(), from, size * sizeof(float), cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    return values;
  }

  template <class Operation>
  void for_each(int count, Operation operation) const {
    for_each_kernel<<<(count + 255) / 256, 256, 0, stream>>>(count, operation);
    check(cudaGetLastError());
  }

  /// sdcwatch's wrapper has the signature of `ncclAllReduce`, and finds the monitor by itself.
  void average(float* values, int size) const {
    check(sdcwatch::nccl::all_reduce(values, values, size, ncclFloat, ncclAvg, comm_, stream));
  }

  cudaStream_t stream = nullptr;

 private:
  ncclComm_t comm_ = nullptr;
  std::vector<void*> arrays_;
};

}  // namespace example

int main(int argc, char** argv) {
  const example::Options options(argc, argv);
  return example::run_gpu_ranks(options.ranks, [&](int rank, const ncclUniqueId& id) {
    std::unique_ptr<sdcwatch::cuda::Monitor> monitor;
    std::unique_ptr<sdcwatch::Verifier> verifier;
    if (options.watch != 0) {
      monitor = std::make_unique<sdcwatch::cuda::Monitor>(example::config_of(options, rank));
      verifier = std::make_unique<sdcwatch::cuda::Verifier>(*monitor);
    }
    example::GpuBackend backend(id, rank, options.ranks);
    example::train(backend, monitor.get(), verifier.get(), options, rank);
  });
}
