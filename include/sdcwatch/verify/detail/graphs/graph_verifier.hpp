#pragma once

#include <sdcwatch/verify/detail/graphs/checked_graph.hpp>
#include <sdcwatch/verify/detail/op_verifier.hpp>

namespace sdcwatch::detail {

/// Follows one CUDA graph from its capture on, and has the operations of its replays verified. See
/// Note [Checks in a graph]. What goes wrong costs the graph its checks, and never a replay.
///
/// Like an executable graph, it keeps NCCL from destroying the communicators that were captured.
/// One thread may use it at a time.
class GraphVerifier {
 public:
  /// Call it once the capture has begun in `stream`.
  GraphVerifier(std::shared_ptr<OpVerifier> verifier, Stream stream)
      : verifier_(std::move(verifier)) {
    verifier_->recorder().guarded([&] {
      if (const auto point = driver().point_of(stream)) {
        verifier_->captures_.follow(*point);
        capture_ = point->id;
      }
    });
  }
  GraphVerifier(const GraphVerifier&) = delete;
  GraphVerifier& operator=(const GraphVerifier&) = delete;
  ~GraphVerifier() {
    if (capture_) verifier_->captures_.take(*capture_);
  }

  /// Call it when the graph has all its nodes, and before it is destroyed.
  void end_capture() noexcept {
    verifier_->recorder().guarded([&] {
      if (!capture_) return;
      auto [graph, is_followed, sites] = verifier_->captures_.take(*std::exchange(capture_, {}));
      std::unique_ptr<GraphEditor> editor;
      or_warn([&] { editor = driver().copy(graph); });
      graph_ = std::make_unique<CheckedGraph>(std::move(sites), std::move(editor),
                                              verifier_->shared_.budget.model());
      verifier_->unreached().note_graph();
      verifier_->sampler()->meter_next_step();
    });
  }

  /// Only the job's own graph is launched from now on, as it must be once the job may have edited
  /// that.
  void give_up() noexcept {
    verifier_->recorder().guarded([&] {
      if (graph_) graph_->give_up();
    });
  }

  /// Replays the graph in `stream`. `launch(void*)` is called once, with the executable graph to
  /// launch, or null for the job's own. Its exceptions pass through.
  template <class Launch>
  void replay(Stream stream, Launch&& launch) {
    OpVerifier& verifier = *verifier_;
    if (!graph_ || !verifier.is_active()) return launch(nullptr);
    const OpVerifier::TryLock lock(verifier.is_busy_);
    std::vector<CheckedGraph::Tap*> due;
    bool may_check = false;
    own_work([&] {
      graph_->count(*verifier.sampler_);
      may_check = lock && verifier.has_arena_ && takes_taps(stream);
      if (may_check) due = graph_->take_due(*verifier.sampler_, verifier.tap_allocations_);
    });
    launch(due.empty() ? nullptr : graph_->executable());
    if (!may_check) return;
    own_work([&] {
      CheckQueue& queue = verifier.tracker_.queue;
      const std::uint64_t queued = queue.queued();
      for (const CheckedGraph::Tap* tap : due) check(*tap, stream);
      // The replay writes its taps even if all their checks are skipped.
      if (!due.empty() && queue.queued() == queued) queue.fence(stream);
      if (!graph_->is_turn_over()) return;
      graph_->begin_turn(verifier.executor(),
                         driver().tap_memory(verifier.shared_.config.verify_bytes),
                         verifier.tap_allocations_, stream);
    });
  }

 private:
  /// A site's rerun, as one that a mismatch can keep.
  struct KeptRerun final : Rerun {
    explicit KeptRerun(std::shared_ptr<Rerun> of_site) noexcept : inner(std::move(of_site)) {}
    void run(Addresses& addresses, Stream stream) override { inner->run(addresses, stream); }
    void release() noexcept override { inner->release(); }
    [[nodiscard]] std::shared_ptr<Rerun> keep() const override { return inner; }
    [[nodiscard]] std::shared_ptr<Rerun> detach(OpCall& /*call*/) override { return inner; }
    [[nodiscard]] std::string arguments() const override { return inner->arguments(); }

    std::shared_ptr<Rerun> inner;
  };

  [[nodiscard]] GraphDriver& driver() const {
    GraphDriver* graphs = verifier_->executor().graphs();
    if (graphs == nullptr) throw Error("a CUDA graph is captured, but no GPU is watched");
    return *graphs;
  }

  template <class Work>
  bool or_warn(Work&& work) {
    try {
      work();
      return true;
    } catch (const Error& error) {
      if (!std::exchange(verifier_->has_warned_of_graph_, true)) {
        warn(fmt::format("rank {}: a CUDA graph is not verified: {}",
                         verifier_->shared_.identity.rank, error.what()));
      }
      return false;
    }
  }

  template <class Work>
  void own_work(Work&& work) noexcept {
    const ReentryGuard reentry;
    const Stopwatch timed(verifier_->shared_.account(CostPart::kVerifying));
    verifier_->recorder().guarded([&] {
      if (!or_warn([&] { verifier_->executor().on_own_device(work); })) graph_->give_up();
    });
  }

  /// Whether the taps' memory is free for this stream: the checks of another may still read it.
  bool takes_taps(Stream stream) {
    OpVerifier& verifier = *verifier_;
    if (verifier.executor().is_capturing_graph(stream)) return false;
    verifier.tracker_.collect();
    CheckQueue& queue = verifier.tracker_.queue;
    if (!queue.has_room()) queue.resynchronise(stream);
    const std::uint64_t id = verifier.executor().stream_id(stream);
    if (!queue.has_room() || (id != verifier.tap_stream_ && queue.is_busy(verifier.tap_stream_)))
      return false;
    verifier.tap_stream_ = id;
    return true;
  }

  void check(const CheckedGraph::Tap& tap, Stream stream) {
    OpCall call = *tap.site().call;
    call.stream = stream;
    for (std::size_t i = 0; i < call.count; ++i) call.slots[i].matrix.data = tap.copy.buffers[i];
    KeptRerun rerun(tap.site().rerun);
    ++verifier_->picked_;
    const Obstacle obstacle =
        verifier_->verify(tap.pick(), call, rerun, [] { return true; }, true, &tap.copy);
    rerun.release();
    if (obstacle != Obstacle::kNone && obstacle != Obstacle::kMemory) graph_->bar(tap, obstacle);
  }

  const std::shared_ptr<OpVerifier> verifier_;
  std::optional<std::uint64_t> capture_;  ///< Its id, while it is under way.
  std::unique_ptr<CheckedGraph> graph_;
};

}  // namespace sdcwatch::detail
