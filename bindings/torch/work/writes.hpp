#pragma once

#include <ATen/Parallel.h>
#include <Python.h>

#include "../collectives/transfers.hpp"
#include "../core/torch_monitor.hpp"
#include "acts.hpp"
#include "histories.hpp"
#include "op_constants.hpp"

namespace sdcwatch::pytorch {

/// What `Writes` must know of an op.
struct WriteRole {
  const c10::FunctionSchema* schema = nullptr;
  std::uint64_t hash = 0;  ///< Of its name.
  std::uint8_t hints = 0;  ///< It matters only if a tensor of the call has one of these.
  bool is_copy = false;
  bool is_by_members = false;
  bool is_random = false;
};

/// Follows what a rank's program does to weights, optimizer state and reduced gradients, for Note
/// [Equal work]. Each write adds a hash of its op and constants to the storage's `History`.
///
/// A write may also depend on data. Data that a collective has delivered, or other state, has a
/// history of its own, which joins the hash. A *factor* is one element on the device, as from
/// clipping, and is recorded for the judge to compare. Any other data may differ between ranks, so
/// the write gets a *salt*, which differs on each rank, and no card is charged with what follows.
///
/// There is one for the process. Thread-safe.
class Writes {
 public:
  /// Null while nothing is followed.
  static Writes* current() noexcept { return open().load(std::memory_order_acquire); }

  /// Starts following for a monitor, or stops if that is null.
  static void open_for(const std::shared_ptr<TorchMonitor>& monitor) {
    Writes& writes = *instance();
    std::vector<Factor> dropped;
    const std::lock_guard lock(writes.mutex_);
    if (writes.monitor_ == monitor) return;
    writes.monitor_ = monitor;
    writes.histories.purge(true);
    writes.acts = {};
    writes.all_reduces = writes.usual_all_reduces = 0;
    dropped.swap(writes.factors_);
    open() = monitor ? &writes : nullptr;
  }

  /// Call it in a forked child, which may have inherited the lock in any state.
  static void start_afresh() {
    open() = nullptr;
    instance() = new Writes();
  }

  /// Whether this thread is in a torch optimizer's step, whose operands follow from its settings.
  static bool& is_updating() noexcept {
    static thread_local bool value = false;
    return value;
  }

  /// Whether this thread is in a collective, whose backend may copy the results about.
  static bool& is_receiving() noexcept {
    static thread_local bool value = false;
    return value;
  }

  /// Runs `work` under the lock, which the public members below need. What it throws is a gap.
  template <class Work>
  void locked(Work&& work) noexcept {
    const std::lock_guard lock(mutex_);
    if (monitor_) monitor_->guarded(work);
  }

  /// The history that an op's result inherits.
  struct Source {
    std::uint64_t hash;
    std::uint64_t constants;
    const std::string* reduced_in;
    const std::string* op;
  };

  /// Call it before an op that is not nested in another. Empty unless the op computes a result from
  /// received data alone.
  std::optional<Source> before_op(const WriteRole& role, c10::ArrayRef<c10::IValue> arguments) {
    if (role.is_random && is_updating()) has_drawn = true;
    if (!has_hints(role, arguments) || !is_the_program()) return std::nullopt;
    std::optional<Source> source;
    locked([&] {
      if (role.schema->is_mutable()) return write_all(role, arguments);
      const Reading read = reading(role, arguments, std::nullopt, nullptr);
      if (read.has_received && !read.has_other)
        source = {read.hash, read.constants, read.reduced_in, &role.schema->name()};
    });
    return source;
  }

  /// `result` is the op's first: a tensor, or a list of them.
  void after_op(const Source& source, const c10::IValue& result) noexcept {
    locked([&] {
      for (const c10::IValue& each : result.isList() ? result.toListRef() : c10::ArrayRef(result)) {
        if (!each.isTensor() || Histories::storage_of(each.toTensor()) == nullptr) continue;
        History& history = histories.of(Histories::storage_of(each.toTensor()));
        receive(history, source.reduced_in);
        history.sum += source.hash;
        history.note_op(*source.op, source.constants);
      }
    });
  }

  /// Call it as a collective starts. `group` is its group's name in torch.
  void before_collective(const Transfer& transfer, const std::string& group) noexcept {
    using enum Operation;
    const Operation op = transfer.operation;
    const bool is_alike = op == kAllReduce || op == kAllGather || op == kBroadcast;
    locked([&] {
      if (op == kAllReduce && transfer.first_region().view.count >= kMetricElements) ++all_reduces;
      const std::string* reduced_in = op == kAllReduce ? &*groups_.insert(group).first : nullptr;
      for (const Region& region :
           op == kBroadcast && transfer.outputs.empty() ? transfer.inputs : transfer.outputs) {
        if (!region.storage || region.view.count == 0) continue;
        c10::StorageImpl* storage = region.storage->_unsafe_get_target();
        if (is_alike || op == kReduceScatter) {
          receive(histories.of(storage), reduced_in);
        } else if (History* history = histories.find(storage)) {
          history->sum += salt();
        }
      }
    });
  }

