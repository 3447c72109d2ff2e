#pragma once

// What a scan of a sample must get right, on the CPU and on a GPU. The reference chooses its tiles
// by a plain loop, and shares no code with the library.

#include "catch.hpp"
#include "reference.hpp"

namespace test {

/// `tiles / stride` tiles at that stride. The steps take the places where they fit in turn.
inline std::vector<std::uint64_t> sampled_tiles(std::uint64_t bytes, std::uint64_t stride,
                                                std::uint64_t step) {
  const std::uint64_t tiles = (bytes + 4095) / 4096;
  std::vector<std::vector<std::uint64_t>> choices;
  for (std::uint64_t first = 0;; ++first) {
    std::vector<std::uint64_t> choice;
    while (choice.size() < tiles / stride) choice.push_back(first + choice.size() * stride);
    if (choice.back() >= tiles) return choices[step % choices.size()];
    choices.push_back(choice);
  }
}

/// Empty if `summary` is the estimate from the sample of `step`, and else what is wrong with it.
inline std::string sample_mismatch(const Tensor& tensor, std::uint32_t stride, std::uint64_t step,
                                   const sdcwatch::Summary& summary) {
  const auto* data = static_cast<const unsigned char*>(tensor.data);
  const std::uint64_t size = encoding_of(tensor.dtype).bytes;
  Bytes chosen;
  for (const std::uint64_t tile : sampled_tiles(tensor.count * size, stride, step)) {
    chosen.insert(chosen.end(), data + tile * 4096,
                  data + std::min((tile + 1) * 4096, tensor.count * size));
  }
  Reference expected({chosen.data(), chosen.size() / size, tensor.dtype});
  const double factor = static_cast<double>(tensor.count) / static_cast<double>(expected.count);
  const auto scale = [&](std::uint64_t& found) {
    found = static_cast<std::uint64_t>(static_cast<double>(found) * factor);
  };
  expected.count = tensor.count;
  expected.sum2 *= factor;
  expected.sum4 *= factor;
  scale(expected.zeros);
  for (std::uint64_t& bin : expected.histogram) scale(bin);
  return expected.mismatch(summary);
}

/// `sample(tensor, parts, stride, step)` takes a tensor in host memory, and must keep its
/// alignment.
template <class Sample>
void check_samples_against_reference(Sample&& sample) {
  std::mt19937_64 random(11);
  for (const Dtype dtype : kFloatTypes) {
    const std::size_t size = encoding_of(dtype).bytes;
    for (const Fill fill : kFills) {
      // A GPU gives these to one warp, to several, and to several blocks.
      for (const std::size_t read : {1, 6, 35}) {
        const std::uint32_t stride = read == 35 ? 3 : std::array{2, 3, 5, 9}[random() % 4];
        const std::size_t tiles = read * stride + random() % stride;
        const std::size_t missing = random() % 4 == 0 ? 0 : random() % (4096 / size);
        const std::size_t count = tiles * 4096 / size - missing;
        const std::size_t shift = random() % 2 == 0 ? 0 : random() % 16;
        const auto parts =
            random() % 2 == 0 ? sdcwatch::Parts::kMoments : sdcwatch::Parts::kHistogram;
        Bytes bytes = random_elements(dtype, count, fill, random());
        bytes.insert(bytes.begin(), shift, 0xff);
        const Tensor tensor(bytes.data() + shift, count, dtype);
        const std::uint64_t reads_the_tail = tiles - 1 - (read - 1) * stride;
        for (const std::uint64_t step : {reads_the_tail, std::uint64_t{random()}}) {
          CAPTURE(dtype, fill, count, shift, parts, stride, step);
          const sdcwatch::Summary summary = sample(tensor, parts, stride, step);
          CHECK(summary.has(parts));
          CHECK(sample_mismatch(tensor, stride, step, summary) == "");
        }
      }
    }
  }
}

/// The tensor has one NaN, which is tried in each tile, and so its count shows which are read.
template <class Sample>
void check_samples_reach_every_tile(Sample&& sample) {
  for (const std::uint32_t stride : {3, 5}) {
    for (const std::size_t tiles : {stride, 2 * stride - 1, 3 * stride + 1}) {
      for (std::size_t tile = 0; tile < tiles; ++tile) {
        std::vector<float> values(tiles * 1024 - 7, 1);
        values[std::min(tile * 1024 + 1023, values.size() - 1)] = NAN;
        std::uint64_t most = 0;
        for (std::uint64_t step = 1000 + tile; step < 1000 + tile + 2 * stride; ++step)
          most =
              std::max(most, sample(values, sdcwatch::Parts::kMoments, stride, step).nan_count());
        CAPTURE(stride, tiles, tile);
        CHECK(most == 1);
      }
    }
  }
}

}  // namespace test
