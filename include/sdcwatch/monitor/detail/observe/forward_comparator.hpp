#pragma once

#include <sdcwatch/monitor/detail/drain/observer.hpp>
#include <set>

namespace sdcwatch::detail {

/// Which tensor a record of kind kForwardDigest is, in its `peer`.
enum ForwardPart : std::uint32_t { kFirstInput, kFirstOutput, kSecondInput, kSecondOutput };

/// Compares the two forward passes that activation checkpointing makes of a layer, by the digests
/// of their outputs. Passes are paired by the digest of the layer's input, so microbatches may come
/// back in any order, and a changed input proves nothing.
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
    first_outputs_.emplace(key, totals.digest);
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
    if (std::none_of(begin, end, [&](const auto& first) { return first.second == digest; })) {
      if (label.step < shared_.trusted_from.forward_digests) return;
      check.outcome = CheckOutcome::kUnconfirmed;
      check.reached_job = true;
      check.site = std::move(name);
    } else {
      has_agreed_.insert(label.site);
    }
    stats_.checked +=
        has_agreed_.count(label.site);  // In a layer that never agrees, no fault shows.
    shared_.check_log.add(std::move(check));
  }

  std::unordered_map<std::uint64_t, std::uint64_t> inputs_;  ///< By the run of the layer.
  std::unordered_multimap<std::uint64_t, std::uint64_t> first_outputs_;
  std::set<std::uint32_t> has_agreed_;
  VerifyStats stats_{.checkpointing = true};
};

}  // namespace sdcwatch::detail
