#pragma once

#include <sdcwatch/cuda/detail/runtime.cuh>
#include <sdcwatch/verify/detail/graphs/graph_driver.hpp>

namespace sdcwatch::detail {

// CUDA 13 has dropped the calls that know no kinds of edge, and given their names to those that do.
// Asking without the kinds fails in a graph with a programmatic dependent launch.

/// The nodes that `node` depends on, or else those that depend on it.
inline std::vector<cudaGraphNode_t> neighbours(cudaGraphNode_t node, bool are_earlier) {
#if CUDART_VERSION >= 13000
  const auto ask = are_earlier ? cudaGraphNodeGetDependencies : cudaGraphNodeGetDependentNodes;
#else
  const auto ask =
      are_earlier ? cudaGraphNodeGetDependencies_v2 : cudaGraphNodeGetDependentNodes_v2;
#endif
  std::size_t count = 0;
  checked("read a graph", [&] { return ask(node, nullptr, nullptr, &count); });
  std::vector<cudaGraphNode_t> nodes(count);
  std::vector<cudaGraphEdgeData> edges(count);
  if (count != 0)
    checked("read a graph", [&] { return ask(node, nodes.data(), edges.data(), &count); });
  return nodes;
}

inline void add_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to) {
#if CUDART_VERSION >= 13000
  checked("edit a graph", [&] { return cudaGraphAddDependencies(graph, &from, &to, nullptr, 1); });
#else
  checked("edit a graph", [&] { return cudaGraphAddDependencies(graph, &from, &to, 1); });
#endif
}

inline std::optional<CapturePoint> capture_point(cudaStream_t stream) {
#if CUDART_VERSION >= 13000
  const auto ask = cudaStreamGetCaptureInfo;
#else
  const auto ask = cudaStreamGetCaptureInfo_v3;
#endif
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  checked("query the stream",
          [&] { return ask(stream, &status, &id, &graph, &nodes, &edges, &count); });
  if (status == cudaStreamCaptureStatusNone) return std::nullopt;
  if (status != cudaStreamCaptureStatusActive) return CapturePoint{};
  return CapturePoint{id, graph, {nodes, nodes + count}};
}

/// The nodes that lead from one point of a stream to a later one, the last first. Empty unless they
/// form a single chain.
inline std::vector<GraphNode> nodes_between(const CapturePoint& from, const CapturePoint& to) {
  constexpr std::size_t kLongestChain = 4096;
  std::vector<GraphNode> chain;
  std::vector<GraphNode> at = to.frontier;
  while (!std::ranges::is_permutation(at, from.frontier)) {
    if (from.id != to.id || at.size() != 1 || chain.size() == kLongestChain) return {};
    chain.push_back(at[0]);
    const auto earlier = neighbours(static_cast<cudaGraphNode_t>(at[0]), true);
    at.assign(earlier.begin(), earlier.end());
  }
  return chain;
}

struct GraphDeleter {
  void operator()(cudaGraph_t graph) const noexcept { cudaGraphDestroy(graph); }
  /// Launches that are under way still finish.
  void operator()(cudaGraphExec_t graph) const noexcept { cudaGraphExecDestroy(graph); }
  void operator()(cudaStream_t stream) const noexcept { cudaStreamDestroy(stream); }
};
using OwnedGraph = std::unique_ptr<CUgraph_st, GraphDeleter>;
using OwnedExecutable = std::unique_ptr<CUgraphExec_st, GraphDeleter>;

/// Nodes keep the priorities of their streams, as in torch's graphs.
inline OwnedExecutable instantiate(cudaGraph_t graph) {
  cudaGraphExec_t executable = nullptr;
  checked("instantiate a graph", [&] {
    return cudaGraphInstantiateWithFlags(&executable, graph,
                                         cudaGraphInstantiateFlagUseNodePriority);
  });
  return OwnedExecutable(executable);
}

class GpuGraphEditor final : public GraphEditor {
 public:
  GpuGraphEditor(int device, cudaGraph_t graph) : device_(device) {
    const RelaxedCapture relaxed;
    copy_ = clone(graph);
    checked("read a graph", [&] { return cudaGraphGetNodes(copy_.get(), nullptr, &nodes_); });
  }

  [[nodiscard]] std::uint64_t nodes() const noexcept override { return nodes_; }

  [[nodiscard]] NodeChain find(NodeChain original) const override {
    return {find_in(copy_, original.first), find_in(copy_, original.last)};
  }

