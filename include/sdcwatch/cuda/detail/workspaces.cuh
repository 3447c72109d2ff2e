#pragma once

// A pool of scratch memory for scan launches. Launches that may run at the same time never share a
// workspace.

#include <atomic>
#include <mutex>
#include <sdcwatch/cuda/detail/runtime.cuh>
#include <sdcwatch/kernels/launch.cuh>
#include <vector>

namespace sdcwatch::detail {

/// Whether a stream is being captured into a CUDA graph, and into which.
struct GraphCapture {
  bool active = false;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;

  explicit GraphCapture(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    checked("query the stream",
            [&] { return cudaStreamGetCaptureInfo(stream, &status, &id, &graph); });
    active = status != cudaStreamCaptureStatusNone;
  }
};

/// Assigns workspaces to streams. Thread-safe.
///
/// A stream holds its workspace while it has launches in flight. A stream under capture holds one
/// until the graph is destroyed, because the graph may later run beside anything.
class Workspaces {
 public:
  static constexpr std::uint32_t kCount = 128;
  static constexpr std::uint32_t kForGraphs = 96;  ///< The most that graphs may hold.

  Workspaces(const SetUp& set_up, std::uint32_t max_blocks)
      : max_blocks_(max_blocks),
        partials_(set_up.array<ScanResult>(std::size_t{2} * max_blocks * kCount)),
        counters_(set_up.array<std::uint32_t>(std::size_t{max_blocks + 1} * kCount)),
        launches_(set_up.array<std::uint64_t>(kCount)),
        began_ns_(set_up.array<std::uint64_t>(kCount)),
        launches_on_host_(kCount) {}

  /// Calls `launch(Workspace)` with the stream's workspace. Throws `Error` if none is free. No lock
  /// is held during the call, since a launch blocks when the GPU's queue is full.
  template <class Launch>
  void lend(cudaStream_t stream, const GraphCapture& capture, Launch&& launch) {
    const std::uint32_t index =
        capture.active ? lend_to_graph(stream, capture) : lend_to_stream(stream);
    std::uint32_t* counters = counters_.get() + std::size_t{max_blocks_ + 1} * index;
    try {
      launch(Workspace{partials_.get() + std::size_t{2} * max_blocks_ * index, counters + 1,
                       counters, launches_.get() + index, launches_on_host_.on_device() + index,
                       began_ns_.get() + index});
    } catch (const Error&) {
      if (!capture.active) --loans_[index].launches;
      throw;
    }
  }

  /// How many launches are in flight, not counting those of graphs.
  [[nodiscard]] std::uint64_t unfinished() const noexcept {
    std::uint64_t total = 0;
    for (std::uint32_t index = 0; index < kCount; ++index) total += unfinished(index);
    return total;
  }

 private:
  /// Who holds one workspace.
  struct Loan {
    unsigned long long stream_id = 0;  ///< CUDA's id plus one, or 0 for none.
    std::atomic<std::uint64_t> launches = 0;
    std::pair<unsigned long long, cudaStream_t> captured{};
    std::weak_ptr<void> graph;  ///< Expires when CUDA has released the graph and its instances.
  };

  [[nodiscard]] std::uint64_t unfinished(std::uint32_t index) const noexcept {
    const std::uint64_t finished =
        std::atomic_ref(launches_on_host_.on_host()[index]).load(std::memory_order_acquire);
    return loans_[index].launches - finished;
  }

  /// The first workspace from `first` on whose holder `matches`, or else the first free one.
  template <class Matches>
  std::uint32_t find(std::uint32_t first, Matches&& matches) const {
    for (std::uint32_t index = first; index < kCount; ++index) {
      if (matches(loans_[index])) return index;
    }
    for (std::uint32_t index = first; index < kCount; ++index) {
      if (loans_[index].graph.expired() && unfinished(index) == 0) return index;
    }
    throw Error(fmt::format("more than {} busy streams and live graphs hold scans at once",
                            kCount - first));
  }

  std::uint32_t lend_to_stream(cudaStream_t stream) {
    unsigned long long id = 0;  // A handle can be reused while its old stream still runs.
    checked("query the stream", [&] { return cudaStreamGetId(stream, &id); });
    const std::lock_guard lock(mutex_);
    const std::uint32_t index = find(0, [&](const Loan& loan) { return loan.stream_id == id + 1; });
    loans_[index].stream_id = id + 1;
    ++loans_[index].launches;
    return index;
  }

  std::uint32_t lend_to_graph(cudaStream_t stream, const GraphCapture& capture) {
    const std::lock_guard lock(mutex_);
    const std::pair key(capture.id, stream);
    const std::uint32_t index = find(kCount - kForGraphs, [&](const Loan& loan) {
      return loan.captured == key && !loan.graph.expired();
    });
    Loan& loan = loans_[index];
    if (!loan.graph.expired()) return index;

    // The graph owns a token through a CUDA user object, and `loan.graph` observes that token.
    using Token = std::shared_ptr<void>;
    auto token = std::make_unique<Token>(std::make_shared<char>());
    cudaUserObject_t object = nullptr;
    checked("tie scratch memory to the graph", [&] {
      return cudaUserObjectCreate(
          &object, token.get(), [](void* held) { delete static_cast<Token*>(held); }, 1,
          cudaUserObjectNoDestructorSync);
    });
    loan.graph = *token.release();
    loan.captured = key;
    loan.stream_id = 0;
    checked("tie scratch memory to the graph", [&] {
      return cudaGraphRetainUserObject(capture.graph, object, 1, cudaGraphUserObjectMove);
    });
    return index;
  }

  std::uint32_t max_blocks_;
  SetUp::Array<ScanResult> partials_;
  SetUp::Array<std::uint32_t> counters_;
  SetUp::Array<std::uint64_t> launches_;
  SetUp::Array<std::uint64_t> began_ns_;
  Mapped<std::uint64_t> launches_on_host_;
  std::mutex mutex_;
  Loan loans_[kCount];
};

}  // namespace sdcwatch::detail
