#include <sdcwatch/scan/scan.hpp>
#include <set>

#include "../support/catch.hpp"
#include "../support/reference.hpp"

using namespace sdcwatch;

namespace {
std::uint64_t digest_of(const Tensor& tensor) {
  return scan(tensor, {.parts = Parts::kDigest}).digest();
}
}  // namespace

TEST_CASE("Every single-bit flip gives a digest of its own", "[digest]") {
  const std::size_t size = GENERATE(1, 31, 32, 33, 2049);
  std::vector<float> values = test::normal_values(size, 7);
  std::set<std::uint64_t> digests = {digest_of(values)};
  for (std::size_t bit = 0; bit < 32 * size; ++bit) {
    test::flip_bit(values.data(), bit);
    digests.insert(digest_of(values));
    test::flip_bit(values.data(), bit);
  }
  CHECK(digests.size() == 32 * size + 1);
}

TEST_CASE("No two words have equal or opposite keys, so no pair of flips or swap can cancel",
          "[digest]") {
  // A sign bit is the worst case: it keeps only the key's low 33 bits.
  constexpr std::size_t kWords = 16384;
  const std::uint32_t sign = 0x80000000;
  std::set<std::uint64_t> changes;
  for (std::size_t word = 0; word < kWords; ++word) {
    const std::uint64_t change = digest_of({&sign, 1, Dtype::kFloat32, word});
    changes.insert({change, -change});
  }
  CHECK(changes.size() == 2 * kWords);
}

TEST_CASE("Paired flips, swaps and periodic flips change the digest", "[digest]") {
  std::mt19937_64 random(11);
  const std::vector<float> healthy = test::normal_values(5000, 3);
  const std::uint64_t digest = digest_of(healthy);
  int missed = 0;
  for (int trial = 0; trial < 30000; ++trial) {
    std::vector<float> values = healthy;
    const std::size_t stride = std::size_t{1} << random() % 12;
    const std::size_t first = random() % (values.size() - stride);
    const std::size_t bit = random() % 32;
    if (trial % 3 == 0) std::swap(values[first], values[first + stride]);
    const std::size_t end = trial % 3 == 0   ? 0
                            : trial % 3 == 1 ? first + stride + 1
                                             : values.size();
    for (std::size_t i = first; i < end; i += stride) test::flip_bit(&values[i], bit);
    missed += digest_of(values) == digest ? 1 : 0;
  }
  CHECK(missed == 0);
}

TEST_CASE("The summaries of shards merge into that of the whole", "[digest]") {
  const Dtype dtype = GENERATE(from_range(test::kFloatTypes));
  const test::Fill fill = GENERATE(from_range(test::kFills));
  CAPTURE(dtype, fill);
  const test::Bytes bytes = test::random_elements(dtype, 30000, fill, 2);
  const Tensor whole(bytes.data(), 30000, dtype);
  std::mt19937_64 random(5);
  Summary merged;
  std::uint64_t digests = 0;
  for (std::uint64_t first = 0, size = 0; first < whole.count; first += size) {
    size = std::min(random() % 5000, whole.count - first);
    const Summary shard = scan(whole.shard(first, size));
    merged.merge(shard);
    digests += shard.digest();
  }
  CHECK(digests == digest_of(whole));
  CHECK(merged.has(Parts::kAll));
  CHECK(test::Reference(whole).mismatch(merged) == "");
}
