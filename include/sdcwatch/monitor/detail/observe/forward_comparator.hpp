#pragma once

#include <sdcwatch/monitor/detail/drain/observer.hpp>
#include <set>

namespace sdcwatch::detail {

/// Which tensor a record of kind kForwardDigest is, in its `peer`.
enum ForwardPart : std::uint32_t { kFirstInput, kFirstOutput, kSecondInput, kSecondOutput };

/// Compares the two forward passes that activation checkpointing makes of a layer, by the digests
/// of their outputs. Passes are paired by the digest of the layer's input, so microbatches may come
/// back in any order, and a changed input proves nothing.
///
/// The passes seldom run just the same ops: the first may fill autocast's cache, or gather weights.
/// So they count as equal work if the hashes of their ops differ as they have where the outputs
/// agreed.
class ForwardComparator final : public Observer {
 public:
  using Observer::Observer;

  void observe(const Record& record) override {
    const Label& label = record.label;
    if (label.kind != Kind::kForwardDigest) return;
    if (inputs_.size() == kMaxKept || first_outputs_.size() == kMaxKept)
      return shared_.trusted_from.distrust_forward_digests(label.step);
    const Totals& totals = record.result.totals;
    if (label.peer == kFirstInput || label.peer == kSecondInput) {
      inputs_[label.sequence] = mix(label.site, totals.count, totals.digest);
      stats_.seen += label.peer == kSecondInput ? 1 : 0;
      return;
    }
    const auto input = inputs_.extract(label.sequence);
    if (!input) return;
    // An output of another size, or from another place in the layer, is not comparable.
    const std::uint64_t key = mix(input.mapped(), totals.count, label.order);
    if (label.peer == kSecondOutput) return compare(key, label, totals.digest);
    first_outputs_.emplace(key, FirstPass{totals.digest, label.work});
  }

  /// The weights change now, so the first passes that are left will never be repeated.
  void end_step(const Record& mark) override {
    inputs_.clear();
    first_outputs_.clear();
    if (stats_.seen == 0) return;
    stats_.step = mark.label.step;
    stats_.picked = stats_.seen;
    shared_.check_log.add(std::exchange(stats_, {.checkpointing = true}));
  }

 private:
  static constexpr std::size_t kMaxKept = 1 << 16;

  struct FirstPass {
    std::uint64_t digest;
    std::uint32_t work;
  };

  /// A second pass may match any first pass of its input, which may have run several times with
  /// other masks or other dropout.
  void compare(std::uint64_t key, const Label& label, std::uint64_t digest) {
    const auto [begin, end] = first_outputs_.equal_range(key);
    if (begin == end) return;
    std::string name = shared_.names.name(label.site);
    CheckEntry check{.step = label.step,
                     .signature = hash_text(name),
                     .op_key = hash_text("activation checkpointing"),
                     .method = CheckMethod::kCheckpoint};
    const auto difference = [&](const auto& first) {
      return std::pair(label.site, label.work - first.second.work);
    };
    const auto is_equal_work = [&](const auto& first) {
      return label.work == first.second.work || harmless_.contains(difference(first));
    };
    const auto same =
        std::find_if(begin, end, [&](const auto& first) { return first.second.digest == digest; });
    if (same == end) {
      if (label.step < shared_.trusted_from.forward_digests) return;
      check.outcome = CheckOutcome::kUnconfirmed;
      check.reached_job = true;
      check.site = std::move(name);
      check.is_other_work =
          has_agreed_.contains(label.site) && std::none_of(begin, end, is_equal_work);
    } else {
      if (harmless_.size() < kMaxKept) harmless_.insert(difference(*same));
      has_agreed_.insert(label.site);
    }
    stats_.checked +=
        has_agreed_.count(label.site);  // In a layer that never agrees, no fault shows.
    shared_.check_log.add(std::move(check));
  }

  std::unordered_map<std::uint64_t, std::uint64_t> inputs_;  ///< By the run of the layer.
  std::unordered_multimap<std::uint64_t, FirstPass> first_outputs_;
  std::set<std::uint32_t> has_agreed_;
  std::set<std::pair<std::uint32_t, std::uint32_t>>
      harmless_;  ///< Layers, and differences of work.
  VerifyStats stats_{.checkpointing = true};
};

}  // namespace sdcwatch::detail
