#pragma once

// Note [The life of a check]
//
// The host queues a check and goes on. It learns the result later, from the ring, when the job has
// overwritten the operands. So on a mismatch the device itself copies them to the snapshot buffer,
// and the host confirms the mismatch afterwards, by running both sides five times more on the copy.
//
//                     agrees, or the mismatch found the snapshot buffer taken or too small
//     kQueued ───────────────────────────────────────────────────────────────────┐
//        │ a mismatch, with its operands saved                                   │
//        ▼                   no rerun can be made                                ▼
//     kMismatched ─────────────────────────────────────────────────────────► kClassified
//        │ the reruns are queued                                                 ▲
//        ▼                   their result arrives, or is lost                    │
//     kConfirming ───────────────────────────────────────────────────────────────┤
//                            its result arrives                                  │
//     kQueuedWithReruns ─────────────────────────────────────────────────────────┘
//
// `CheckTracker` makes every transition, and `classify` names the outcome. One check at a time is
// kMismatched or kConfirming, since it holds the snapshot buffer. A mismatch that ends unconfirmed
// opens a `RetryWindow`, whose checks start as kQueuedWithReruns and need no snapshot. A queued
// check whose result the ring drops is forgotten. A classified check goes to the `CheckLog`, and
// from there on Note [When a mismatch is a proof] applies.

#include <sdcwatch/verify/detail/op/op_profile.hpp>

namespace sdcwatch::detail {

/// One check of one call, from the time that it is queued until it is logged.
struct OpCheck {
  enum class State : std::uint8_t {
    kQueued,
    kQueuedWithReruns,
    kMismatched,
    kConfirming,
    kClassified,
  };

  CheckEntry entry;  ///< What will be logged. It is filled in along the way.
  OpCall call;
  std::uint64_t signature;  ///< Of the call. The entry's also tells which results are loose.
  std::shared_ptr<OpProfile> profile;
  std::shared_ptr<Rerun> rerun{};  ///< From `Rerun::keep`, and so it may be null.
  State state = State::kQueued;
  // See Note [A rule for each result].
  OperandSet loose = 0;      ///< The results that are held to a tolerance.
  bool measures = false;     ///< The device also says which of the others differ, and how far.
  OperandSet differing = 0;  ///< Those others.
  bool may_take_other_kernel = false;  ///< Than the replay did. See `OpProfile::has_repeated`.
  // See Note [Twins].
  std::optional<std::uint64_t> twin_number{};  ///< The call's, if it has digests for its twins.
  bool has_second_run = true;
};

}  // namespace sdcwatch::detail