  /// Call it when the step's replicas have been recorded.
  void end_step() noexcept {
    std::vector<Factor> dropped;  // They go after the lock: that may take the GIL.
    locked([&] {
      acts.end_step(monitor_->current_step(), monitor_->recorder().shared().check_log);
      monitor_->budget().note([&](detail::Demand& demand) {
        demand.hook_ns += hook_ns::kWrite * static_cast<double>(std::exchange(touched, 0));
      });
      if (updates_under_way == 0) histories.purge();
      if (std::exchange(are_factors_recorded_, false)) dropped.swap(factors_);
      usual_all_reduces = std::exchange(all_reduces, 0);
    });
  }

  [[nodiscard]] std::uint64_t salt() const noexcept {
    return detail::mix(monitor_->recorder().shared().identity.rank, 0x5a17);
  }

  /// Has a tensor of one element compared among ranks. False if there is no room for it.
  bool add_factor(const at::Tensor& tensor) {
    if (!is_readable(tensor) || (tensor.is_cuda() && tensor.device() != monitor_->device()))
      return false;
    const Tensor view = view_of(tensor);
    const auto is_known = [&](const Factor& factor) { return factor.view.data == view.data; };
    if (std::ranges::any_of(factors_, is_known)) return true;
    if (factors_.size() == kMaxFactors) return false;
    factors_.push_back({tensor.storage(), view});
    return true;
  }

  /// Adds the step's factors to a batch, to be compared within `group`.
  void record_factors(Batch& batch, const std::string& prefix, Group group) {
    are_factors_recorded_ = true;
    for (std::size_t i = 0; i < factors_.size(); ++i) {
      const auto& [storage, view] = factors_[i];
      if (storage.data() == nullptr) continue;
      Label label = monitor_->site(fmt::format("{}factor {}", prefix, i), Kind::kReplica, group);
      label.flags = detail::kSetting | detail::kDerived;
      batch.requests[storage.device().is_cuda() ? 1 : 0].push_back({view, Parts::kDigest, label});
    }
  }

  Histories histories;
  Acts acts;
  std::uint64_t all_reduces = 0;        ///< In this step, of more than metrics.
  std::uint64_t usual_all_reduces = 0;  ///< In the last.
  std::uint64_t touched = 0;  ///< The histories that this step has changed, for the budget.
  int updates_under_way = 0;  ///< They hold histories.
  std::atomic<bool> has_drawn = false;  ///< The update has drawn random numbers.

 private:
  static constexpr std::size_t kMaxFactors = 8;
  static constexpr std::uint64_t kMetricElements = 32;

  struct Factor {
    c10::Storage storage;
    Tensor view;
  };

  /// What a write depends on.
  struct Reading {
    std::uint64_t constants = 0;  ///< A hash of the op and its constants.
    std::uint64_t hash = 0;       ///< The same, with the histories of its operands.
    const std::string* reduced_in = nullptr;
    bool has_received = false;
    bool has_state = false;
    bool has_other = false;
  };

  static Writes*& instance() {
    static auto* writes = new Writes();
    return writes;
  }

  static std::atomic<Writes*>& open() noexcept {
    static std::atomic<Writes*> writes = nullptr;
    return writes;
  }

  /// The threads of a backend such as Gloo run ops too, which differ by a rank's place in the ring.
  static bool is_the_program() noexcept {
    return !is_receiving() && !at::in_parallel_region() &&
           PyGILState_GetThisThreadState() != nullptr;
  }

  [[nodiscard]] bool has_hints(const WriteRole& role,
                               c10::ArrayRef<c10::IValue> arguments) const noexcept {
    return role.hints != 0 && std::ranges::any_of(arguments, [&](const c10::IValue& value) {
             if (value.isList()) return has_hints(role, value.toListRef());
             return value.isTensor() && (histories.hints(value.toTensor()) & role.hints) != 0;
           });
  }

  static bool is_written(const WriteRole& role, std::size_t argument) {
    const c10::AliasInfo* alias = role.schema->arguments()[argument].alias_info();
    return alias != nullptr && alias->isWrite();
  }

