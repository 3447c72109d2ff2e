#pragma once

#include <initializer_list>
#include <sdcwatch/monitor/monitor.hpp>
#include <sdcwatch/verify/detail/check/host_executor.hpp>
#include <sdcwatch/verify/detail/op/callable_rerun.hpp>
#include <sdcwatch/verify/detail/op_verifier.hpp>

namespace sdcwatch {
namespace cuda {
class Graph;
}

/// Runs a job's operations, and a sample of them again, within its monitor's `Config::budget`.
/// This one works in host memory; `cuda::Verifier` works in a GPU's. docs/verify.md is the manual.
///
/// The callable of an operation may be called many times, always before the call returns. It must
/// read and write only the addresses that it is given, and queue its work in `stream`. What its
/// first call throws passes through. Any thread may use a verifier.
///
/// A callable may take the stream as a last argument. Only such a one is verified inside a
/// `cuda::Graph`. There it is copied, and called after replays for as long as the graph lives, so
/// it must hold by value all that it uses.
class Verifier {
 public:
  /// Throws `ConfigError` if the monitor has one already, or watches a GPU.
  explicit Verifier(Monitor& monitor) : Verifier(monitor, host_executor(monitor)) {}
  Verifier(const Verifier&) = delete;
  Verifier& operator=(const Verifier&) = delete;
  virtual ~Verifier() {
    if (!verifier_->recorder().forked()) verifier_->recorder().guarded([&] { verifier_->close(); });
  }

  /// `multiply(a, b, d)` computes `gemm` on the matrices at those addresses. Calls with the same
  /// name and shapes must give the same bits for the same operands.
  template <detail::Launches<const void*, const void*, void*> Multiply>
  void gemm(std::string_view name, const Gemm& gemm, Multiply&& multiply, Stream stream = nullptr) {
    watch(
        name, true, stream,
        {const_cast<void*>(gemm.a.data), const_cast<void*>(gemm.b.data),
         const_cast<void*>(gemm.d.data)},
        [&](detail::OpCall& call) { detail::describe_gemm(call, gemm); }, multiply,
        [](auto& callable, const detail::Addresses& at,
           auto... in) -> decltype(callable(at[0], at[1], at[2], in...)) {
          return callable(at[0], at[1], at[2], in...);
        });
  }

  /// `operation(addresses)` works on at most 48 buffers, whose addresses come in their order.
  template <detail::Launches<std::span<void* const>> Operation>
  void run(std::string_view name, std::initializer_list<Buffer> buffers, Operation&& operation,
           Stream stream = nullptr) {
    if (buffers.size() > detail::kMaxOperands)
      throw ConfigError(
          fmt::format("'{}' may have {} buffers at most", name, detail::kMaxOperands));
    detail::Addresses own{};
    std::ranges::transform(buffers, own.begin(),
                           [](const Buffer& b) { return const_cast<void*>(b.tensor.data); });
    const auto describe = [&](detail::OpCall& call) {
      for (const Buffer& buffer : buffers)
        call.add(detail::as_matrix(buffer.tensor), buffer.access);
    };
    watch(name, false, stream, own, describe, operation,
          [count = buffers.size()](auto& callable, const detail::Addresses& at, auto... in)
              -> decltype(callable(std::span<void* const>(at), in...)) {
            return callable(std::span<void* const>(at).first(count), in...);
          });
  }

 protected:
  Verifier(Monitor& monitor, std::unique_ptr<detail::Executor> executor)
      : verifier_(detail::OpVerifier::start(recorder_of(monitor), std::move(executor),
                                            detail::OpVerifier::Allocation::kAtOnce)) {}

  static const std::shared_ptr<detail::Recorder>& recorder_of(const Monitor& monitor) {
    monitor.require_own_process();
    return monitor.recorder_;
  }

 private:
  friend cuda::Graph;

  static std::unique_ptr<detail::Executor> host_executor(const Monitor& monitor) {
    if (recorder_of(monitor)->shared().device)
      throw ConfigError("a cuda::Monitor needs a cuda::Verifier, since this one reads on the host");
    return std::make_unique<detail::HostExecutor>();
  }

  /// `apply(callable, addresses)` or `apply(callable, addresses, stream)` calls the callable.
  template <class Describe, class Callable, class Apply>
  void watch(std::string_view name, bool is_gemm, Stream stream, const detail::Addresses& own,
             const Describe& describe, Callable& callable, Apply apply) {
    detail::CallableRerun<Callable&, Apply> again(callable, apply);
    verifier_->watch(
        is_gemm, stream, again,
        [&](detail::OpCall& call) {
          call.name = name;
          describe(call);
          return call.count != 0;
        },
        [&](detail::OpCall* /*call*/) {
          detail::Addresses at = own;
          again.run(at, stream);
          return true;
        });
  }

  std::shared_ptr<detail::OpVerifier> verifier_;
};

}  // namespace sdcwatch
