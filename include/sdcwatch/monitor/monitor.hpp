#pragma once

#include <exception>
#include <sdcwatch/monitor/collective.hpp>
#include <sdcwatch/monitor/config.hpp>
#include <sdcwatch/monitor/detail/record/recorder.hpp>

namespace sdcwatch {

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// Tensors at fixed addresses, from `Monitor::prepare`. A GPU scans them all in one launch.
class TensorSet {
 private:
  friend class Monitor;
  explicit TensorSet(detail::PreparedList list) noexcept : list_(std::move(list)) {}

  detail::PreparedList list_;
};

/// Records one rank's evidence. This one sees host memory; `cuda::Monitor` sees a GPU's too.
///
/// Every `noexcept` call is a hook: any thread may make it, it never waits for the disk, the GPU
/// or another rank, and what goes wrong in it costs one warning and a gap in the verdict.
class Monitor {
 public:
  /// Throws `ConfigError` for a bad setting. A folder that cannot be written is not one.
  explicit Monitor(const Config& config = {})
      : Monitor(detail::with_environment(config), nullptr) {}
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  virtual ~Monitor() {
    if (std::uncaught_exceptions() > exceptions_) recorder_->shared().drain.note_crash();
    close();
  }

  /// Declares a group. Every member gives the same name, and the same ranks in the same order.
  [[nodiscard]] Group group(std::string_view name, std::span<const int> ranks) {
    require_own_process();
    const detail::Identity& who = recorder_->shared().identity;
    detail::GroupEntry entry{0, detail::hash_text(name), static_cast<std::uint32_t>(ranks.size()),
                             0, std::string(name)};
    std::vector<bool> listed(who.world_size);
    for (std::uint32_t member = 0; member < entry.size; ++member) {
      const auto rank = static_cast<std::uint32_t>(ranks[member]);
      if (rank >= who.world_size || listed[rank]) {
        throw ConfigError(fmt::format("group '{}' lists rank {} twice, or outside a world of {}",
                                      name, ranks[member], who.world_size));
      }
      listed[rank] = true;
      if (rank == who.rank) entry.member = member;
      entry.id = detail::mix(entry.id, rank);
    }
    if (!listed[who.rank]) {
      throw ConfigError(fmt::format("group '{}' does not list this rank, {}", name, who.rank));
    }
    return recorder_->collectives().add_group(std::move(entry));
  }

  /// Records a tensor, to be compared with those of the same name in `group`. Record replicas
  /// after the optimizer's update. Memory that a GPU can reach is scanned in the order of `stream`.
  void record(std::string_view name, const Tensor& tensor, Role role, Stream stream = nullptr,
              Group group = {}) noexcept {
    recorder_->guarded([&] { recorder_->tensors().record(name, tensor, role, group, stream); });
  }

  /// Set-up for recording many tensors at once. It may allocate and wait for a copy.
  [[nodiscard]] TensorSet prepare(std::span<const NamedTensor> tensors, Role role,
                                  Group group = {}) {
    require_own_process();
    return TensorSet(recorder_->tensors().prepare(tensors, role, group));
  }

  void record(const TensorSet& tensors, Stream stream = nullptr) noexcept {
    recorder_->guarded([&] { recorder_->tensors().record(tensors.list_, stream); });
  }

  /// Call these around a collective of any library but NCCL, which has wrappers. Every member
  /// must report every collective of the group.
  [[nodiscard]] PendingCollective before(const Collective& call, Stream stream = nullptr) noexcept {
    PendingCollective pending;
    recorder_->guarded([&] {
      pending = recorder_->collectives().admit(call, stream);
      recorder_->collectives().scan(pending, detail::Kind::kInput, stream);
    });
    return pending;
  }
  void after(const PendingCollective& pending, Stream stream = nullptr) noexcept {
    recorder_->guarded(
        [&] { recorder_->collectives().scan(pending, detail::Kind::kOutput, stream); });
  }

  /// Ends the step. `stream` must be ordered after the step's graphs, and before the next one's.
  void step(Stream stream = nullptr) noexcept {
    recorder_->guarded([&] {
      recorder_->end_step(stream);
      recorder_->report_proofs();
    });
  }

  /// Ask after each `step`. It turns true after the same step on all ranks, under
  /// `OnFault::kStop` or at an operator's request. If `step` is in a CUDA graph, that must be a
  /// `cuda::Graph`.
  [[nodiscard]] bool should_stop() const noexcept {
    const detail::SharedState& shared = recorder_->shared();
    return shared.step != 0 && shared.control.stops_after(shared.step - 1);
  }

  /// Ask before writing a checkpoint. It is false under `OnFault::kStop` once any rank has a
  /// proof, which is some steps before the stop. It reads a file, and so may wait for the disk.
  /// Ranks may disagree for a moment, so reduce the answer before a save that they make together.
  [[nodiscard]] bool may_checkpoint() const {
    return !recorder_->shared().control.has_proven_fault();
  }

  /// Says which weights training starts from, so that the judge can tell their checkpoint. `state`
  /// has a scan of each tensor, as for `record_checkpoint`. `loaded_from` is for a start whose
  /// tensors differ from those that were saved, as after resharding or a cast.
  void record_start(std::span<const Summary> state,
                    const std::filesystem::path& loaded_from = {}) noexcept {
    recorder_->guarded([&] {
      if (!loaded_from.empty()) recorder_->lineage().post(detail::Saving::kLoaded, loaded_from);
      recorder_->lineage().post(detail::Occasion::kStart, state, {});
    });
  }

  /// Declares the file or folder of a checkpoint, once it is written and before the next step ends.
  /// `state` has a scan of each tensor that is saved, and `copies` are the ranks that hold the
  /// same. Ranks that write nothing call it with an empty `path`, and so vouch for the one that
  /// does. Unlike the hooks, it waits for the disk: to read a little of the checkpoint, and for up
  /// to a second until the evidence is written.
  void record_checkpoint(const std::filesystem::path& path, std::span<const Summary> state = {},
                         Group copies = {}) noexcept {
    recorder_->guarded([&] {
      using detail::Occasion;
      recorder_->lineage().post(path.empty() ? Occasion::kPause : Occasion::kSave, state, copies);
      if (!path.empty()) recorder_->lineage().post(detail::Saving::kFinished, path);
      recorder_->shared().drain.await_posted();
    });
  }

  /// Has what is recorded so far written soon, without waiting for it.
  void flush_async() noexcept { recorder_->shared().drain.request_flush(); }

  /// Writes the rest and ends the log. It waits for at most `Config::close_timeout`.
  void close() noexcept { recorder_->close(); }

 protected:
  friend class Verifier;

  Monitor(const Config& completed, const std::shared_ptr<detail::Device>& device)
      : Monitor(completed, device, device ? detail::CostModel::gpu() : detail::CostModel::cpu()) {}
  Monitor(const Config& completed, std::shared_ptr<detail::Device> device,
          const detail::CostModel& model)
      : recorder_(std::make_shared<detail::Recorder>(completed, std::move(device), model)) {}

  void require_own_process() const {
    if (recorder_->forked()) throw ConfigError("a forked child needs a monitor of its own");
  }

  std::shared_ptr<detail::Recorder> recorder_;

 private:
  const int exceptions_ = std::uncaught_exceptions();
};

}  // namespace sdcwatch
