#pragma once

#include <ATen/SequenceNumber.h>

#include <sdcwatch/detail/process_wide.hpp>
#include <sdcwatch/monitor/detail/record/registry.hpp>
#include <sdcwatch/monitor/monitor.hpp>
#include <sdcwatch/verify/detail/check/host_executor.hpp>
#include <sdcwatch/verify/detail/op_verifier.hpp>
#include <set>

#include "../verify/job_memory.hpp"
#include "gpu.hpp"
#include "hook_costs.hpp"
#include "sampling.hpp"
#include "scan_queue.hpp"
#include "signal_flush.hpp"

namespace sdcwatch::pytorch {

using detail::CostPart;
using detail::Kind;
using detail::Label;
using detail::Request;

/// Tensors that are recorded together. Those on a GPU share launches.
struct Batch {
  std::vector<Request> requests[2];  ///< On the host, and on the GPU.
  std::vector<at::Tensor> held;
};

/// The monitor of a PyTorch process. It reads the CPU's memory, and one GPU's. Thread-safe.
class TorchMonitor : public Monitor {
 public:
  /// The cost model of a GPU. bench/budget.py shrinks it along with its jobs.
  static inline detail::CostModel gpu_model = detail::CostModel::gpu();

  /// `gpu` is a device's index, or -1.
  TorchMonitor(const Config& completed, int gpu)
      : Monitor(completed, open(completed, gpu), gpu < 0 ? detail::CostModel::cpu() : gpu_model),
        gpu_(gpu),
        verifier_(detail::OpVerifier::start(
            recorder_, gpu < 0 ? std::make_unique<detail::HostExecutor>() : executor_on_gpu(gpu),
            gpu < 0 ? detail::OpVerifier::Allocation::kAtOnce
                    : detail::OpVerifier::Allocation::kAfterFirstSteps)),
        queue_(*recorder_, device()) {
    if (gpu >= 0) detail::process_wide<detail::MonitorRegistry>().set(gpu, recorder_);
    SignalFlush::install(*recorder_);
    recorder_->shared().starts_own_judge = true;
  }

  TorchMonitor(const TorchMonitor&) = delete;
  TorchMonitor& operator=(const TorchMonitor&) = delete;
  ~TorchMonitor() override { close(); }  // While the verifier is still there to report.

