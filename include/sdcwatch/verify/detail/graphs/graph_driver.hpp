#pragma once

// All that verifying inside CUDA graphs needs of CUDA. `GpuGraphs` implements it.

#include <functional>
#include <memory>
#include <optional>
#include <sdcwatch/monitor/detail/record/device.hpp>
#include <vector>

namespace sdcwatch::detail {

using GraphNode = void*;

/// The chain of nodes that one operation has added to a graph.
struct NodeChain {
  GraphNode first = nullptr;
  GraphNode last = nullptr;
};

/// Where a stream is in a capture.
struct CapturePoint {
  std::uint64_t id = 0;
  void* graph = nullptr;
  std::vector<GraphNode> frontier{};  ///< What the stream's next node will depend on.
};

/// A private copy of a job's graph, from which it makes one *variant* at a time: an executable
/// graph with some nodes added. Its calls throw `Error`.
class GraphEditor {
 public:
  enum class Side : std::uint8_t { kBefore, kAfter };

  virtual ~GraphEditor() = default;

  [[nodiscard]] virtual std::uint64_t nodes() const noexcept = 0;
  /// The copy's chain for one of the job's graph, which must still exist.
  [[nodiscard]] virtual NodeChain find(NodeChain original) const = 0;

  /// Drops the variant, and begins another.
  virtual void begin() = 0;
  /// The stream in which `insert` captures.
  [[nodiscard]] virtual Stream stream() const noexcept = 0;
  /// Adds the kernels that `launch()` queues, so that they run just before or after `chain`, and
  /// appends their nodes to `added`.
  virtual void insert(NodeChain chain, Side side, const std::function<void()>& launch,
                      std::vector<GraphNode>& added) = 0;
  /// Makes the variant executable, and sends it to the GPU in the order of `upload`.
  virtual void finish(Stream upload) = 0;
  /// For later launches of the variant.
  virtual void enable(std::span<const GraphNode> added, bool is_enabled) = 0;
  [[nodiscard]] virtual void* executable() const noexcept = 0;
};

class GraphDriver {
 public:
  virtual ~GraphDriver() = default;

  /// Empty unless the stream is being captured.
  [[nodiscard]] virtual std::optional<CapturePoint> point_of(Stream stream) const = 0;
  /// Empty if the stream has added no node since, or has waited for another stream.
  [[nodiscard]] virtual std::optional<NodeChain> chain_since(const CapturePoint& before,
                                                             Stream stream) const = 0;
  /// Throws for a graph that CUDA cannot copy: one with conditional or allocation nodes.
  [[nodiscard]] virtual std::unique_ptr<GraphEditor> copy(void* graph) const = 0;

  /// Memory for taps, allocated at the first call. It is at most half of what was free, and may be
  /// empty.
  virtual std::span<std::byte> tap_memory(std::uint64_t bytes) = 0;
  /// It waits for the whole GPU.
  virtual void free_tap_memory() = 0;
};

}  // namespace sdcwatch::detail
