#pragma once

// The definitions of docs/formats.md, written out one element at a time in long double. It shares
// no code with the library.

#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <sdcwatch/scan/summary.hpp>
#include <string>
#include <vector>

namespace test {

using sdcwatch::Dtype;
using sdcwatch::Tensor;
using Bytes = std::vector<unsigned char>;

inline constexpr std::array kFloatTypes = {Dtype::kFloat32,    Dtype::kBFloat16,   Dtype::kFloat16,
                                           Dtype::kFloat8E4M3, Dtype::kFloat8E5M2, Dtype::kFloat64};

struct Encoding {
  int bytes;
  int exponent_bits;
  int mantissa_bits;
};

inline Encoding encoding_of(Dtype dtype) {
  constexpr Encoding kAll[] = {{4, 8, 23},  {2, 8, 7}, {2, 5, 10}, {1, 4, 3}, {1, 5, 2},
                               {8, 11, 52}, {1, 0, 0}, {2, 0, 0},  {4, 0, 0}, {8, 0, 0}};
  return kAll[static_cast<int>(dtype)];
}

inline long double decode(const unsigned char* element, Dtype dtype) {
  const auto [bytes, e, m] = encoding_of(dtype);
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, bytes);
  const std::uint64_t mantissa = bits % (1ULL << m);
  const int exponent = static_cast<int>((bits >> m) % (1ULL << e));
  const long double sign = (bits >> (e + m)) != 0 ? -1 : 1;
  if (exponent == (1 << e) - 1) {
    if (dtype != Dtype::kFloat8E4M3) return mantissa == 0 ? sign * INFINITY : NAN;
    if (mantissa == 7) return NAN;
  }
  const long double significand =
      static_cast<long double>(mantissa) + (exponent != 0 ? std::ldexp(1.0L, m) : 0);
  return sign * std::ldexp(significand, std::max(exponent, 1) - ((1 << (e - 1)) - 1) - m);
}

inline std::uint64_t splitmix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

/// What one byte at `position` adds to the digest.
inline std::uint64_t byte_digest(unsigned char byte, std::uint64_t position) {
  const std::uint64_t lane = position % 512 / 16;
  const std::uint64_t slot = position % 4096 / 512 * 4 + position % 16 / 4;
  const std::uint64_t inner =
      (splitmix(0x1000 + lane) | 1) * (splitmix(0x2000 + slot) | 1) % (1ULL << 32);
  return (std::uint64_t{byte} << (position % 4 * 8)) * inner * (splitmix(position / 4096) | 1);
}

struct Reference {
  std::uint64_t count = 0, digest = 0, nans = 0, infs = 0, zeros = 0;
  long double sum2 = 0, sum4 = 0, abs_max = 0;
  std::array<std::uint64_t, 32> histogram{};
  std::array<long double, 8> sketch{};

  explicit Reference(const Tensor& tensor) : count(tensor.count) {
    const auto* data = static_cast<const unsigned char*>(tensor.data);
    const std::uint64_t size = encoding_of(tensor.dtype).bytes;
    for (std::uint64_t at = 0; at < count * size; ++at)
      digest += byte_digest(data[at], tensor.offset * size + at);
    if (encoding_of(tensor.dtype).exponent_bits == 0) return;
    for (std::uint64_t i = 0; i < count; ++i)
      add(decode(data + i * size, tensor.dtype), (tensor.offset + i) * size, size);
  }

  /// Empty if the summary matches, and else what does not.
  [[nodiscard]] std::string mismatch(const sdcwatch::Summary& s) const {
    std::string wrong;
    const auto expect = [&](bool right, const char* what) { wrong += right ? "" : what; };
    const auto near = [](long double got, long double want, long double bound) {
      return got == static_cast<double>(want) || std::abs(got - want) <= bound + 5e-324L;
    };
    expect(s.count() == count, " count");
    if (s.has(sdcwatch::Parts::kDigest)) expect(s.digest() == digest, " digest");
    if (!s.has(sdcwatch::Parts::kMoments)) return wrong;
    expect(s.nan_count() == nans && s.inf_count() == infs && s.zero_count() == zeros, " counts");
    expect(s.abs_max() == abs_max, " abs_max");
    expect(near(s.l2_norm(), std::sqrt(sum2), 1e-6L * std::sqrt(sum2)), " l2_norm");
    const long double kurtosis = sum2 == 0 ? 0 : sum4 / sum2 / sum2 * (count - nans - infs);
    expect(near(s.kurtosis(), kurtosis, 1e-5L * kurtosis), " kurtosis");
    if (s.has(sdcwatch::Parts::kHistogram)) {
      expect(std::equal(histogram.begin(), histogram.end(), s.histogram().begin()), " histogram");
    }
    if (s.has(sdcwatch::Parts::kSketch))
      expect(sketch_error(s) <= 0x1p-21L * std::sqrt(sum2), " sketch");
    return wrong;
  }