  void begin() override {
    const DeviceGuard guard(device_);
    const RelaxedCapture relaxed;
    executable_.reset();
    variant_ = clone(copy_.get());
    cudaStream_t stream = nullptr;
    checked("create a stream",
            [&] { return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking); });
    stream_.reset(stream);
  }

  [[nodiscard]] Stream stream() const noexcept override { return stream_.get(); }

  void insert(NodeChain chain, Side side, const std::function<void()>& launch,
              std::vector<GraphNode>& added) override {
    const bool is_before = side == Side::kBefore;
    cudaGraphNode_t end = find_in(variant_, is_before ? chain.first : chain.last);
    const std::vector<cudaGraphNode_t> beside = neighbours(end, is_before);
    const std::vector<GraphNode> nodes = capture(is_before ? beside : std::vector{end}, launch);
    for (cudaGraphNode_t later : is_before ? std::vector{end} : beside)
      add_edge(variant_.get(), static_cast<cudaGraphNode_t>(nodes[0]), later);
    added.insert(added.end(), nodes.begin(), nodes.end());
  }

  void finish(Stream upload) override {
    const RelaxedCapture relaxed;
    stream_.reset();
    executable_ = instantiate(variant_.get());
    // So that a lack of memory shows here, and not in the job's launch.
    checked("upload a graph", [&] { return cudaGraphUpload(executable_.get(), upload); });
  }

  void enable(std::span<const GraphNode> added, bool is_enabled) override {
    for (GraphNode node : added) {
      checked("switch a graph's node", [&] {
        return cudaGraphNodeSetEnabled(executable_.get(), static_cast<cudaGraphNode_t>(node),
                                       is_enabled ? 1 : 0);
      });
    }
  }

  [[nodiscard]] void* executable() const noexcept override { return executable_.get(); }

 private:
  static OwnedGraph clone(cudaGraph_t graph) {
    cudaGraph_t copy = nullptr;
    checked("copy a graph", [&] { return cudaGraphClone(&copy, graph); });
    return OwnedGraph(copy);
  }

  static cudaGraphNode_t find_in(const OwnedGraph& copy, GraphNode original) {
    cudaGraphNode_t node = nullptr;
    checked("find a graph's node", [&] {
      return cudaGraphNodeFindInClone(&node, static_cast<cudaGraphNode_t>(original), copy.get());
    });
    return node;
  }

  /// Adds a chain of kernels to the variant, and returns it with the last first.
  std::vector<GraphNode> capture(const std::vector<cudaGraphNode_t>& after,
                                 const std::function<void()>& launch) {
    checked("edit a graph", [&] {
      return cudaStreamBeginCaptureToGraph(stream_.get(), variant_.get(), after.data(), nullptr,
                                           after.size(), cudaStreamCaptureModeRelaxed);
    });
    const auto end = [&] {
      cudaGraph_t same = nullptr;
      checked("edit a graph", [&] { return cudaStreamEndCapture(stream_.get(), &same); });
    };
    std::vector<GraphNode> nodes;
    try {
      const CapturePoint before = capture_point(stream_.get()).value_or(CapturePoint{});
      launch();
      nodes = nodes_between(before, capture_point(stream_.get()).value_or(CapturePoint{}));
    } catch (...) {
      end();
      throw;
    }
    end();
    if (nodes.empty()) throw Error("a tap's nodes cannot be found");
    return nodes;
  }

  int device_;
  std::size_t nodes_ = 0;
  OwnedGraph copy_;
  OwnedGraph variant_;  ///< Nodes are switched by their handles in this.
  OwnedExecutable executable_;
  std::unique_ptr<CUstream_st, GraphDeleter> stream_;
};

class GpuGraphs final : public GraphDriver {
 public:
  explicit GpuGraphs(int device) noexcept : device_(device) {}

  [[nodiscard]] std::optional<CapturePoint> point_of(Stream stream) const override {
    const DeviceGuard guard(device_);
    return capture_point(stream);
  }

  [[nodiscard]] std::optional<NodeChain> chain_since(const CapturePoint& before,
                                                     Stream stream) const override {
    const std::vector<GraphNode> nodes =
        nodes_between(before, point_of(stream).value_or(CapturePoint{}));
    return nodes.empty() ? std::nullopt : std::optional(NodeChain{nodes.back(), nodes.front()});
  }

  [[nodiscard]] std::unique_ptr<GraphEditor> copy(void* graph) const override {
    const DeviceGuard guard(device_);
    return std::make_unique<GpuGraphEditor>(device_, static_cast<cudaGraph_t>(graph));
  }

  std::span<std::byte> tap_memory(std::uint64_t bytes) override {
    if (!taps_) taps_ = SetUp(device_).spare_memory(bytes, 2);
    return taps_->first(std::min<std::size_t>(bytes, taps_->size()));
  }

  /// For handing the memory from one executor to the next.
  [[nodiscard]] std::optional<std::span<std::byte>>& taps() noexcept { return taps_; }

  void free_tap_memory() override {
    if (const auto taps = std::exchange(taps_, std::nullopt)) SetUp(device_).free(*taps);
  }

 private:
  int device_;
  std::optional<std::span<std::byte>> taps_;
};

}  // namespace sdcwatch::detail
