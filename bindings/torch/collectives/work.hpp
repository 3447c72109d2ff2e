#pragma once

#include <c10/core/StreamGuard.h>

#include <functional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "collective_call.hpp"

namespace sdcwatch::pytorch {

/// Stands in for a backend's Work, and has the outputs scanned just before the job may touch them.
/// It waits for nothing that the job did not ask to wait for.
class WatchedWork final : public c10d::Work {
 public:
  using Future = c10::intrusive_ptr<c10::ivalue::Future>;

  /// `on_source` hears the sender of a message that could have come from any.
  WatchedWork(c10::intrusive_ptr<c10d::Work> inner, Calls calls,
              std::function<void(int)> on_source = {})
      : Work(-1, inner->retrieveOpType()),
        inner_(std::move(inner)),
        calls_(std::move(calls)),
        on_source_(std::move(on_source)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& call : calls_) {
      if (call->await()) break;
    }
    const bool finished = forward([&] { return inner_->wait(timeout); });
    if (finished) finish();
    return finished;
  }

  void synchronize() override {
    forward([&] { inner_->synchronize(); });
    give_up();  // On the CPU it returns at once.
  }

  void blockCurrentStream() override {
    inner_->blockCurrentStream();
    give_up();
  }

  void abort() override {
    for (const auto& call : calls_) call->interrupt();
    inner_->abort();
  }

  /// A job that sees the work done may use its outputs without waiting. Failed work is done too,
  /// and not every backend can say which it is.
  bool isCompleted() override {
    const bool completed = inner_->isCompleted();
    if (completed) give_up();
    return completed;
  }

  /// Consumers wait for the child future, and so for the scans, which on a GPU run on a side
  /// stream.
  Future getFuture() override {
    Future parent = inner_->getFuture();
    const auto is_in_graph = [](const auto& call) { return call->is_in_graph(); };
    // A future that names no device puts no stream behind its collective. With one queue to the
    // GPU, a scan that waits for it would hold up the job's next kernels.
    if (!parent || calls_.empty() ||
        (std::ranges::any_of(calls_, is_in_graph) && !parent->completed()) ||
        (calls_[0]->is_on_gpu() && (parent->devices().empty() || detail::has_one_queue()))) {
      give_up();
      return parent;
    }
    if (!parent->devices().empty() && parent->completed()) return after_side_scans(parent);
    const auto scan = [calls = calls_](c10::ivalue::Future& done) {
      for (const auto& call : calls)
        done.hasError() ? call->interrupt() : call->finish_in_background();
      return done.value();
    };
    return parent->then(scan, parent->elementType());
  }

  Future getFutureResult() override { return inner_->getFutureResult(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  float getDuration() const override { return inner_->getDuration(); }
  std::uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }
#if SDCWATCH_WORK_HAS_TIMEOUT
  std::chrono::milliseconds getTimeout() const override { return inner_->getTimeout(); }
#endif
#if SDCWATCH_WORK_HAS_FUTURE_RESULT
  bool hasFutureResult() const override { return inner_->hasFutureResult(); }
#endif

 private:
  /// Calls `wait`, which waits on the inner Work. A backend would take its own Work off torch's
  /// list of those in flight, but this wrapper is on that list instead.
  template <class Wait>
  std::invoke_result_t<Wait> forward(Wait&& wait) {
    if (c10d::allow_inflight_collective_as_graph_input())
      c10d::unregister_work(c10::intrusive_ptr<Work>::unsafe_reclaim_from_nonowning(this));
    try {
      return wait();
    } catch (...) {
      for (const auto& call : calls_) call->interrupt();
      throw;
    }
  }

  void finish() {
    if (on_source_ && !source_told_.exchange(true)) on_source_(inner_->sourceRank());
    for (const auto& call : calls_) call->finish();
  }

  /// A future that follows the scans in the side stream. NCCL's own future is complete from the
  /// start, and waiting for it only orders the current stream.
  Future after_side_scans(const Future& parent) {
    const std::optional<c10::Stream> side = calls_[0]->side_stream();
    if (!side || parent->hasError() ||
        (calls_[0]->is_in_graph() &&
         !(calls_[0]->is_capturing_still() && SideStream::join_capture(*side)))) {
      give_up();
      return parent;
    }
    const c10::StreamGuard guard(*side);
    parent->wait();
    for (const auto& call : calls_) call->finish_in_background();
    Future child = parent->createInstance(parent->elementType());
    child->markCompleted(parent->value());
    return child;
  }

  /// Leaves the outputs unscanned.
  void give_up() noexcept {
    for (const auto& call : calls_) call->abandon();
  }

  const c10::intrusive_ptr<c10d::Work> inner_;
  const Calls calls_;
  const std::function<void(int)> on_source_;
  std::atomic<bool> source_told_ = false;
};

}  // namespace sdcwatch::pytorch
