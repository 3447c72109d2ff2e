#pragma once

#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::detail {

/// Hands out consecutive pieces of some memory. To free them, go back to an earlier copy of it.
class BumpAllocator {
 public:
  static constexpr std::uint64_t kAlignment = 256;

  explicit BumpAllocator(std::span<std::byte> memory = {}) noexcept : left_(memory) {}

  /// How much `take` uses up.
  static std::uint64_t size_for(std::uint64_t bytes) noexcept {
    return ceil_div(bytes, kAlignment) * kAlignment;
  }
  static std::uint64_t size_for(const Operand& like) noexcept {
    return size_for(skew_of(like) + extent_bytes(like.matrix));
  }

  /// Memory for a copy of an operand. Backends choose kernels by alignment, so it has the
  /// original's.
  void* take(const Operand& like) { return take(extent_bytes(like.matrix), skew_of(like)); }

  /// Throws `CheckSkipped`.
  void* take(std::uint64_t bytes, std::uint64_t skew = 0) {
    const std::uint64_t size = size_for(skew + bytes);
    if (size > left_.size()) throw CheckSkipped("it needs more memory than verify_bytes gives");
    return std::exchange(left_, left_.subspan(size)).data() + skew;
  }

  [[nodiscard]] std::byte* next() const noexcept { return left_.data(); }

 private:
  static std::uint64_t skew_of(const Operand& like) noexcept {
    return reinterpret_cast<std::uintptr_t>(like.matrix.data) % kAlignment;
  }

  std::span<std::byte> left_;
};

/// The verifier's memory. A third is the *snapshot buffer*, which holds the operands of one
/// mismatch. The rest is scratch memory for checks.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::span<std::byte> memory) noexcept
      : snapshot_(memory.first(memory.size() / 3 / BumpAllocator::kAlignment *
                               BumpAllocator::kAlignment)),
        scratch_(memory.subspan(snapshot_.size())) {}

  [[nodiscard]] bool empty() const noexcept { return scratch_.empty(); }

  [[nodiscard]] std::size_t bytes() const noexcept { return snapshot_.size() + scratch_.size(); }
  [[nodiscard]] std::size_t scratch_bytes() const noexcept { return scratch_.size(); }

  /// Where the snapshot buffer keeps what a call reads. Empty if that does not fit.
  [[nodiscard]] std::optional<Addresses> snapshot_for(const OpCall& call) const {
    if (!call.is_portable) return std::nullopt;
    Addresses places{};
    BumpAllocator allocator(snapshot_);
    try {
      for (std::size_t i = 0; i < call.count; ++i)
        places[i] = call.slots[i].is_read() ? allocator.take(call.slots[i]) : nullptr;
    } catch (const CheckSkipped&) {
      return std::nullopt;
    }
    return places;
  }

  /// The scratch memory for one stream. Its checks run in order, so they all use the same. `taken`
  /// spans what other streams have in use, since waiting for those could deadlock the job.
  [[nodiscard]] BumpAllocator scratch_beside(std::span<std::byte> taken) const noexcept {
    if (taken.empty()) return BumpAllocator(scratch_);
    const auto before = static_cast<std::size_t>(taken.data() - scratch_.data());
    const std::span<std::byte> after = scratch_.subspan(before + taken.size());
    return BumpAllocator(before >= after.size() ? scratch_.first(before) : after);
  }

 private:
  std::span<std::byte> snapshot_;
  std::span<std::byte> scratch_;
};

}  // namespace sdcwatch::detail
