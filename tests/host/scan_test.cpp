#include <sys/mman.h>

#include <cfenv>
#include <sdcwatch/scan/scan.hpp>

#include "../support/sample_claims.hpp"
#include "../support/scan_claims.hpp"

using namespace sdcwatch;
using detail::Isa;

TEST_CASE("Each scanner that this CPU has agrees with the reference", "[scan]") {
  const Isa isa = GENERATE(Isa::kPortable, Isa::kAvx2, Isa::kAvx512);
  if (isa > detail::best_isa()) return;
  CAPTURE(isa);
  const auto scan_with = [&](const Tensor& tensor, Parts parts) {
    return Summary(detail::scan_on_host(tensor, parts, 1, isa));
  };
  test::check_against_reference(scan_with);
  test::check_parts_and_integers(scan_with);
}

TEST_CASE("Each scanner's samples agree with the reference, and reach every tile", "[scan]") {
  const Isa isa = GENERATE(Isa::kPortable, Isa::kAvx2, Isa::kAvx512);
  if (isa > detail::best_isa()) return;
  CAPTURE(isa);
  const auto sample = [&](const Tensor& tensor, Parts parts, std::uint32_t stride,
                          std::uint64_t step) {
    return Summary(detail::sample_on_host(tensor, parts, stride, step, isa));
  };
  test::check_samples_against_reference(sample);
  test::check_samples_reach_every_tile(sample);
}

TEST_CASE("A span of floats gives the figures that one works out by hand", "[scan]") {
  const std::vector<float> values = {3, -4, 0, -0.0F, NAN, INFINITY, -INFINITY};
  const Summary s = scan(std::span<const float>(values));
  CHECK(s.count() == 7);
  CHECK(s.l2_norm() == 5);
  CHECK(s.abs_max() == 4);
  CHECK(s.nan_count() == 1);
  CHECK(s.inf_count() == 2);
  CHECK(s.zero_count() == 2);
  CHECK(s.histogram()[20] == 2);
  CHECK(Summary::bin_edge(20) == 2);
  CHECK(Summary::bin_edge(21) == 8);
}

TEST_CASE("100 million ones have a norm of 10,000", "[scan]") {
  constexpr std::size_t kCount = 100'000'000;
  CHECK(scan(std::vector<float>(kCount, 1)).l2_norm() == 10000);
  const std::vector<std::uint16_t> ones(kCount, 0x3f80);
  CHECK(scan({ones.data(), kCount, Dtype::kBFloat16}).l2_norm() == 10000);
}

TEST_CASE("Norms neither overflow nor vanish", "[scan]") {
  const float single = GENERATE(1e20F, 1e-30F, 3e38F, 1e-44F);
  CHECK(std::abs(scan(std::vector<float>(10000, single)).l2_norm() / single - 100) < 1e-4);
  const double wide = GENERATE(1e300, 1e-300, 5e-324);
  const Summary summary = scan(std::vector<double>(10000, wide));
  CHECK(std::abs(summary.l2_norm() / wide - 100) < 1e-4);
  CHECK(std::abs(summary.kurtosis() - 1) < 1e-6);
}

TEST_CASE("Past 2^32 elements, every one is counted and the last is in the digest",
          "[scan][large]") {
  constexpr std::size_t kCount = (std::size_t{1} << 32) + 5;
  void* memory = mmap(nullptr, kCount, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  static_cast<unsigned char*>(memory)[kCount - 1] = 0x40;  // 2 in e4m3.

  const Summary summary = scan({memory, kCount, Dtype::kFloat8E4M3}, {.threads = 0});

  munmap(memory, kCount);
  CHECK(summary.count() == kCount);
  CHECK(summary.zero_count() == kCount - 1);
  CHECK(summary.l2_norm() == 2);
  CHECK(summary.digest() == test::byte_digest(0x40, kCount - 1));
}

TEST_CASE("The caller's floating-point modes neither matter nor change", "[scan]") {
  const test::Bytes bytes = test::random_elements(Dtype::kFloat32, 5000, test::Fill::kTiny, 1);
  const Tensor tensor(bytes.data(), 5000, Dtype::kFloat32);
  const test::Reference reference(tensor);
  std::fenv_t saved;
  std::fegetenv(&saved);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);  // Subnormals are flushed, going in and coming out.
#endif
  std::fesetround(FE_UPWARD);
  std::feclearexcept(FE_ALL_EXCEPT);

  const Summary summary = scan(tensor);

  const int raised = std::fetestexcept(FE_ALL_EXCEPT);
  const int rounding = std::fegetround();
  std::fesetenv(&saved);
  CHECK(raised == 0);
  CHECK(rounding == FE_UPWARD);
  CHECK(reference.mismatch(summary) == "");
}
