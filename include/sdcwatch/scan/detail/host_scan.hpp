#pragma once

// The scan on the CPU. It chooses the instruction set at run time, and divides a large tensor among
// threads.

#include <cfenv>
#include <sdcwatch/detail/parallel.hpp>
#include <sdcwatch/scan/detail/portable.hpp>
#include <sdcwatch/scan/detail/sample.hpp>
#include <vector>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
#define SDCWATCH_DETAIL_X86 1
#include <sdcwatch/scan/detail/avx512.hpp>
#endif

namespace sdcwatch::detail {

enum class Isa { kPortable, kAvx2, kAvx512 };

/// The widest instruction set that this processor supports.
inline Isa best_isa() noexcept {
#ifdef SDCWATCH_DETAIL_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) return Isa::kAvx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

/// Sets the default floating-point modes for a scope. The caller's flush-to-zero or rounding mode
/// must not change a summary, and a scan must not trap or raise the caller's flags.
class DefaultFloatModes {
 public:
  DefaultFloatModes(const DefaultFloatModes&) = delete;
  DefaultFloatModes& operator=(const DefaultFloatModes&) = delete;
#ifdef SDCWATCH_DETAIL_X86
  DefaultFloatModes() noexcept : saved_(_mm_getcsr()) { _mm_setcsr(0x1f80); }
  ~DefaultFloatModes() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultFloatModes() noexcept {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatModes() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

/// The raw sums over every `stride`-th tile. The caller completes them with `ScanResult::finish`.
inline ScanResult sum_tiles(const Tensor& tensor, std::uint32_t stride, Parts parts,
                            [[maybe_unused]] Isa isa) noexcept {
  const DefaultFloatModes modes;
  ScanResult result{};
  dispatch(tensor.dtype, [&](auto tag) {
    constexpr Dtype kDtype = decltype(tag)::kValue;
#ifdef SDCWATCH_DETAIL_X86
    if constexpr (kDtype != Dtype::kFloat64) {
      if (isa == Isa::kAvx512) return avx512::scan_tiles<kDtype>(tensor, stride, parts, result);
      if (isa == Isa::kAvx2) return avx2::scan_tiles<kDtype>(tensor, stride, parts, result);
    }
#endif
    portable::scan_tiles<kDtype>(tensor, stride, parts, result);
  });
  return result;
}

/// Scans all of a tensor on the calling thread.
inline ScanResult scan_piece(const Tensor& tensor, Parts parts, Isa isa) noexcept {
  ScanResult result = sum_tiles(tensor, 1, parts, isa);
  result.finish(tensor.count, parts);
  return result;
}

/// Estimates the moments and the histogram from every `stride`-th tile. `step` chooses which tiles,
/// as in `TileSample`.
inline ScanResult sample_on_host(const Tensor& tensor, Parts wanted, std::uint32_t stride,
                                 std::uint64_t step, Isa isa = best_isa()) noexcept {
  const Parts parts = parts_for(tensor.dtype, wanted);
  const TileSample sample(tensor, stride, step);
  const std::uint64_t per_tile = kTileBytes / size_of(tensor.dtype);
  const std::uint64_t gaps = (ceil_div(sample.elements, per_tile) - 1) * (stride - 1) * per_tile;
  ScanResult result = sum_tiles(tensor.shard(sample.first_tile * per_tile, sample.elements + gaps),
                                stride, parts, isa);
  result.finish(sample.elements, parts);
  const DefaultFloatModes modes;
  extrapolate(result, tensor.count);
  return result;
}

/// Large tensors are scanned in pieces of this many elements.
constexpr std::uint64_t piece_count(Dtype dtype) noexcept { return (4 << 20) / size_of(dtype); }

/// Scans a tensor in pieces, on up to `threads` threads. The pieces and the order in which they
/// merge do not depend on the number of threads, so neither does any bit of the result. With one
/// thread it allocates nothing and cannot throw.
inline ScanResult scan_on_host(const Tensor& tensor, Parts wanted, unsigned threads = 1,
                               Isa isa = best_isa()) {
  const Parts parts = parts_for(tensor.dtype, wanted);
  const std::uint64_t per_piece = piece_count(tensor.dtype);
  if (tensor.count <= per_piece) return scan_piece(tensor, parts, isa);

  const std::uint64_t pieces = ceil_div(tensor.count, per_piece);
  const auto piece = [&](std::uint64_t index) {
    const std::uint64_t first = index * per_piece;
    return scan_piece(tensor.shard(first, std::min(per_piece, tensor.count - first)), parts, isa);
  };
  std::vector<ScanResult> done;
  if (threads != 1) {
    done.resize(pieces);
    Workers(static_cast<unsigned>(std::min<std::uint64_t>(threads, pieces)))
        .for_each(pieces, [&](std::size_t index) { done[index] = piece(index); });
  }
  const DefaultFloatModes modes;
  ScanResult result{parts, {}, {}};
  for (std::uint64_t i = 0; i < pieces; ++i) result.merge(done.empty() ? piece(i) : done[i]);
  return result;
}

}  // namespace sdcwatch::detail
