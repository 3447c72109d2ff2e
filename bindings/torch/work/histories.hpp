#pragma once

#include <ATen/core/Tensor.h>

#include <sdcwatch/detail/bits.hpp>
#include <unordered_map>

namespace sdcwatch::pytorch {

/// What the program has done to one storage. Views and `.data` share their tensor's.
struct History {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< It keeps the address from being reused.
  std::uint64_t id;
  std::uint64_t sum = 0;          ///< Of a hash for each write.
  std::uint64_t settled = 0;      ///< `sum` when it was last received, or used by an update.
  std::uint64_t received_in = 0;  ///< The step of that.
  /// Its content came from a collective, and no optimizer has updated it since.
  bool is_received = false;
  bool is_state = false;          ///< It is a weight, a master copy, or an optimizer's state.
  bool is_weight = false;         ///< An optimizer updates it.
  bool is_private = false;        ///< State that ranks may update differently by design.
  bool had_own_gradient = false;  ///< An update has used a gradient that was not reduced.
  /// The all-reduce's group that its content comes from, or for a weight, its gradient.
  const std::string* reduced_in = nullptr;
  /// The first ops that wrote it since `settled`, each with a hash of its constants.
  c10::SmallVector<std::pair<const std::string*, std::uint64_t>, 2> ops{};
  std::string name{};  ///< Empty unless it belongs to a replica.
  std::uint64_t name_hash = 0;

  [[nodiscard]] std::uint64_t since_settled() const noexcept { return sum - settled; }

  void settle() noexcept {
    settled = sum;
    ops.clear();
  }

  void note_op(const std::string& op, std::uint64_t constants) {
    constexpr std::size_t kMaxOps = 4;
    const std::pair each(&op, constants);
    if (ops.size() < kMaxOps && std::ranges::count(ops, each) == 0) ops.push_back(each);
  }
};

/// The histories of the storages that hold state, or what a collective has delivered.
class Histories {
 public:
  static constexpr std::uint8_t kKnown = 1;
  static constexpr std::uint8_t kReceived = 2;

  static c10::StorageImpl* storage_of(const at::Tensor& tensor) noexcept {
    return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  }

  /// `kKnown` and `kReceived`, where they may hold for the tensor. Alone of these calls, it needs
  /// no lock, so that nearly all of a job's ops take none.
  [[nodiscard]] std::uint8_t hints(const at::Tensor& tensor) const noexcept {
    return hints_[place_of(storage_of(tensor))].load(std::memory_order_relaxed);
  }

  [[nodiscard]] History* find(const c10::StorageImpl* storage) noexcept {
    const auto found = all_.find(storage);
    return found != all_.end() ? &found->second : nullptr;
  }
  [[nodiscard]] History* find(const at::Tensor& tensor) noexcept {
    return find(storage_of(tensor));
  }

  History& of(c10::StorageImpl* storage) {
    if (History* known = find(storage)) return *known;
    const c10::weak_intrusive_ptr weak(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    hints_[place_of(storage)] |= kKnown;
    ++sharers_[place_of(storage)];
    return all_.emplace(storage, History{weak, ++count_}).first->second;
  }

  void mark_received(History& history) noexcept {
    history.is_received = true;
    hints_[place_of(history.storage._unsafe_get_target())] |= kReceived;
  }

  /// Forgets the storages that are gone, or else all.
  void purge(bool all = false) {
    std::erase_if(all_, [&](const auto& each) {
      if (!all && !each.second.storage.expired()) return false;
      const std::size_t place = place_of(each.first);
      if (--sharers_[place] == 0) hints_[place] = 0;
      return true;
    });
  }

 private:
  static constexpr int kPlaceBits = 16;

  static std::size_t place_of(const c10::StorageImpl* storage) noexcept {
    return (reinterpret_cast<std::uintptr_t>(storage) * 0x9e3779b97f4a7c15) >> (64 - kPlaceBits);
  }

  std::unordered_map<const c10::StorageImpl*, History> all_;
  std::array<std::atomic<std::uint8_t>, std::size_t{1} << kPlaceBits> hints_{};
  std::array<std::uint16_t, std::size_t{1} << kPlaceBits> sharers_{};  ///< Of each hint.
  std::uint64_t count_ = 0;
};

}  // namespace sdcwatch::pytorch