  void receive(History& history, const std::string* reduced_in) noexcept {
    histories.mark_received(history);
    history.settle();
    history.received_in = monitor_->current_step();
    if (!history.is_state) history.reduced_in = reduced_in;
    ++touched;
  }

  void write_all(const WriteRole& role, c10::ArrayRef<c10::IValue> arguments) {
    for (std::size_t a = 0; a < arguments.size(); ++a) {
      if (!is_written(role, a)) continue;
      if (arguments[a].isTensor()) write(role, arguments, arguments[a].toTensor(), std::nullopt);
      if (!arguments[a].isTensorList()) continue;
      const c10::ArrayRef<c10::IValue> members = arguments[a].toListRef();
      for (std::size_t i = 0; i < members.size(); ++i) {
        write(role, arguments, members[i].toTensor(),
              role.is_by_members ? std::optional(i) : std::nullopt);
      }
    }
  }

  void write(const WriteRole& role, c10::ArrayRef<c10::IValue> arguments, const at::Tensor& tensor,
             std::optional<std::size_t> member) {
    c10::StorageImpl* storage = Histories::storage_of(tensor);
    History* history = histories.find(storage);
    if (history == nullptr ? !role.is_copy || storage == nullptr
                           : history->is_private && is_updating())
      return;
    const Reading read = reading(role, arguments, member, history != nullptr ? &tensor : nullptr);
    const bool is_delivery = role.is_copy && read.has_received;
    if (history == nullptr && !is_delivery) return;
    if (history == nullptr) history = &histories.of(storage);
    if (is_delivery) receive(*history, read.reduced_in);
    if (history->is_state && read.reduced_in != nullptr && !role.is_copy)
      history->reduced_in = read.reduced_in;
    history->sum += detail::mix(read.hash, tensor.numel(), tensor.storage_offset()) +
                    (read.has_other ? salt() : 0);
    ++touched;
    if (!is_delivery && !history->is_state) history->note_op(role.schema->name(), read.constants);
    // An update's constants change with each step, and its settings say more.
    if (history->name.empty() || (is_updating() && !history->is_weight)) return;
    acts.note({detail::mix(role.hash, is_updating()), history->name_hash,
               is_updating() ? 0 : read.constants},
              [&] { return fmt::format("had {} write {}", role.schema->name(), history->name); });
  }

  /// What a call reads, or for `member`, what it reads for that member of its lists. Factors are
  /// taken only for a write to `target`.
  Reading reading(const WriteRole& role, c10::ArrayRef<c10::IValue> arguments,
                  std::optional<std::size_t> member, const at::Tensor* target) {
    const c10::DeviceType device =
        (target != nullptr ? target->device() : monitor_->device()).type();
    Reading read{role.hash};
    for (std::size_t a = 0; a < arguments.size(); ++a) {
      if (is_written(role, a)) continue;
      const bool is_list = arguments[a].isList();
      c10::ArrayRef<c10::IValue> values =
          is_list ? arguments[a].toListRef() : arguments.slice(a, 1);
      if (is_list && member && *member < values.size()) values = values.slice(*member, 1);
      for (const c10::IValue& value : values) {
        read.constants = detail::mix(read.constants, hash_constants(value, device));
        if (!value.isTensor() || !value.toTensor().defined() ||
            is_constant(value.toTensor(), device))
          continue;
        if (!is_updating() || target == nullptr) {
          take_operand(read, value.toTensor(), target != nullptr);
        } else if (member && !is_list && value.toTensor().numel() == 1) {
          add_factor(value.toTensor());  // A fused optimizer gets the loss scale so.
        }
      }
    }
    read.hash += read.constants;
    read.has_other = read.has_other || role.is_random || (target == nullptr && read.has_state);
    return read;
  }

  void take_operand(Reading& read, const at::Tensor& operand, bool takes_factors) {
    const History* history = histories.find(operand);
    const bool is_received = history != nullptr && history->is_received;
    if (takes_factors && operand.numel() == 1 && !is_received && add_factor(operand)) return;
    if (history == nullptr) {
      read.has_other = true;
      return;
    }
    read.hash = detail::mix(read.hash, is_received ? history->since_settled() : history->sum,
                            operand.storage_offset());
    (is_received ? read.has_received : read.has_state) = true;
    if (!history->is_state && history->reduced_in != nullptr) read.reduced_in = history->reduced_in;
  }

  std::mutex mutex_;
  std::shared_ptr<TorchMonitor> monitor_;
  std::set<std::string> groups_;
  std::vector<Factor> factors_;
  bool are_factors_recorded_ = false;
};

}  // namespace sdcwatch::pytorch
