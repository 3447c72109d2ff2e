#pragma once

// Compares the two forward passes of activation checkpointing. They are paired by the digest of the
// layer's input, so microbatches may come back in any order, and a changed input proves nothing.

#include <sdcwatch/monitor/detail/drain/check_log.hpp>
#include <sdcwatch/monitor/detail/record/name_table.hpp>
#include <set>

namespace sdcwatch::detail {

/// In the `peer` of a record of kind kTwin. Its `sequence` numbers the run of the layer.
enum ForwardPart : std::uint32_t { kFirstInput, kFirstOutput, kSecondInput, kSecondOutput };

class ForwardComparator {
 public:
  ForwardComparator(const NameTable& catalog, CheckLog& trials)
      : catalog_(catalog), trials_(trials) {}

  void add(const Record& record) {
    const Label& label = record.label;
    const Totals& totals = record.result.totals;
    if (label.peer == kFirstInput || label.peer == kSecondInput) {
      if (inputs_.size() == kMaxKept) return distrust(label.step);
      inputs_[label.sequence] = mix(label.site, totals.count, totals.digest);
      effort_.seen += label.peer == kSecondInput ? 1 : 0;
      return;
    }
    const auto input = inputs_.extract(label.sequence);
    if (!input) return;
    // Outputs of another size come from another place in the layer.
    const std::uint64_t key = mix(input.mapped(), totals.count, label.order);
    if (label.peer == kSecondOutput) return compare(key, label, totals.digest);
    if (firsts_.size() == kMaxKept) return distrust(label.step);
    firsts_.emplace(key, totals.digest);
  }

  /// Up to that step, a second pass may lack its own first one, and meet another of the same input.
  void distrust(std::uint64_t step) noexcept { trusted_from_ = std::max(trusted_from_, step + 1); }

  /// The weights change now, so what is left has no twin.
  void end_step(std::uint64_t step) {
    inputs_.clear();
    firsts_.clear();
    if (effort_.seen == 0) return;
    effort_.step = step;
    effort_.picked = effort_.seen;
    trials_.add(std::exchange(effort_, {.checkpointing = true}));
  }

 private:
  static constexpr std::size_t kMaxKept = 1 << 16;

  /// One input may have been run several times, with other masks or other dropout.
  void compare(std::uint64_t key, const Label& label, std::uint64_t digest) {
    const auto [begin, end] = firsts_.equal_range(key);
    if (begin == end) return;
    CheckEntry trial{.step = label.step, .method = CheckMethod::kCheckpoint};
    std::string name = catalog_.name(label.site);
    trial.signature = hash_text(name);
    trial.op_key = hash_text("activation checkpointing");
    if (std::none_of(begin, end, [&](const auto& first) { return first.second == digest; })) {
      if (label.step < trusted_from_) return;
      trial.outcome = CheckOutcome::kUnconfirmed;
      trial.reached_job = true;
      trial.site = std::move(name);
    }
    // In a layer that never agrees, no fault could show.
    if (trial.outcome == CheckOutcome::kAgreed) steady_.insert(label.site);
    effort_.checked += steady_.count(label.site);
    trials_.add(std::move(trial));
  }

  const NameTable& catalog_;
  CheckLog& trials_;
  std::unordered_map<std::uint64_t, std::uint64_t> inputs_;
  std::unordered_multimap<std::uint64_t, std::uint64_t> firsts_;
  std::set<std::uint32_t> steady_;
  std::uint64_t trusted_from_ = 0;
  VerifyStats effort_{.checkpointing = true};
};

}  // namespace sdcwatch::detail
