#include <sdcwatch/cuda/scanner.cuh>

int main() try {
  float* values = nullptr;
  sdcwatch::Summary* summary = nullptr;
  if (cudaMallocManaged(&values, 2 * sizeof(float)) != cudaSuccess) return 1;
  if (cudaMallocManaged(&summary, sizeof(*summary)) != cudaSuccess) return 1;
  values[0] = 3;
  values[1] = 4;

  sdcwatch::cuda::Scanner scanner;
  scanner.scan_async({values, 2, sdcwatch::Dtype::kFloat32}, summary, nullptr);
  return cudaDeviceSynchronize() == cudaSuccess && summary->l2_norm() == 5 ? 0 : 1;
} catch (const std::exception&) {
  return 1;
}
