// Times the passes that a check makes over a GEMM's matrices, beside a copy by cudaMemcpyAsync.

#include <sdcwatch/cuda/detail/gpu_executor.cuh>

#include "gpu_timing.cuh"

namespace {

using namespace sdcwatch;
using namespace sdcwatch::detail;
using test::check;
using test::DeviceArray;

/// Times each pass on a matrix, and on a second one with the same bytes.
void time_passes(GpuExecutor& executor, const std::string& name, Matrix matrix) {
  const std::size_t bytes = extent_bytes(matrix);
  const DeviceArray<std::uint64_t> first(bytes / 8 + 1);
  const DeviceArray<std::uint64_t> second(bytes / 8 + 1);
  const DeviceArray<CheckResult> result(1);
  bench::fill<<<1024, 256>>>(first.get(), bytes / 8 + 1);
  matrix.data = first.get();
  const StridedView view(matrix);
  const auto run = [&](const Pass& pass) {
    executor.run({.result = result.get()}, pass, CheckResult::kDifference, false);
  };
  // The baseline moves as many bytes as the pass, and leaves `second` alone.
  const DeviceArray<std::byte> spare(bytes);
  const auto time = [&](const char* what, std::size_t moved, const Pass& pass) {
    bench::report(
        fmt::format("{}: {}", name, what), "memcpy", moved, [&] { run(pass); },
        [&] {
          check(cudaMemcpyAsync(spare.get(), first.get(), moved / 2, cudaMemcpyDeviceToDevice));
        });
  };
  time("digest", bytes, DigestPass{view});
  for (const auto& [copy, compare, transform] :
       {std::tuple("scale", "compare scaled", Transform{kNegate | kScale}),
        std::tuple("roll", "compare rolled", kRoll)}) {
    time(copy, 2 * bytes, CopyPass{view.rolled(transform), second.get(), transform});
    time(compare, 2 * bytes, ComparePass{view.rolled(transform), second.get(), transform});
  }
  const StridedView repeated = view.repeating(kRowPeriod, kColumnPeriod);
  time("repeat", bytes, CopyPass{repeated, second.get()});
  time("compare repeated", bytes, ComparePass{repeated, second.get()});
  time("fill a probe", bytes, FillPass{view, GemmOperand::kLeft, matrix.columns, 0});

  if (matrix.rows != matrix.columns) return;
  for (const bool corner : {false, true}) {
    const BoundPass pass{{matrix, matrix, {}, matrix}, corner};
    fmt::print("{}: {} sums in double precision: {:.1f} µs\n", name, pass.units(),
               1e6 * bench::gpu_seconds([&] { run(pass); }));
  }
}

}  // namespace

int main() try {
  if (!bench::has_real_gpu("GPU passes")) return 0;
  GpuExecutor executor(0);
  time_passes(executor, "bf16 by rows", {nullptr, Dtype::kBFloat16, 8192, 8192});
  time_passes(executor, "bf16 by columns", {nullptr, Dtype::kBFloat16, 8192, 8192, 1, 8192});
  time_passes(executor, "bf16, rows of 768", {nullptr, Dtype::kBFloat16, 65536, 768});
  time_passes(executor, "bf16, rows of 50,257", {nullptr, Dtype::kBFloat16, 2048, 50257});
  time_passes(executor, "fp32 by rows", {nullptr, Dtype::kFloat32, 8192, 8192});
} catch (const std::exception& error) {
  return bench::fail(error);
}
