#include <random>
#include <sdcwatch/cuda/detail/gpu_executor.cuh>
#include <sdcwatch/verify/detail/check/host_executor.hpp>

#include "../support/catch.hpp"
#include "support.cuh"

namespace passes {

using namespace sdcwatch;
using namespace sdcwatch::detail;
using Bytes = std::vector<std::uint8_t>;

/// A matrix of any layout and alignment, in a buffer of random bytes.
struct Case {
  explicit Case(std::uint64_t seed) : random(seed) {
    constexpr Dtype kTypes[] = {Dtype::kFloat8E5M2, Dtype::kBFloat16, Dtype::kFloat32,
                                Dtype::kFloat64};
    const std::uint64_t length = 1 + below(seed % 8 == 0 ? 2500 : 200);
    const std::uint64_t lines = 1 + below(length > 200 ? 3 : 45);
    const std::uint64_t step = below(5) == 0 ? 2 : 1;
    const std::uint64_t pitch = length * step + below(3);
    const Dtype dtype = kTypes[below(4)];
    shape = below(2) == 0 ? Matrix{nullptr, dtype, lines, length, pitch, step}
                          : Matrix{nullptr, dtype, length, lines, step, pitch};
    shape.batches = 1 + below(2);
    shape.batch_stride = lines * pitch + below(3);
  }

  std::uint64_t below(std::uint64_t end) { return random() % end; }
  [[nodiscard]] std::uint64_t width() const { return size_of(shape.dtype); }

  Bytes noise(std::uint64_t skew) {
    Bytes bytes(skew + extent_bytes(shape) + 16);
    for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(random());
    return bytes;
  }

  /// The byte at which an element starts. `index` is its place in row-major order.
  [[nodiscard]] std::uint64_t byte_of(std::uint64_t index) const {
    return width() * (index / shape.columns / shape.rows * shape.batch_stride +
                      index / shape.columns % shape.rows * shape.row_stride +
                      index % shape.columns * shape.column_stride);
  }

  std::mt19937_64 random;
  Matrix shape;
};

/// Runs `make(from, to)` on copies of two buffers in the executor's memory, and updates `to`.
template <class Make>
CheckResult run(Executor& executor, Bytes from, Bytes& to, int field, Make&& make) {
  if (!executor.is_on_gpu()) {
    CheckResult result{};
    executor.run({.result = &result}, make(from.data(), to.data()), field, false);
    return result;
  }
  const test::DeviceArray<std::uint8_t> source(from);
  const test::DeviceArray<std::uint8_t> target(to);
  const test::DeviceArray<CheckResult> result(std::vector<CheckResult>(1));
  executor.run({.result = result.get()}, make(source.get(), target.get()), field, false);
  to = target.read();
  return result.read()[0];
}

TEST_CASE("Passes find each element's counterpart, at any strides and alignment", "[verify]") {
  GpuExecutor gpu(0);
  HostExecutor cpu;
  for (std::uint64_t seed = 0; seed < (test::simulated() ? 48 : 2000); ++seed) {
    CAPTURE(seed);
    Case c(seed);
    const Matrix& m = c.shape;
    const bool repeats = c.below(3) == 0;
    const auto transform =
        static_cast<Transform>(repeats ? 0 : c.below(2) * kNegate | c.below(2) * kRoll);
    const std::uint64_t from_skew = c.below(2) * c.below(8) * c.width();
    const std::uint64_t to_skew = c.below(2) * c.below(8) * c.width();
    const auto view = [&](const std::uint8_t* from) {
      Matrix placed = m;
      placed.data = from + from_skew;
      return repeats ? StridedView(placed).repeating(17, 19)
                     : StridedView(placed).rolled(transform);
    };
    const auto source_of = [&](std::uint64_t index) {
      const std::uint64_t row = index / m.columns % m.rows;
      const std::uint64_t column = index % m.columns;
      if (repeats) return row % 17 * m.columns + column % 19;
      const std::uint64_t moved = (row + ((transform & kRoll) != 0 ? roll_of(m.rows) : 0)) % m.rows;
      return index + (moved - row) * m.columns;
    };

    const Bytes from = c.noise(from_skew);
    const Bytes before = c.noise(to_skew);
    Bytes expected = before;
    for (std::uint64_t index = 0; index < elements_in(m); ++index) {
      std::uint8_t* element = &expected[to_skew + c.byte_of(index)];
      std::copy_n(&from[from_skew + c.byte_of(source_of(index))], c.width(), element);
      if ((transform & kNegate) != 0) element[c.width() - 1] ^= 0x80;
    }
    // The top bit of the exponent: this never leaves two zeros, or two NaNs.
    const std::uint64_t struck = c.below(elements_in(m));
    Bytes wrong = expected;
    wrong[to_skew + c.byte_of(struck) + c.width() - 1] ^= 0x40;

    std::vector<std::uint64_t> digests;
    for (Executor* executor : std::initializer_list<Executor*>{&cpu, &gpu}) {
      CAPTURE(executor->is_on_gpu());
      Bytes copied = before;
      run(*executor, from, copied, CheckResult::kNone, [&](auto* source, auto* target) {
        return CopyPass{view(source), target + to_skew, transform};
      });
      REQUIRE((copied == expected));

      const auto compare = [&](Bytes found) {
        return run(*executor, from, found, CheckResult::kDifference,
                   [&](auto* source, auto* target) {
                     return ComparePass{view(source), target + to_skew, transform};
                   })
            .pass(CheckResult::kDifference);
      };
      REQUIRE(compare(expected).sum == 0);
      const PassResult difference = compare(wrong);
      REQUIRE(difference.sum == 1);
      REQUIRE(~difference.least == (repeats ? struck : source_of(struck)));
      REQUIRE(difference.bits == std::uint64_t{0x40} << 8 * (c.width() - 1));

      for (Bytes digested : {expected, wrong}) {
        digests.push_back(
            run(*executor, {}, digested, CheckResult::kFirst, [&](auto*, auto* target) {
              Matrix placed = m;
              placed.data = target + to_skew;
              return DigestPass{StridedView(placed)};
            }).digests[CheckResult::kFirst]);
      }
    }
    REQUIRE(digests[0] != digests[1]);
    REQUIRE(std::pair(digests[0], digests[1]) == std::pair(digests[2], digests[3]));
  }
}

}  // namespace passes
