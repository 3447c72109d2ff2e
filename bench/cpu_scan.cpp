// The CPU scan of 256 MiB on one thread, beside a plain vectorised read of the same buffer.

#include <random>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/scan/scan.hpp>

#include "timing.hpp"

namespace {

using sdcwatch::Dtype;
using sdcwatch::Parts;
using sdcwatch::detail::Isa;

constexpr std::size_t kBytes = std::size_t{256} << 20;

using Line [[gnu::vector_size(64)]] = std::uint64_t;
using HalfLine [[gnu::vector_size(32)]] = std::uint64_t;

/// The baseline is the faster of this with and without the prefetch that the scan uses.
template <class Vector, bool kPrefetch>
[[gnu::always_inline]] inline void read(const std::byte* data) {
  Vector sums[2] = {};
  for (std::size_t at = 0; at < kBytes; at += 2 * sizeof(Vector)) {
    for (std::size_t k = 0; k < 2; ++k) {
      const std::byte* here = data + at + k * sizeof(Vector);
      if (kPrefetch && k * sizeof(Vector) % 64 == 0) __builtin_prefetch(here + 4096);
      Vector loaded;
      std::memcpy(&loaded, here, sizeof(Vector));
      sums[k] += loaded;
    }
  }
  const Vector total = sums[0] + sums[1];
  bench::keep(total);
}

#ifdef __x86_64__
#define BENCH_TARGET(features) [[gnu::target(features)]]
#else
#define BENCH_TARGET(features)
#endif

template <bool kPrefetch>
BENCH_TARGET("avx512f")
void read_avx512(const std::byte* data) {
  read<Line, kPrefetch>(data);
}

template <bool kPrefetch>
BENCH_TARGET("avx2")
void read_avx2(const std::byte* data) {
  read<HalfLine, kPrefetch>(data);
}

template <bool kPrefetch>
double time_read(const std::byte* data) {
  const Isa isa = sdcwatch::detail::best_isa();
  return bench::seconds([&] {
    if (isa == Isa::kAvx512) return read_avx512<kPrefetch>(data);
    if (isa == Isa::kAvx2) return read_avx2<kPrefetch>(data);
    read<HalfLine, kPrefetch>(data);
  });
}

/// `spread` is the standard deviation, in octaves, of a random scale on each element.
void fill(std::byte* data, Dtype dtype, float spread) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  const std::size_t size = sdcwatch::detail::size_of(dtype);
  constexpr std::size_t kPeriod = std::size_t{16} << 20;
  for (std::size_t at = 0; at < kPeriod; at += size) {
    const float value = 1e-3F * normal(random) * std::exp2(spread * normal(random));
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(value) >> (32 - 8 * size);
    std::memcpy(data + at, &bits, size);
  }
  for (std::size_t at = kPeriod; at < kBytes; at += kPeriod) std::memcpy(data + at, data, kPeriod);
}

void report(const char* name, const std::byte* data, Dtype dtype, Parts parts, Isa isa) {
  const sdcwatch::Tensor tensor(data, kBytes / sdcwatch::detail::size_of(dtype), dtype);
  const auto result = bench::compare(
      isa == Isa::kPortable ? 3 : 21,
      [&] {
        return bench::seconds(
            [&] { bench::keep(sdcwatch::detail::scan_on_host(tensor, parts, 1, isa)); });
      },
      [&] { return std::min(time_read<false>(data), time_read<true>(data)); });
  constexpr const char* kIsaNames[] = {"portable", "AVX2", "AVX-512"};
  fmt::print("{:<9}{:<6}{:<30}{:6.1f} GB/s   read {:5.1f} GB/s   {:3.0f}%\n",
             kIsaNames[static_cast<int>(isa)], dtype == Dtype::kFloat32 ? "fp32" : "bf16", name,
             kBytes / result.subject_seconds / 1e9, kBytes / result.baseline_seconds / 1e9,
             100 * result.speed_ratio);
}

}  // namespace

int main() try {
  std::vector<std::byte> buffer(kBytes + 8192);
  std::byte* data = buffer.data() + (64 - reinterpret_cast<std::uintptr_t>(buffer.data()) % 64);
  const Isa best = sdcwatch::detail::best_isa();
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kBFloat16}) {
    for (const Isa isa : {Isa::kAvx512, Isa::kAvx2, Isa::kPortable}) {
      if (isa > best) continue;
      fill(data, dtype, 0);
      report("everything", data, dtype, Parts::kAll, isa);
      if (isa == Isa::kPortable) continue;
      report("without histogram", data, dtype, Parts::kDigest | Parts::kSketch, isa);
      fill(data, dtype, 3);
      report("everything, log-normal scale", data, dtype, Parts::kAll, isa);
    }
  }
  if (best != Isa::kAvx512) fmt::print("AVX-512 skipped: this processor lacks it\n");
} catch (const std::exception& error) {
  return bench::fail(error);
}
