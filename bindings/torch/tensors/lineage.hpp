#pragma once

// The extension's side of Note [Lineage]: reads all of a rank's weights at a start, a save or a
// pause, and logs the files that Python has seen saved and loaded.

#include <pybind11/stl.h>

#include "replicas.hpp"

namespace sdcwatch::pytorch {

/// Scans tensors of any devices as replicas are scanned, and waits for the results.
inline std::vector<Summary> summarise(const std::vector<at::Tensor>& tensors) {
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, std::vector<std::size_t>> by_device;
  for (std::size_t i = 0; i < tensors.size(); ++i)
    by_device[{tensors[i].device().type(), tensors[i].device().index()}].push_back(i);
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  std::vector<Summary> summaries(tensors.size());
  for (const auto& group : by_device) {
    std::vector<at::Tensor> together;
    together.reserve(group.second.size());
    for (const std::size_t i : group.second) together.push_back(tensors[i]);
    const at::Tensor results =
        scan_tensors(together, detail::parts_of(Role::kReplica), Order::kMemory).cpu();
    for (std::size_t k = 0; k < together.size(); ++k)
      summaries[group.second[k]] = summaries_in(results)[k];
  }
  return summaries;
}

/// Waits until the current stream has nothing left to do. It may be stuck in a collective, so this
/// gives up after `close_timeout`. The wait is the job's own time, and not sdcwatch's.
inline bool await_stream(const TorchMonitor& monitor) {
  if (!monitor.device().is_cuda()) return true;
  const detail::Stopwatch untimed(nullptr);
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  const auto deadline =
      std::chrono::steady_clock::now() + monitor.recorder().shared().config.close_timeout;
  while (!cuda.queryStream(cuda.getStream(monitor.device()))) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return true;
}

/// Logs a fingerprint of each of `models`, and digests of all that `replicas` have.
inline void record_weights(TorchMonitor& monitor, detail::Occasion occasion,
                           std::vector<std::vector<at::Tensor>> models,
                           const std::vector<Replicas*>& replicas, const Replicas::States& states) {
  monitor.guarded([&] {
    if (monitor.is_capturing_graph()) return;
    for (std::vector<at::Tensor>& weights : models) {
      for (at::Tensor& weight : weights) weight = local_part(weight);
      std::erase_if(weights, [](const at::Tensor& weight) {
        return !is_readable(weight) || weight.numel() == 0;
      });
    }
    std::vector<std::pair<Batch, bool>> batches;
    for (Replicas* each : replicas) {
      for (const bool derived : {false, true})
        batches.emplace_back(each->gather(derived, states), derived);
    }
    const py::gil_scoped_release others_may_run;
    if (!await_stream(monitor)) return;
    detail::LineageRecorder& lineage = monitor.recorder().lineage();
    detail::WeightsEntry entry = lineage.weights(occasion);
    for (const std::vector<at::Tensor>& weights : models)
      detail::LineageRecorder::add_model(entry, summarise(weights));
    for (const auto& [batch, derived] : batches) {
      const std::vector<Summary> summaries = summarise(batch.held);
      std::size_t next[2] = {};
      for (std::size_t i = 0; i < summaries.size(); ++i) {
        const int where = batch.held[i].is_cuda() ? 1 : 0;
        lineage.add_replica(entry, batch.requests[where][next[where]++].label.group, derived,
                            summaries[i]);
      }
    }
    lineage.post(std::move(entry));
  });
}

inline void bind_lineage(py::module_& module) {
  using namespace detail;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::enum_<Saver>(module, "Saver")
      .value("file", Saver::kFile)
      .value("torch_distributed", Saver::kTorchDistributed)
      .value("megatron", Saver::kMegatron)
      .value("deepspeed", Saver::kDeepSpeed);
  py::enum_<Saving>(module, "Saving")
      .value("begun", Saving::kBegun)
      .value("finished", Saving::kFinished)
      .value("moved", Saving::kMoved)
      .value("loaded", Saving::kLoaded);
  py::enum_<Extent>(module, "Extent")
      .value("part", Extent::kPart)
      .value("whole", Extent::kWhole)
      .value("entry_point", Extent::kEntryPoint);
  py::enum_<Occasion>(module, "Occasion")
      .value("start", Occasion::kStart)
      .value("save", Occasion::kSave)
      .value("pause", Occasion::kPause);

  using Stamp = std::tuple<std::uint64_t, std::uint64_t, std::uint64_t>;
  module.def(
      "stamp_of",
      [](const std::string& path) {
        const FileStamp stamp = is_url(path) ? FileStamp{} : stamp_of(path);
        return Stamp(stamp.bytes, stamp.modified_ns, stamp.sample);
      },
      WithoutGil());
  module.def("sample_of", [](const py::buffer& content) {
    const py::buffer_info buffer = content.request();
    const std::string_view bytes(static_cast<const char*>(buffer.ptr),
                                 static_cast<std::size_t>(buffer.size));
    return sample_of(bytes.size(), [&](std::size_t offset, std::size_t size) {
      return bytes.substr(offset, size);
    });
  });
  module.def("record_weights", record_weights);
  module.def("record_checkpoint", [](TorchMonitor& monitor, std::uint64_t step, Saver saver,
                                     Saving state, Stamp stamp, const std::string& path,
                                     const std::string& from, Extent extent) {
    if (std::max(path.size(), from.size()) > kMaxPathBytes) {
      if (state == Saving::kLoaded) return;
      return monitor.note_unwatched(
          fmt::format("a checkpoint whose path has over {} bytes is not listed", kMaxPathBytes));
    }
    const FileStamp stamped = {std::get<0>(stamp), std::get<1>(stamp), std::get<2>(stamp)};
    monitor.guarded([&] {
      monitor.recorder().lineage().post(
          CheckpointEntry{step, saver, state, stamped, path, from, extent});
    });
  });
  module.def(
      "await_lineage",
      [](TorchMonitor& monitor) {
        monitor.guarded([&] { monitor.recorder().shared().drain.await_posted(); });
      },
      WithoutGil());
}

}  // namespace sdcwatch::pytorch
