#pragma once

// All that a further run needs besides its arguments, to compute what the first did: the thread's
// dispatch keys, torch's settings and the generator's state. And it shows what it leaves unwritten.

#include <ATen/core/Generator.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/Exceptions.h>
#include <torch/library.h>

#include "../core/tensors.hpp"
#include "op_settings.hpp"

namespace sdcwatch::pytorch {

/// Fills every tensor that a further run allocates with ones, as `Operand::is_poisoned` needs.
/// Without that, rows past a grouped GEMM's last offset would pass for a mismatch. It takes a
/// dispatch key that nothing else uses, and that is on in those runs alone.
class Poison {
 public:
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

  static void install() {
    auto* all = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    all->fallback(torch::CppFunction::makeFallthrough());
    auto* aten = new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
    for (const char* name : {"empty.memory_format", "empty_strided", "resize_"})
      aten->impl(name, torch::CppFunction::makeFromBoxedFunction<&allocate>());
  }

 private:
  static void allocate(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const c10::IValue& first = (*stack)[stack->size() - op.schema().arguments().size()];
    const bool is_fresh = !first.isTensor() || (first.toTensor().has_storage() &&
                                                first.toTensor().storage().nbytes() == 0);
    const c10::impl::ExcludeDispatchKeyGuard once(kKey);
    op.callBoxed(stack);
    const at::Tensor& tensor = stack->back().toTensor();
    if (!is_fresh || !is_readable(tensor) || tensor.numel() == 0) return;
    const c10::Storage& memory = tensor.storage();
    if (tensor.is_cpu()) {
      std::memset(memory.mutable_data(), 0xff, memory.nbytes());
    } else {
      at::for_blob(memory.mutable_data(), static_cast<std::int64_t>(memory.nbytes()))
          .options(tensor.options().dtype(at::kByte))
          .target_device(tensor.device())
          .make_tensor()
          .fill_(0xff);
    }
  }
};

/// Call it with the GIL, for what Python has raised in a further run. An interrupt or an exit comes
/// from a signal's handler, and is the job's: it is raised again as soon as the job runs any
/// Python.
[[noreturn]] inline void pass_on(const pybind11::error_already_set& error) {
  if (error.matches(PyExc_Exception)) throw Error(error.what());
  const auto raise = [](void* kept) {
    std::unique_ptr<pybind11::error_already_set>(static_cast<pybind11::error_already_set*>(kept))
        ->restore();
    return -1;
  };
  Py_AddPendingCall(raise, new pybind11::error_already_set(error));
  throw detail::CheckSkipped("it was interrupted", detail::Obstacle::kNone);
}

/// The circumstances of one call. Make it just before the job's own run.
class RerunContext {
 public:
  /// `generator` is the one that the call may draw from, if any. A call that `takes_generator` can
  /// be given a private copy, and for any other the job's own is wound back for a moment.
  /// In a CUDA graph the state is not known, so a call that does draw cannot be repeated.
  RerunContext(const detail::OpCall& call, c10::Device device, bool poisons,
               std::optional<at::Generator> generator = {}, bool takes_generator = false)
      : device_(device),
        settings_(settings_hash(device)),
        keys_(c10::impl::tls_local_dispatch_key_set()),
        generator_(std::move(generator)),
        takes_generator_(takes_generator) {
    keys_.excluded_ = keys_.excluded_ | c10::python_ks;
    keys_.included_ = keys_.included_ - c10::python_ks;
    if (poisons) keys_.included_ = keys_.included_.add(Poison::kKey);
    if (generator_ && !call.is_in_graph) before_ = state_of(*generator_);
  }

  static at::Generator default_generator(c10::Device device) {
    return at::globalContext().defaultGenerator(device);
  }

  /// False for good once that could change what the job draws: another thread has been seen to
  /// draw, or cuDNN runs an RNN, whose dropout is seeded anew whenever the generator is set.
  static inline std::atomic<bool> may_rewind = true;

  [[nodiscard]] std::uint64_t settings() const noexcept { return settings_; }

  /// Call it just after the job's own run. Returns a hash of the random numbers that it drew.
  std::uint64_t after_first_run() {
    if (!generator_ || !before_.defined()) return 0;
    after_ = state_of(*generator_);
    if (bytes_of(after_) != bytes_of(before_)) return detail::hash_text(bytes_of(before_));
    generator_.reset();
    return 0;
  }

  /// Calls `run(std::optional<at::Generator>)`, with the generator to pass if the call takes one.
  template <class Run>
  void rerun(Stream stream, Run&& run) {
    if (settings_hash(device_) != settings_)
      throw detail::CheckSkipped("torch's settings have changed", detail::Obstacle::kNone);
    c10::OptionalStreamGuard elsewhere;
    if (stream != current_stream(device_)) elsewhere.reset_stream(outside_stream(device_, stream));
    const c10::impl::ForceDispatchKeyGuard as_then(keys_);
    if (!generator_) return run(std::optional<at::Generator>());
    if (!takes_generator_ && !may_rewind)
      throw detail::CheckSkipped("its generator must not be set", detail::Obstacle::kHiddenState);
    const at::Tensor start = before_.defined() ? before_ : state_of(*generator_);
    const Rewound rewound(takes_generator_ ? generator_->clone() : *generator_, start);
    run(std::optional(rewound.generator));
    const at::Tensor end = state_of(rewound.generator);
    if (!before_.defined()) {
      if (bytes_of(end) == bytes_of(start)) return generator_.reset();
      throw detail::CheckSkipped("it draws random numbers", detail::Obstacle::kGraph);
    }
    if (bytes_of(end) == bytes_of(after_)) return;
    may_rewind = false;
    throw detail::CheckSkipped("another thread draws random numbers",
                               detail::Obstacle::kHiddenState);
  }

 private:
  /// Gives a generator an earlier state for a scope.
  struct Rewound {
    Rewound(at::Generator which, const at::Tensor& earlier)
        : generator(std::move(which)), now(state_of(generator)) {
      set(earlier);
    }
    Rewound(const Rewound&) = delete;
    Rewound& operator=(const Rewound&) = delete;
    ~Rewound() { set(now); }

    void set(const at::Tensor& state) {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    }

    at::Generator generator;
    at::Tensor now;
  };

  static at::Tensor state_of(at::Generator generator) {
    const std::lock_guard lock(generator.mutex());
    return generator.get_state();
  }

  static std::string_view bytes_of(const at::Tensor& state) {
    return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
  }

  c10::Device device_;
  std::uint64_t settings_;
  c10::impl::LocalDispatchKeySet keys_;
  std::optional<at::Generator> generator_;
  bool takes_generator_;
  at::Tensor before_;
  at::Tensor after_;
};

}  // namespace sdcwatch::pytorch
