#pragma once

#include <sdcwatch/verify/detail/graphs/graph_verifier.hpp>

#include "../core/python_values.hpp"
#include "../core/torch_monitor.hpp"

namespace sdcwatch::pytorch {

/// Has the replays of one `torch.cuda.CUDAGraph` verified. Its calls need the GIL.
class WatchedGraph {
 public:
  /// Call it once the capture has begun.
  explicit WatchedGraph(const std::shared_ptr<TorchMonitor>& monitor)
      : monitor_(monitor),
        checks_(std::shared_ptr<detail::OpVerifier>(monitor, &monitor->verifier()),
                monitor->stream()) {
    monitor_->budget().note(
        [&](detail::Demand& demand) { left_out_ = demand.recomputes_left_out; });
  }

  /// See `GraphVerifier::end_capture`.
  void end_capture() {
    checks_.end_capture();
    monitor_->budget().note([&](detail::Demand& demand) {
      left_out_ = demand.recomputes_left_out - std::min(left_out_, demand.recomputes_left_out);
      demand.recomputes_left_out -= left_out_;
    });
  }

  /// A hook of the job's may get here in the middle of a replay, so it takes effect with the next.
  void give_up() noexcept { is_given_up_ = true; }

  /// `original()` is torch's own replay of `graph`, which also advances the generators.
  py::object replay(py::handle graph, const py::function& original) {
    py::object result;
    void** const own = executable_of(graph);
    // A graph that is instantiated by its first replay has no variant before the second.
    is_given_up_ = is_given_up_ || (own == nullptr && std::exchange(has_been_replayed_, true));
    const Stream stream = monitor_->stream();
    const py::gil_scoped_release others_may_run;
    if (std::exchange(is_given_up_, false)) checks_.give_up();
    monitor_->budget().note(
        [&](detail::Demand& demand) { demand.recomputes_left_out += left_out_; });
    checks_.replay(stream, [&](void* variant) {
      const py::gil_scoped_acquire gil;
      std::optional<StandIn> stand_in;
      if (variant != nullptr) stand_in.emplace(*own, variant);
      result = original();
    });
    return result;
  }

 private:
  /// Has torch launch another executable graph for a scope.
  struct StandIn {
    StandIn(void*& of_torch, void* variant) noexcept
        : place(of_torch), own(std::exchange(of_torch, variant)) {}
    StandIn(const StandIn&) = delete;
    StandIn& operator=(const StandIn&) = delete;
    ~StandIn() { place = own; }

    void*& place;
    void* own;
  };

  /// Where torch keeps the handle that it launches, since it has no call that lends it another.
  /// That is the one word of its object which holds the handle: the class's header would need a
  /// CUDA toolkit. Null if it cannot be found.
  static void** executable_of(py::handle graph) {
    static std::optional<std::size_t> place;
    const auto* type = py::detail::get_type_info(Py_TYPE(graph.ptr()));
    if (type == nullptr) return nullptr;
    void* object = reinterpret_cast<py::detail::instance*>(graph.ptr())
                       ->get_value_and_holder(type)
                       .value_ptr();
    const std::span words(static_cast<void**>(object), type->type_size / sizeof(void*));
    try {
      if (!place) {
        const py::handle base(reinterpret_cast<PyObject*>(type->type));
        const void* handle = PyLong_AsVoidPtr(base.attr("raw_cuda_graph_exec")(graph).ptr());
        if (handle == nullptr || std::ranges::count(words, handle) != 1) return nullptr;
        place = std::ranges::find(words, handle) - words.begin();
      }
      return &words[*place];
    } catch (const py::error_already_set&) {
      return nullptr;
    }
  }

  std::shared_ptr<TorchMonitor> monitor_;
  detail::GraphVerifier checks_;
  /// The layers under checkpointing whose two passes the graph does not compare.
  decltype(detail::Demand::recomputes_left_out) left_out_ = 0;
  bool is_given_up_ = false;
  bool has_been_replayed_ = false;
};

}  // namespace sdcwatch::pytorch
