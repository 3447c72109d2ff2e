#pragma once

// How a caller describes a tensor to the library: a pointer, a count and an element type.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <sdcwatch/detail/host_device.hpp>
#include <type_traits>

namespace sdcwatch {

/// Element types. Integers get only a digest, so signed and unsigned ones share a value. The values
/// are stored in evidence logs.
enum class Dtype : std::uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
};

namespace detail {

SDCWATCH_HOST_DEVICE constexpr bool is_float(Dtype dtype) noexcept {
  return dtype <= Dtype::kFloat64;
}

SDCWATCH_HOST_DEVICE constexpr std::uint32_t size_of(Dtype dtype) noexcept {
  switch (dtype) {
    case Dtype::kFloat64:
    case Dtype::kInt64:
      return 8;
    case Dtype::kFloat32:
    case Dtype::kInt32:
      return 4;
    case Dtype::kBFloat16:
    case Dtype::kFloat16:
    case Dtype::kInt16:
      return 2;
    default:
      return 1;
  }
}

/// A C++ type whose `Dtype` can be deduced.
template <class T>
concept Element = std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, std::byte> ||
                  (std::integral<T> && sizeof(T) <= 8);

template <Element T>
constexpr Dtype dtype_of() noexcept {
  if (std::same_as<T, float>) return Dtype::kFloat32;
  if (std::same_as<T, double>) return Dtype::kFloat64;
  if (sizeof(T) == 1) return Dtype::kInt8;
  if (sizeof(T) == 2) return Dtype::kInt16;
  return sizeof(T) == 4 ? Dtype::kInt32 : Dtype::kInt64;
}

}  // namespace detail

/// A view of contiguous elements, at any alignment. It does not own them.
struct Tensor {
  const void* data = nullptr;
  std::uint64_t count = 0;
  Dtype dtype = Dtype::kFloat32;
  /// For a shard, the index of its first element in the whole tensor. The summaries of shards
  /// then merge into the summary of the whole.
  std::uint64_t offset = 0;

  constexpr Tensor() = default;
  constexpr Tensor(const void* elements, std::uint64_t size, Dtype type,
                   std::uint64_t first = 0) noexcept
      : data(elements), count(size), dtype(type), offset(first) {}

  /// Views a span, vector or array of `float`, `double`, integers or bytes.
  template <std::ranges::contiguous_range Range>
    requires detail::Element<std::ranges::range_value_t<Range>>
  constexpr Tensor(const Range& values) noexcept
      : Tensor(std::ranges::data(values), std::ranges::size(values),
               detail::dtype_of<std::ranges::range_value_t<Range>>()) {}

  [[nodiscard]] SDCWATCH_HOST_DEVICE constexpr std::uint64_t size_bytes() const noexcept {
    return count * detail::size_of(dtype);
  }

  /// A view of `size` elements from index `first` on. Its `offset` keeps their position in the
  /// whole tensor.
  [[nodiscard]] Tensor shard(std::uint64_t first, std::uint64_t size) const noexcept {
    return {static_cast<const std::byte*>(data) + first * detail::size_of(dtype), size, dtype,
            offset + first};
  }
};

}  // namespace sdcwatch