  [[nodiscard]] detail::Recorder& recorder() const noexcept { return *recorder_; }
  [[nodiscard]] detail::OpVerifier& verifier() const noexcept { return *verifier_; }
  [[nodiscard]] c10::Device device() const noexcept {
    return gpu_ < 0 ? c10::Device(c10::kCPU)
                    : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu_));
  }
  [[nodiscard]] std::uint64_t current_step() const noexcept { return recorder_->shared().step; }

  [[nodiscard]] detail::Budget& budget() const noexcept { return recorder_->shared().budget; }
  [[nodiscard]] ScanQueue& queue() noexcept { return queue_; }

  /// Charges this thread's time to `part` while the result lives.
  [[nodiscard]] detail::Stopwatch timed(CostPart part) const noexcept {
    return detail::Stopwatch(recorder_->shared().account(part));
  }

  /// Runs a hook's work. What it throws is a gap.
  template <class Work>
  void guarded(Work&& work) noexcept {
    recorder_->guarded([&] {
      try {
        work();
      } catch (const c10::Error& error) {
        throw Error(error.what_without_backtrace());
      }
    });
  }

  /// Whether a tensor on this device is for the GPU to scan. Throws if it is on another GPU.
  [[nodiscard]] bool is_gpu(c10::Device device) const {
    if (device.is_cuda() && device.index() != gpu_) {
      throw Error(fmt::format("a tensor is on GPU {}, but this process is watched on {}",
                              int{device.index()},
                              gpu_ < 0 ? "the CPU" : fmt::format("GPU {}", gpu_)));
    }
    return device.is_cuda();
  }

  [[nodiscard]] Stream stream() const { return current_stream(device()); }

  /// Whether the current stream is being captured in a CUDA graph.
  [[nodiscard]] bool is_capturing_graph() const {
    return gpu_ >= 0 && recorder_->shared().device->is_capturing_graph(stream());
  }

  /// The label for a name, which is shortened if the log could not hold it.
  [[nodiscard]] Label site(std::string_view name, Kind kind, Group group = {}) {
    // The end of a long name is what tells it from its neighbours.
    constexpr std::size_t kKept = detail::kMaxTextBytes - 19;
    if (name.size() <= detail::kMaxTextBytes)
      return recorder_->tensors().named_label(name, kind, Dtype::kFloat32, group);
    std::string_view end = name.substr(name.size() - kKept);
    while (!end.empty() && (end[0] & 0xc0) == 0x80) end.remove_prefix(1);  // Half a character.
    return site(fmt::format("{:016x}...{}", detail::hash_text(name), end), kind, group);
  }

  /// Adds a readable tensor to a batch. Its elements are taken in the order of memory, which peers
  /// share.
  Request& add(Batch& batch, const at::Tensor& tensor, const Label& label, Parts parts) const {
    const at::Tensor& dense = batch.held.emplace_back(without_holes(tensor));
    return batch.requests[is_gpu(dense.device()) ? 1 : 0].emplace_back(
        Request{view_of(dense), parts, label});
  }

  void submit(Batch& batch) {
    if (!batch.requests[1].empty()) recorder_->tensors().record(batch.requests[1], true, stream());
    if (!batch.requests[0].empty()) recorder_->tensors().record(batch.requests[0], false, nullptr);
  }

  /// What gradients are multiplied by from now on: a number, or a float32 tensor of one element.
  void set_loss_scale(double value, at::Tensor tensor) {
    std::unique_lock lock(mutex_);
    const bool is_first = !std::exchange(scale_, value);
    std::swap(scale_tensor_, tensor);  // The old one goes after the lock: that may take the GIL.
    lock.unlock();
    // This step's gradients may be past, and the judge must still hear that overflow is routine.
    if (!is_first) return;
    guarded([&] {
      Request request{std::span<const double>(), Parts::kDigest,
                      site("loss scaling", Kind::kReplica)};
      request.label.flags = detail::kSetting | detail::kScaled;
      recorder_->tensors().record({&request, 1}, false, nullptr);
    });
  }

  [[nodiscard]] bool is_loss_scaled() {
    const std::lock_guard lock(mutex_);
    return scale_ || recorder_->shared().config.loss_scaling;
  }

  /// Marks gradients as scaled, if they are. The result must live until they are submitted.
  [[nodiscard]] at::Tensor apply_loss_scale(std::span<Request> requests) {
    std::unique_lock lock(mutex_);
    if (!scale_) return {};
    double value = *scale_;
    at::Tensor tensor = scale_tensor_;
    lock.unlock();
    if (tensor.defined() && tensor.is_cpu()) value = *tensor.const_data_ptr<float>();
    const void* on_gpu =
        tensor.defined() && is_gpu(tensor.device()) ? tensor.const_data_ptr() : nullptr;
    for (Request& request : requests) {
      request.label.flags |= detail::kScaled;
      request.factor = value;
      request.device_factor = on_gpu;
    }
    return tensor;
  }

  /// Scans a tensor now if it is on the host, and else in a launch with others.
  void record_soon(ScanQueue::Item item, c10::Device where) {
    if (is_gpu(where) || item.memory.awaits_a_write) return queue_.add(std::move(item));
    recorder_->tensors().record({&item.request, 1}, false, nullptr);
  }

  /// Records a loss without waiting for it. `local` is its one element, in readable memory.
  void record_loss(const at::Tensor& loss, const at::Tensor& local) {
    const auto timing = timed(CostPart::kActivations);
    Request request{view_of(local), Parts::kMoments, site("loss", Kind::kLoss)};
    if (local.is_cuda()) {
      request.device_factor = request.tensor.data;
    } else {
      request.factor = detail::value_at(request.tensor.data, request.tensor.dtype);
    }
    record_soon({request, {loss, local, false}, loss_deferral_, {}, ScanQueue::Due::kEndOfStep},
                local.device());
  }

  /// Adds a call of a site to the step's demand. `index` counts its earlier calls in the step.
  void note_statistics(Kind kind, double tensors, double bytes, std::uint32_t index) const {
    budget().note([&](detail::Demand& demand) {
      auto& [work, passes] = kind == Kind::kGradient ? demand.gradients : demand.activations;
      work += {0, tensors, bytes};
      passes = std::max<double>(passes, index + 1);
    });
  }

  /// Completes the step's demand, and ends the step. Call it on the training thread, whose count of
  /// autograd's nodes tells how busy the host is.
  void end_step() {
    guarded([&] { queue_.end_step(); });
    const detail::Plan plan = budget().plan();
    const std::uint64_t nodes = at::sequence_number::peek();
    budget().note([&](detail::Demand& demand) {
      count_launches(demand.gradients, Kind::kGradient, plan.gradients);
      count_launches(demand.activations, Kind::kActivation, plan.activations);
      demand.autograd_nodes =
          static_cast<double>(nodes - std::min(nodes, std::exchange(nodes_, nodes)));
      if (demand.recomputes_left_out != 0) {
        recorder_->shared().check_log.add(detail::VerifyStats{
            .step = current_step(), .checkpointing = true, .seen = demand.recomputes_left_out});
      }
      demand.hook_ns += hook_ns::kStep +
                        hook_ns::kOperation * static_cast<double>(verifier_->sampler()->calls()) +
                        hook_ns::kGradient * since_last_step(gradients, counted_[0]) +
                        hook_ns::kLayer * since_last_step(layer_calls, counted_[1]) +
                        hook_ns::kCollective * since_last_step(collectives, counted_[2]);
    });
    guarded([&] {
      if (gpu_ < 0 || is_capturing_graph()) return;
      if (const auto free = job_peak_.free_at_new_peak(device())) verifier_->leave_room(*free);
    });
    step(stream());
  }

  /// Waits, for up to two seconds, until the drain has read all that the GPU was given to scan.
  void catch_up() {
    const detail::SharedState& shared = recorder_->shared();
    if (!shared.device || is_capturing_graph()) return;
    queue_.flush();
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    const auto wait_until = [&](auto&& is_done) {
      while (!is_done() && std::chrono::steady_clock::now() < deadline)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    };
    wait_until([&] { return shared.device->unfinished() == 0; });
    wait_until([&, before = shared.drain.rounds()] { return shared.drain.rounds() >= before + 2; });
  }

  /// Warns, and has the verdict show a gap. Once for each text.
  void note_unwatched(const std::string& what) {
    {
      const std::lock_guard lock(mutex_);
      if (noted_.size() == kMaxNotes || !noted_.insert(what).second) return;
    }
    detail::warn(fmt::format("rank {}: {}; training goes on, and the verdict will show a gap",
                             recorder_->shared().identity.rank, what));
    recorder_->note_unwatched(what);
  }

  /// How often each hook has fired, so that one that never does is noticed.
  std::atomic<std::uint64_t> activations = 0;
  std::atomic<std::uint64_t> gradients = 0;
  std::atomic<std::uint64_t> layer_calls = 0;
  std::atomic<std::uint64_t> collectives = 0;
  std::atomic<std::uint64_t> layer_runs = 0;  ///< Numbers the calls with forward digests.

 private:
  static constexpr std::size_t kMaxNotes = 16;

  static double since_last_step(std::uint64_t total, std::uint64_t& counted) noexcept {
    return static_cast<double>(total - std::exchange(counted, total));
  }

  /// The launches that all passes would have taken, from those of the passes that had their turn.
  void count_launches(detail::StatisticsDemand& demand, Kind kind, detail::Sampling sampling) {
    const double queued = queue_.take_launches(kind) * sampling.period;
    if (demand.work.tensors == 0) return;
    const double fewest =
        std::ceil(demand.work.tensors / demand.passes / detail::kTensorsPerLaunch);
    demand.work.launches = std::max(demand.work.launches + queued, fewest * demand.passes);
  }

  /// Opens the GPU. A process has one monitor, so one that the preload shim has started gives way.
  static std::shared_ptr<detail::Device> open(const Config& config, int gpu) {
    if (gpu < 0) return nullptr;
    if (const auto earlier = detail::process_wide<detail::MonitorRegistry>().find(gpu))
      earlier->close();
    return open_gpu(gpu, config.ring_records, config.first_step);
  }

  const int gpu_;
  const std::shared_ptr<detail::OpVerifier> verifier_;
  ScanQueue queue_;
  JobPeak job_peak_;
  const SiteDeferral loss_deferral_ = std::make_shared<std::atomic<Deferral>>();
  std::uint64_t nodes_ = at::sequence_number::peek();
  std::uint64_t counted_[3] = {};
  std::mutex mutex_;
  std::optional<double> scale_;
  at::Tensor scale_tensor_;
  std::set<std::string> noted_;
};

}  // namespace sdcwatch::pytorch
