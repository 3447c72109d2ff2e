#pragma once

#include "writes.hpp"

namespace sdcwatch::pytorch {

/// Sums up the histories of a weight, its master copy and its optimizer state, since each of these
/// feeds the others. Its calls need the lock of `Writes`.
class WorkHash {
 public:
  /// Where a tensor belongs.
  struct Role {
    const std::string& weight;
    std::string_view key;   ///< Empty for the weight itself.
    const void* optimizer;  ///< Two may have state under one key.
    bool is_replicated;
  };

  /// Takes in what has been done to the tensor in this role since the last call.
  const History& follow(Writes& writes, const at::Tensor& tensor, const Role& role) {
    History& history = writes.histories.of(Histories::storage_of(tensor));
    history.is_state = true;
    history.is_private = !role.is_replicated;
    if (history.name.empty()) {
      const bool is_whole = tensor.nbytes() == tensor.storage().nbytes();
      history.name = fmt::format("{}{}{}{}", is_whole ? "" : "the buffer of ", role.weight,
                                 role.key.empty() ? "" : ":", role.key);
      history.name_hash = detail::hash_text(history.name);
    }

    // The version tells of compiled kernels and of other libraries' ops, which no hook sees.
    const std::uint64_t key = detail::hash_text(role.key);
    const std::uint64_t version =
        tensor.is_inference() || history.is_private ? 0 : tensor._version();
    const Slot now{key, role.optimizer, detail::mix(history.id, tensor.storage_offset()),
                   history.sum + (detail::mix(key) | 1) * version};
    auto slot = std::ranges::find_if(slots_, [&](const Slot& each) {
      return each.key == key && each.optimizer == role.optimizer;
    });
    if (slot == slots_.end()) {
      // An optimizer that has loaded its state, or been made anew, may have any.
      const bool is_again = std::ranges::count(slots_, key, &Slot::key) != 0;
      if (slots_.size() == kMaxSlots) slots_.erase(slots_.begin() + 1);
      slot = slots_.insert(slots_.end(), {key, role.optimizer, is_again ? 0 : now.place, 0});
    }
    if (slot->place != now.place) {
      sum_ += writes.salt();
      writes.acts.note({detail::hash_text("replaced"), history.name_hash},
                       [&] { return "gave new memory to " + history.name; });
    }
    sum_ += (key | 1) * (now.sum - slot->sum);
    *slot = now;
    ++writes.touched;
    return history;
  }

  /// For `Label::work`. `numbers` is a hash of the state that is not in tensors.
  [[nodiscard]] std::uint32_t label(std::uint64_t numbers) const noexcept {
    return label_of(sum_ + numbers);
  }

  /// The same for a tensor that a collective has delivered, so that nothing before that matters.
  /// Equal writes after two deliveries must not look like none after the second.
  static std::uint32_t label_since_delivery(const History& history) noexcept {
    return label_of(history.since_settled() * (detail::mix(history.received_in) | 1));
  }

  /// It keeps sums linear, so that the offset between two ranks stays as it is under equal work.
  static std::uint32_t label_of(std::uint64_t sum) noexcept {
    return static_cast<std::uint32_t>(sum * (detail::kWorkTraits + 1)) | detail::kWorkIsSeen;
  }

 private:
  static constexpr std::size_t kMaxSlots = 64;

  struct Slot {
    std::uint64_t key;
    const void* optimizer;
    std::uint64_t place;
    std::uint64_t sum;
  };

  c10::SmallVector<Slot, 4> slots_;
  std::uint64_t sum_ = 0;
};

}  // namespace sdcwatch::pytorch
