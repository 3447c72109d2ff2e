#pragma once

#include <concepts>
#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::detail {

/// A user's operation: it takes these arguments, and perhaps a stream after them.
template <class Callable, class... Arguments>
concept Launches =
    std::invocable<Callable, Arguments...> || std::invocable<Callable, Arguments..., Stream>;

/// Runs a user's callable again. `Callable` is a reference, except in the copy for a graph.
template <class Callable, class Apply>
class CallableRerun final : public Rerun {
 public:
  CallableRerun(Callable callable, Apply apply)
      : callable_(std::forward<Callable>(callable)), apply_(apply) {}

  void run(Addresses& addresses, [[maybe_unused]] Stream stream) override {
    if constexpr (kTakesStream) {
      apply_(callable_, addresses, stream);
    } else {
      apply_(callable_, addresses);
    }
  }

  [[nodiscard]] std::shared_ptr<Rerun> detach(OpCall& /*call*/) override {
    using Copy = std::decay_t<Callable>;
    if constexpr (kTakesStream && std::copy_constructible<Copy>)
      return std::make_shared<CallableRerun<Copy, Apply>>(callable_, apply_);
    return nullptr;
  }

 private:
  static constexpr bool kTakesStream = !std::invocable<Apply&, Callable&, Addresses&>;

  Callable callable_;
  Apply apply_;
};

}  // namespace sdcwatch::detail
