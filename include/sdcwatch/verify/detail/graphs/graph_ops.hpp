#pragma once

// What the verifier does about operations inside CUDA graphs. No hook sees a graph's launch, so
// those operations are counted and their shapes are noted while the graph is captured.

#include <sdcwatch/verify/detail/check/op_checker.hpp>

namespace sdcwatch::detail {

/// The work that graphs repeat in each step. Every captured operation is taken to run once a step.
class GraphWork {
 public:
  struct Work {
    OpWork gemms;
    OpWork others;

    [[nodiscard]] std::uint64_t calls() const noexcept {
      return static_cast<std::uint64_t>(gemms.ops + others.ops);
    }
  };

  /// Adds an operation that is being captured. Any thread may call it.
  void add(bool is_gemm, const OpWork& work) {
    const std::lock_guard lock(mutex_);
    (is_gemm ? captured_.gemms : captured_.others) += work;
  }

  /// Returns the work of the largest capture so far. A job may capture its graphs anew, so captures
  /// of different steps do not add up.
  Work end_step() {
    const std::lock_guard lock(mutex_);
    if (captured_.calls() > largest_.calls()) largest_ = captured_;
    captured_ = {};
    return largest_;
  }

 private:
  std::mutex mutex_;
  Work captured_;
  Work largest_;
};

/// Tests the card, between launches, on the shapes of the GEMMs that graphs run. The operands are
/// synthetic, since a graph's buffers may have been freed, and reading them would end the job. Not
/// thread-safe.
class GraphShapes {
 public:
  explicit GraphShapes(OpChecker& checker) noexcept : checker_(checker) {}

  [[nodiscard]] bool empty() const noexcept { return models_.empty(); }
  void clear() noexcept { models_.clear(); }

  /// Notes the shape of a call that is being captured, if it is a new plain GEMM.
  void add(const OpCall& call, const Rerun& rerun) {
    if (!call.is_plain_gemm() || !call.is_separable() || models_.size() == kMaxShapes) return;
    // A stand-in may run another kernel, so it gets a signature and a profile of its own.
    OpCall stand_in = call;
    stand_in.setting = ~call.setting;
    OpCheck model = checker_.new_check(stand_in, rerun, call.name + " of a CUDA graph");
    model.rerun = rerun.stand_in();
    const auto is_alike = [&](const OpCheck& other) {
      return other.entry.signature == model.entry.signature;
    };
    if (model.rerun && model.profile->has_bound() && std::ranges::none_of(models_, is_alike))
      models_.push_back(std::move(model));
  }

  /// The shape whose turn it is. Pass it to `test`, and then release its `rerun`.
  OpCheck next(std::uint64_t step, Stream stream) {
    OpCheck model = models_[tests_++ % models_.size()];
    model.entry.step = step;
    model.call.stream = stream;
    return model;
  }

  /// Queues one test. Rounds over the shapes alternate between second runs and known answers.
  void test(const OpCheck& model) {
    Rerun& rerun = *model.rerun;
    if (!model.profile->take_sample() || checker_.run_probe(model, rerun)) return;
    const bool wants_known_answer = (tests_ - 1) / models_.size() % 2 != 0;
    if (!wants_known_answer || !checker_.run_known_answer(model, rerun))
      checker_.run_synthetic(model, rerun, model.profile->transform());
  }

 private:
  static constexpr std::size_t kMaxShapes = 256;

  OpChecker& checker_;
  std::vector<OpCheck> models_;
  std::uint64_t tests_ = 0;
};

}  // namespace sdcwatch::detail
