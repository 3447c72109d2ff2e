#pragma once

// What every scanner must get right, whether it runs on the CPU, emulated or on a GPU.

#include "catch.hpp"
#include "reference.hpp"

namespace test {

/// `scan(tensor, parts)` takes a tensor in host memory, and must keep its alignment.
template <class Scan>
void check_against_reference(Scan&& scan) {
  std::uint64_t seed = 0;
  for (const Dtype dtype : kFloatTypes) {
    const std::size_t size = encoding_of(dtype).bytes;
    for (const Fill fill : kFills) {
      for (const std::size_t count : {0, 1, 31, 33, 1024, 4096, 4097, 20011}) {
        const std::size_t shift = ++seed % 3 == 0 ? 0 : splitmix(seed) % 16;
        const std::uint64_t offset = seed % 2 == 0 ? 0 : splitmix(seed) >> 28;
        CAPTURE(dtype, fill, count, shift, offset);
        Bytes bytes = random_elements(dtype, count, fill, seed);
        bytes.insert(bytes.begin(), shift, 0xff);
        const Tensor tensor(bytes.data() + shift, count, dtype, offset);
        CHECK(Reference(tensor).mismatch(scan(tensor, sdcwatch::Parts::kAll)) == "");
      }
    }
    if (size > 2) continue;
    CAPTURE(dtype);
    const Bytes every = all_patterns(dtype);
    const Tensor tensor(every.data(), every.size() / size, dtype);
    CHECK(Reference(tensor).mismatch(scan(tensor, sdcwatch::Parts::kAll)) == "");
  }
}

template <class Scan>
void check_parts_and_integers(Scan&& scan) {
  using sdcwatch::Parts;
  const Bytes bytes = random_elements(Dtype::kBFloat16, 9000, Fill::kAnyBits, 5);
  const Tensor floats(bytes.data(), 9000, Dtype::kBFloat16);
  for (const Parts parts : {Parts::kDigest, Parts::kMoments, Parts::kSketch, Parts::kHistogram}) {
    CAPTURE(parts);
    const sdcwatch::Summary summary = scan(floats, parts);
    CHECK(summary.has(parts));
    CHECK_FALSE(summary.has(Parts::kAll));
    CHECK(Reference(floats).mismatch(summary) == "");
  }
  for (const Dtype dtype : {Dtype::kInt8, Dtype::kInt16, Dtype::kInt32, Dtype::kInt64}) {
    const Tensor integers(bytes.data(), 2001, dtype, 3);
    const sdcwatch::Summary summary = scan(integers, Parts::kAll);
    CHECK(summary.digest() == Reference(integers).digest);
    CHECK(summary.nan_count() == 0);
    CHECK(std::isnan(summary.l2_norm()));
  }
}

}  // namespace test
