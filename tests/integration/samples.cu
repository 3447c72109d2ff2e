// What the manual's samples take for granted. test_docs.py writes the two files that it includes.

#include <sdcwatch/sdcwatch.hpp>

#include "../../examples/common/cuda_ranks.cuh"
#include "includes.inc"

template <class T>
T* managed(std::size_t count) {
  T* data = nullptr;
  example::check(cudaMallocManaged(&data, count * sizeof(T)));
  std::fill_n(data, count, T{});
  return data;
}

void my_gemm(const void* /*left*/, const void* /*right*/, void* result, sdcwatch::Stream) {
  *static_cast<float*>(result) = 0;
}
void my_update(const void* /*gradient*/, void* /*weight*/, sdcwatch::Stream) {}
void train_step(cudaStream_t /*stream*/) {}

int main() {
  constexpr std::size_t count = 16;
  constexpr std::size_t row_length = 4;
  const std::vector<float> values(count, 1);
  const float* pointer = values.data();
  float* gradient = managed<float>(count);
  const sdcwatch::Tensor tensor(gradient, count, sdcwatch::Dtype::kFloat32);
  const std::vector tensors(2, tensor);
  auto* result = managed<sdcwatch::Summary>(1);
  auto* results = managed<sdcwatch::Summary>(tensors.size());
  std::vector<float> gradients(count), weights(count);
  const sdcwatch::Matrix a{pointer, sdcwatch::Dtype::kFloat32, 1, 1}, b = a;
  const sdcwatch::Matrix d{weights.data(), sdcwatch::Dtype::kFloat32, 1, 1};
  sdcwatch::Monitor monitor({.out = "on-host"});
  cudaStream_t stream = nullptr;
  example::check(cudaStreamCreate(&stream));
  ncclComm_t comm = nullptr;
  example::check(sdcwatch::nccl::comm_init_all(&comm, 1, nullptr));
#include "samples.inc"
}
