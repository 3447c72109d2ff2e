#pragma once

#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::detail {

/// Hands out the pieces of a stretch of memory.
class BumpAllocator {
 public:
  static constexpr std::uint64_t kAlignment = 256;

  explicit BumpAllocator(std::span<std::byte> memory = {}) noexcept : left_(memory) {}

  /// Backends choose kernels by alignment, so a copy has that of the original.
  void* take(const Matrix& like) {
    return take(extent_bytes(like), reinterpret_cast<std::uintptr_t>(like.data) % kAlignment);
  }

  /// Throws `CheckSkipped`.
  void* take(std::uint64_t bytes, std::uint64_t skew = 0) {
    const std::uint64_t size = ceil_div(skew + bytes, kAlignment) * kAlignment;
    if (size > left_.size()) throw CheckSkipped("it needs more memory than verify_bytes gives");
    return std::exchange(left_, left_.subspan(size)).data() + skew;
  }

  [[nodiscard]] std::byte* next() const noexcept { return left_.data(); }

 private:
  std::span<std::byte> left_;
};

/// A third is the *vault*, for the operands of one mismatch. Experiments share the rest.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::span<std::byte> memory) noexcept
      : vault_(memory.first(memory.size() / 3 / BumpAllocator::kAlignment *
                            BumpAllocator::kAlignment)),
        scratch_(memory.subspan(vault_.size())) {}

  [[nodiscard]] bool empty() const noexcept { return scratch_.empty(); }

  /// Where the vault keeps what a call reads, if that fits.
  [[nodiscard]] std::optional<Addresses> vault_for(const OpCall& call) const {
    if (!call.is_portable) return std::nullopt;
    Addresses places{};
    BumpAllocator room(vault_);
    try {
      for (std::size_t i = 0; i < call.count; ++i)
        places[i] = call.slots[i].is_read() ? room.take(call.slots[i].matrix) : nullptr;
    } catch (const CheckSkipped&) {
      return std::nullopt;
    }
    return places;
  }

  /// Work in one stream runs in order, and so may use the same memory. `taken` spans what other
  /// streams have in use. Waiting for those could deadlock the job.
  [[nodiscard]] BumpAllocator room_beside(std::span<std::byte> taken) const noexcept {
    if (taken.empty()) return BumpAllocator(scratch_);
    const auto before = static_cast<std::size_t>(taken.data() - scratch_.data());
    const std::span<std::byte> after = scratch_.subspan(before + taken.size());
    return BumpAllocator(before >= after.size() ? scratch_.first(before) : after);
  }

 private:
  std::span<std::byte> vault_;
  std::span<std::byte> scratch_;
};

}  // namespace sdcwatch::detail
