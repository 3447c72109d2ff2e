#pragma once

#include <sdcwatch/evidence/stamp.hpp>
#include <sdcwatch/monitor/detail/observe/replica_sums.hpp>
#include <sdcwatch/monitor/detail/record/tensor_recorder.hpp>

namespace sdcwatch::detail {

/// Records what a rank saves and loads, and its weights at those times. See Note [Lineage].
/// Thread-safe. Its calls throw, so hooks make them inside `Recorder::guarded`.
class LineageRecorder {
 public:
  LineageRecorder(SharedState& shared, TensorRecorder& tensors) noexcept
      : shared_(shared), tensors_(tensors) {}

  /// An entry for the present step, to be filled by the next two functions and then posted.
  [[nodiscard]] WeightsEntry weights(Occasion occasion) const {
    return {shared_.step, occasion, tensors_.order() != 0};
  }

  static void add_model(WeightsEntry& entry, std::span<const Summary> weights) {
    if (weights.empty() || entry.fingerprints.size() == WeightsEntry::kMaxModels) return;
    std::uint64_t& fingerprint = entry.fingerprints.emplace_back();
    for (const Summary& tensor : weights) {
      add_tensor(fingerprint, tensor.count(), tensor.digest());
      if (tensor.has(Parts::kMoments)) entry.non_finite += tensor.nan_count() + tensor.inf_count();
    }
  }

  /// `group` is the index of the ranks that hold copies of the tensor.
  void add_replica(WeightsEntry& entry, std::uint16_t group, bool is_derived,
                   const Summary& tensor) const {
    const GroupEntry copies = shared_.names.group(group);
    if (copies.size == 1) return;
    auto found = std::ranges::find_if(entry.replicas, [&](const ReplicaDigest& each) {
      return each.group == copies.id && each.is_derived == is_derived;
    });
    if (found == entry.replicas.end()) {
      if (entry.replicas.size() == WeightsEntry::kMaxGroups)
        throw Error(
            fmt::format("a save compares replicas in up to {} groups", WeightsEntry::kMaxGroups));
      found = entry.replicas.insert(found, {copies.id, copies.size, is_derived});
    }
    ++found->tensors;
    add_tensor(found->digest, tensor.count(), tensor.digest());
  }

  void post(WeightsEntry entry) { post_entry(std::move(entry)); }

  void post(CheckpointEntry entry) {
    if (std::max(entry.path.size(), entry.from.size()) > kMaxPathBytes)
      throw Error(
          fmt::format("a checkpoint whose path has over {} bytes is not listed", kMaxPathBytes));
    post_entry(std::move(entry));
  }

  /// Records all of a job's state, which the ranks of `copies` hold alike.
  void post(Occasion occasion, std::span<const Summary> state, Group copies) {
    WeightsEntry entry = weights(occasion);
    add_model(entry, state);
    for (const Summary& tensor : state) {
      if (!tensor.has(Parts::kDigest)) throw ConfigError("a summary of weights must have a digest");
      add_replica(entry, tensors_.index_of(copies), false, tensor);
    }
    post(std::move(entry));
  }

  /// Records that a whole checkpoint, which may have a URL, was saved or loaded.
  void post(Saving state, const std::filesystem::path& where) {
    const std::string path = full_path_of(where);
    CheckpointEntry entry{.step = shared_.step, .path = path, .extent = Extent::kEntryPoint};
    if (state == Saving::kFinished) post(entry);  // The judge counts that each save has begun.
    entry.state = state;
    if (!is_url(path)) entry.stamp = stamp_of(path);
    post(std::move(entry));
  }

 private:
  void post_entry(LineageEntry entry) {
    if (!shared_.drain.post(std::move(entry))) throw Error("the evidence disk does not answer");
  }

  SharedState& shared_;
  TensorRecorder& tensors_;
};

}  // namespace sdcwatch::detail