  [[nodiscard]] long double sketch_error(const sdcwatch::Summary& summary) const {
    const auto moments = std::bit_cast<sdcwatch::detail::ScanResult>(summary).totals.moments;
    long double squares = 0;
    for (std::size_t k = 0; k < 8; ++k) {
      squares += std::pow(
          std::ldexp(static_cast<long double>(moments.sketch[k]), moments.unit()) - sketch[k], 2);
    }
    return std::sqrt(squares);
  }

 private:
  void add(long double x, std::uint64_t position, std::uint64_t size) {
    if (!std::isfinite(x) || x == 0) {
      ++(std::isnan(x) ? nans : x == 0 ? zeros : infs);
      return;
    }
    sum2 += x * x;
    sum4 += x * x * x * x;
    abs_max = std::max(abs_max, std::abs(x));
    ++histogram[static_cast<std::size_t>(
        std::clamp(std::floor((std::ilogb(x) + 39) / 2.0), 0.0, 31.0))];

    const std::uint64_t tile = splitmix(position / 4096);
    const std::uint64_t slot =
        splitmix(0x4000 + (position % 4096 / 512 * 16 + position % 16) / size);
    long double weight =
        (492 + (slot >> 8) % 984) / 1024.0L * (0.75L + (tile >> 8) % (1 << 14) / 32768.0L);
    if (((slot ^ tile >> 31 ^ splitmix(0x3000 + position % 512 / 16)) & 1) != 0) weight = -weight;
    std::uint64_t bucket = tile >> 32;
    for (std::uint64_t index = position % 4096 / size; index != 0; index /= 8) bucket ^= index;
    sketch[bucket % 8] += x * weight;
  }
};

enum class Fill { kAnyBits, kNarrow, kTiny, kHuge, kSparse };
inline constexpr std::array kFills = {Fill::kAnyBits, Fill::kNarrow, Fill::kTiny, Fill::kHuge,
                                      Fill::kSparse};

/// Random elements. kAnyBits has NaNs and Infs, kTiny subnormals, and kSparse both zeros.
inline Bytes random_elements(Dtype dtype, std::size_t count, Fill fill, std::uint64_t seed) {
  const auto [size, e, m] = encoding_of(dtype);
  std::mt19937_64 random(seed);
  Bytes bytes(count * size);
  for (std::size_t i = 0; i < count; ++i) {
    std::uint64_t bits = random();
    if (e != 0 && fill != Fill::kAnyBits) {
      const std::uint64_t top = fill == Fill::kTiny   ? 2
                                : fill == Fill::kHuge ? (1ULL << e) - 2
                                                      : 1ULL << (e - 1);
      const std::uint64_t sign = bits & 1ULL << (e + m);
      bits = sign | (top - random() % (fill == Fill::kTiny ? 3 : 7)) << m | bits % (1ULL << m);
      if (fill == Fill::kSparse && random() % 16 != 0) bits = sign;
    }
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

/// Every bit pattern of a type of one or two bytes.
inline Bytes all_patterns(Dtype dtype) {
  const int size = encoding_of(dtype).bytes;
  Bytes bytes;
  for (unsigned bits = 0; bits < 1U << (8 * size); ++bits) {
    for (int k = 0; k < size; ++k) bytes.push_back(static_cast<unsigned char>(bits >> (8 * k)));
  }
  return bytes;
}

inline std::vector<float> normal_values(std::size_t count, std::uint64_t seed, float scale = 1) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = scale * normal(random);
  return values;
}

inline void flip_bit(void* data, std::size_t bit) {
  static_cast<unsigned char*>(data)[bit / 8] ^= 1U << bit % 8;
}

}  // namespace test
