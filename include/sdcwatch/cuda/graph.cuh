#pragma once

#include <sdcwatch/cuda/verifier.cuh>
#include <sdcwatch/verify/detail/graphs/graph_verifier.hpp>

namespace sdcwatch::cuda {

/// A CUDA graph whose replays are verified. It stands in for the capture, the instantiation and the
/// launches. docs/cpp.md is the manual. One thread may use it at a time, and it may outlive its
/// verifier.
class Graph {
 public:
  /// Captures what `work()` queues in `stream`, which is a stream of the monitor's GPU. Throws
  /// `Error` if CUDA fails, and what `work` throws.
  template <std::invocable Work>
  Graph(Verifier& verifier, cudaStream_t stream, Work&& work,
        cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal)
      : verifier_(verifier.verifier_) {
    const std::uint64_t steps_before = verifier_->recorder().captured_steps();
    detail::checked("begin a capture", [&] { return cudaStreamBeginCapture(stream, mode); });
    cudaGraph_t graph = nullptr;
    try {
      checks_ = std::make_unique<detail::GraphVerifier>(verifier_, stream);
      work();
    } catch (...) {
      if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    detail::checked("end a capture", [&] { return cudaStreamEndCapture(stream, &graph); });
    const detail::OwnedGraph captured(graph);
    own_ = detail::instantiate(graph);
    checks_->end_capture();
    steps_ = verifier_->recorder().captured_steps() - steps_before;
  }

  /// Queues one replay, and its checks. If `Monitor::step` was captured, this ends the step for the
  /// host too, so `should_stop` and `on_proof` work. Throws `Error` if the launch fails.
  void launch(cudaStream_t stream) {
    checks_->replay(stream, [&](void* variant) {
      detail::checked("launch a graph", [&] {
        return cudaGraphLaunch(
            variant != nullptr ? static_cast<cudaGraphExec_t>(variant) : own_.get(), stream);
      });
    });
    detail::Recorder& recorder = verifier_->recorder();
    for (std::uint64_t step = 0; step < steps_; ++step)
      recorder.guarded([&] { recorder.end_replayed_step(stream); });
  }

 private:
  std::shared_ptr<detail::OpVerifier> verifier_;
  std::unique_ptr<detail::GraphVerifier> checks_;
  detail::OwnedExecutable own_;
  std::uint64_t steps_ = 0;
};

}  // namespace sdcwatch::cuda
