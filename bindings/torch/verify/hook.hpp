#pragma once

#include <ATen/Operators.h>

#include "../work/writes.hpp"
#include "aten_call.hpp"
#include "gate.hpp"
#include "op_work.hpp"

namespace sdcwatch::pytorch {

/// Hands torch's ops to the verifier and to `Writes`, by one dispatcher kernel on each. The kernel
/// is just above the backend, under autograd and autocast, so it sees what the device really
/// computes, forward and backward. The kernels are never removed, since another thread may be in
/// one. Thread-safe.
class OperationHook {
 public:
  /// Hooks all of aten, and the ops of other libraries that are known to be safe. Call it again to
  /// reach those that have been defined since.
  static void install() {
    Registry& all = registry();
    if (!all.has_new_ops.exchange(false)) return;
    const std::lock_guard lock(all.mutex);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op || !all.seen.insert(name).second) continue;
      if (name.name.starts_with("aten::")) {
        if (const auto traits = aten_traits(*op)) hook(*op, *traits);
      } else if (is_known_safe(op->schema()) && launches_kernels(*op)) {
        hook(*op, {.is_aten = false});
      }
    }
  }

  /// Hooks an op that the user vouches for. False if it has no kernel of its own to repeat.
  static bool opt_in(const std::string& name, const std::string& overload, bool has_atomics) {
    const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
    if (!op || !launches_kernels(*op)) return false;
    const std::lock_guard lock(registry().mutex);
    hook(*op, {.order = has_atomics ? SumOrder::kByData : SumOrder::kUnknown, .is_aten = false});
    return true;
  }

 private:
  /// One hooked op.
  struct Target {
    c10::OperatorHandle op;
    OpTraits traits;
    detail::KernelKind& kind;
    WriteRole role;
    c10::KernelFunction boxed{};  ///< Its `Boxed`.
  };

  /// Registers the unboxed kernel of one signature, and returns false if the op has another.
  using Installer = bool (*)(torch::Library&, const Target&);

  struct Registry {
    /// It is called under the dispatcher's lock, and so cannot register anything itself.
    struct Listener final : c10::OpRegistrationListener {
      explicit Listener(std::atomic<bool>& flag) noexcept : has_new_ops(flag) {}
      void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override { has_new_ops = true; }
      void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}
      std::atomic<bool>& has_new_ops;
    };

    Registry() { Poison::install(); }

    std::atomic<bool> has_new_ops = true;
    c10::RegistrationHandleRAII listener = c10::Dispatcher::singleton().addRegistrationListener(
        std::make_unique<Listener>(has_new_ops));
    std::mutex mutex;
    std::unordered_set<c10::OperatorName> seen;
    std::map<std::string, torch::Library, std::less<>> libraries;  ///< By namespace.
    std::deque<Target> targets;
    const std::multimap<std::string, Installer> installers = unboxed_installers();
  };

  static Registry& registry() {
    static auto* all = new Registry();
    return *all;
  }

  /// How an unboxed kernel tells the boxed one that it has counted the op.
  static std::optional<VerifyGate::Stop>& counted_as() noexcept {
    static thread_local std::optional<VerifyGate::Stop> stop;
    return stop;
  }

  /// The keys to redispatch with. The compiler's Python dispatcher must still get to choose a
  /// kernel.
  static c10::DispatchKeySet below(c10::DispatchKeySet keys) noexcept {
    constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                         c10::DispatchKey::BackendSelect);
    return keys & (kBelow | c10::DispatchKeySet(c10::DispatchKey::PythonDispatcher));
  }

  /// Null for an op that does not count: one on another device, inside another op, or in a CPU
  /// worker thread.
  static const VerifyGate* gate_for(c10::DispatchKeySet keys, bool is_nested) noexcept {
    const VerifyGate* gate = VerifyGate::current();
    if (is_nested || gate == nullptr || keys.highestPriorityTypeId() != gate->backend)
      return nullptr;
    return gate->backend == c10::DispatchKey::CPU && at::in_parallel_region() ? nullptr : gate;
  }

  static void tell_layers(const Target& target, const at::Tensor& result) {
    if (target.traits.major != nullptr) Layer::after_op(*target.traits.major, result);
  }

  static WriteRole role_of(const c10::OperatorHandle& op, const OpTraits& traits) {
    const bool writes = op.schema().is_mutable();
    const bool passes_on = traits.is_pointwise || traits.only_copies;
    return {&op.schema(),
            detail::hash_text(c10::toString(op.operator_name())),
            writes      ? Histories::kKnown
            : passes_on ? Histories::kReceived
                        : std::uint8_t{0},
            writes && traits.only_copies,
            traits.is_by_members,
            traits.is_aten && traits.is_random};
  }

  template <class Argument>
  static std::uint8_t hints_of(const Writes& writes, const Argument& argument) noexcept {
    if constexpr (std::same_as<Argument, at::Tensor>) return writes.histories.hints(argument);
    if constexpr (std::same_as<Argument, at::ITensorListRef>)
      return argument.empty() ? 0 : writes.histories.hints(argument.front());
    return 0;
  }

  /// Whether `Writes` or a layer may want to see the arguments.
  template <class... Arguments>
  static bool is_followed(const Target& target, const Arguments&... arguments) noexcept {
    const Writes* writes = Writes::current();
    return Layer::is_comparing() ||
           (writes != nullptr && (target.role.is_random ||
                                  ((hints_of(*writes, arguments) | ...) & target.role.hints) != 0));
  }

  /// The kernel for any op. It verifies those that are due.
  class Boxed final : public c10::OperatorKernel {
   public:
    explicit Boxed(const Target& target) noexcept : target_(target) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) const {
      const bool is_nested = detail::ReentryGuard::inside();
      if (is_nested) return run(op, below(keys), stack, true);
      const std::size_t base = stack->size() - op.schema().arguments().size();
      if (Layer::is_comparing())
        Layer::before_op(target_.role.hash, c10::ArrayRef(*stack).slice(base));
      Writes* writes = Writes::current();
      const auto source = writes != nullptr
                              ? writes->before_op(target_.role, c10::ArrayRef(*stack).slice(base))
                              : std::nullopt;
      run(op, below(keys), stack, false);
      if (source && stack->size() > base) writes->after_op(*source, (*stack)[base]);
    }

   private:
    void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
             bool is_nested) const {
      const VerifyGate* gate = gate_for(keys, is_nested);
      std::optional<VerifyGate::Stop> stop = std::exchange(counted_as(), std::nullopt);
      if (gate == nullptr) return op.redispatchBoxed(keys, stack);
      if (!stop) stop = gate->count(target_.kind);
      if (target_.traits.has_hidden_state && gate->device.is_cuda())
        RerunContext::may_rewind = false;

      const detail::ReentryGuard reentry;
      const std::size_t base = stack->size() - op.schema().arguments().size();
      const auto values = [&] { return c10::ArrayRef(*stack).slice(base); };
      const auto first = [&] { op.redispatchBoxed(keys, stack); };
      if (stop) {
        AtenCall again(op, target_.traits, keys, gate->device, gate->scratch_bytes);
        gate->pass(
            *stop, target_.kind, op.schema().is_mutable(), again,
            [&](detail::OpCall& call, std::uint64_t turn) {
              return again.describe(call, values(), turn);
            },
            first, [&](detail::OpCall& call) { return again.complete(call, values()); },
            [&] {
              return [&, measure = OpMeasure(op.schema(), target_.traits, gate->device,
                                             gate->scratch_bytes, values())]() mutable {
                return measure.finish(values());
              };
            });
      } else {
        first();
      }
      if (!values().empty() && values()[0].isTensor()) tell_layers(target_, values()[0].toTensor());
    }

    const Target& target_;
  };

  /// The kernel for the ops of a frequent signature. It boxes their arguments only if they stop or
  /// are followed, since boxing takes over 100 ns.
  template <class Signature>
  class Unboxed;

  template <class Result, class... Arguments>
  class Unboxed<Result(Arguments...)> {
   public:
    explicit Unboxed(const Target& target)
        : target_(target), op_(target.op.typed<Result(Arguments...)>()) {}

    Result operator()(c10::DispatchKeySet keys, Arguments... arguments) const {
      keys = below(keys);
      bool& is_nested = detail::ReentryGuard::inside();
      const VerifyGate* gate = gate_for(keys, is_nested);
      const bool is_wanted = !is_nested && is_followed(target_, arguments...);
      if (gate == nullptr && !is_wanted)
        return op_.redispatch(keys, std::forward<Arguments>(arguments)...);
      const auto stop = is_wanted ? std::nullopt : gate->count(target_.kind);
      if (is_wanted || stop) {
        counted_as() = stop;
        return target_.boxed.template call<Result, Arguments...>(
            target_.op, keys, std::forward<Arguments>(arguments)...);
      }
      const detail::ReentryGuard reentry(is_nested);
      if constexpr (std::is_void_v<Result>) {
        op_.redispatch(keys, std::forward<Arguments>(arguments)...);
      } else {
        Result result = op_.redispatch(keys, std::forward<Arguments>(arguments)...);
        if constexpr (std::same_as<std::remove_cvref_t<Result>, at::Tensor>) {
          tell_layers(target_, result);
        } else {
          tell_layers(target_, std::get<0>(result));
        }
        return result;
      }
    }

    static bool install(torch::Library& library, const Target& target) {
      std::optional<Unboxed> kernel;
      try {
        kernel.emplace(target);
      } catch (const c10::Error&) {
        return false;  // One schema may stand for two signatures, as with lists of tensors.
      }
      library.impl(c10::toString(target.op.operator_name()).c_str(), std::move(*kernel));
      return true;
    }

   private:
    const Target& target_;
    c10::TypedOperatorHandle<Result(Arguments...)> op_;
  };

  /// A schema without its names, from which torch derives the signature in C++.
  static std::string types_of(const c10::FunctionSchema& schema) {
    std::string text;
    for (const auto* list : {&schema.arguments(), &schema.returns()}) {
      for (const c10::Argument& each : *list)
        text += each.real_type()->str() + (each.alias_info() != nullptr ? "!," : ",");
      text += ';';
    }
    return text;
  }

  template <class... Ops>
  static std::multimap<std::string, Installer> installers_like() {
    const auto types = [](const char* name, const char* overload) {
      return types_of(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).schema());
    };
    return {{types(Ops::name, Ops::overload_name), &Unboxed<typename Ops::schema>::install}...};
  }

  /// One op of each signature that a step calls often.
  static std::multimap<std::string, Installer> unboxed_installers() {
    using namespace at::_ops;
    return installers_like<neg, sqrt_, mm, mm_out, mul__Tensor, add_Tensor, add__Tensor, mul_Scalar,
                           fill__Scalar, copy_, at::_ops::clone, addmm, addmm_out, addcdiv_, gelu,
                           gelu_backward, threshold_backward, sum_dim_IntList, cat, _softmax,
                           slice_backward, native_layer_norm, native_layer_norm_backward>();
  }

  /// An op has room for one kernel at this key, and those that choose a backend have theirs.
  static void hook(const c10::OperatorHandle& op, const OpTraits& traits) {
    constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
    if (op.hasKernelForDispatchKey(kKey)) return;
    Registry& all = registry();
    const std::string& name = op.schema().name();
    const std::string space = name.substr(0, name.find(':'));
    torch::Library& library =
        all.libraries.try_emplace(space, torch::Library::IMPL, space, kKey, __FILE__, __LINE__)
            .first->second;
    const std::string full_name = c10::toString(op.operator_name());
    Target& target = all.targets.emplace_back(Target{
        op, traits, VerifyGate::kind_named(full_name, traits.is_gemm()), role_of(op, traits)});
    target.kind.twins = traits.twins();
    if (!traits.is_aten) Census::exempt(name);
    const auto [first, last] =
        all.installers.equal_range(traits.is_aten ? types_of(op.schema()) : "");
    if (first != last) {
      target.boxed = c10::KernelFunction::makeFromBoxedKernel(
          c10::BoxedKernel::makeFromFunctor(std::make_unique<Boxed>(target)));
    }
    if (std::none_of(first, last, [&](const auto& each) { return each.second(library, target); })) {
      library.impl(full_name.c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Boxed>(target)));
    }
  }
};

}  // namespace sdcwatch::pytorch
