#pragma once

// Verifies the operations that hooks tell it of: it picks them, and chooses their experiments.

#include <sdcwatch/monitor/detail/record/recorder.hpp>
#include <sdcwatch/verify/detail/check/check_queue.hpp>
#include <sdcwatch/verify/detail/op/op_meter.hpp>
#include <sdcwatch/verify/detail/op/op_sampler.hpp>
#include <thread>

namespace sdcwatch::detail {

/// Marks this thread as inside an operation, so that a hook beneath does not count it again.
class ReentryGuard {
 public:
  /// `flag` is `inside()`, for a caller that has looked it up already.
  explicit ReentryGuard(bool& flag = inside()) noexcept
      : is_outermost(!std::exchange(flag, true)), flag_(flag) {}
  ReentryGuard(const ReentryGuard&) = delete;
  ReentryGuard& operator=(const ReentryGuard&) = delete;
  ~ReentryGuard() { flag_ = !is_outermost; }

  /// In a shared library each look-up is a call, which the compiler repeats if it sees this body.
  [[gnu::noinline]] static bool& inside() noexcept {
    static thread_local bool value = false;
    return value;
  }

  const bool is_outermost;

 private:
  bool& flag_;
};

/// All of an engine that an operation touches unless it is due. It takes no lock, allocates nothing
/// and makes no CUDA call. A hook may keep it after the engine is gone.
struct OpGate {
  OpSampler schedule;
  OpMeter meter;
  std::atomic<bool> awaits_a_call = false;  ///< The further runs of a mismatch do.

  /// Whether the engine must be told of the operation with this number from `OpSampler::count`.
  [[nodiscard]] bool stops(bool is_gemm, std::uint64_t number) const noexcept {
    return schedule.may_pick(is_gemm, number) || awaits_a_call.load(std::memory_order_relaxed);
  }
};

/// Thread-safe. No thread waits for another: what finds the engine busy goes unchecked.
class OpVerifier final : public StepFollower {
 public:
  /// When the arena is allocated, and so how much of the free memory it may take.
  enum class Timing : std::uint8_t { kAtOnce, kAfterFirstStep };

  static std::shared_ptr<OpVerifier> start(const std::shared_ptr<Recorder>& recorder,
                                           std::unique_ptr<Executor> executor, Timing timing) {
    std::shared_ptr<OpVerifier> engine(new OpVerifier(recorder, std::move(executor), timing));
    recorder->set_follower(engine);
    const Config& config = recorder->shared().config;
    if (timing == Timing::kAtOnce && given_verify(config).value_or(config.budget) > 0)
      engine->allocate();
    engine->begin_step(recorder->shared().step);
    return engine;
  }

  [[nodiscard]] Recorder& recorder() const noexcept { return *recorder_; }

  [[nodiscard]] bool is_on_gpu() const noexcept { return lab_.executor().is_on_gpu(); }

  [[nodiscard]] const std::shared_ptr<OpGate>& gate() const noexcept { return gate_; }

  /// Counts an operation, and verifies it if it is due. Only then is `describe(call)` called, which
  /// returns false for one that is out of reach.
  ///
  /// `first(call)` is the job's own run, and is called exactly once. Its exceptions pass through.
  /// Unless `call` is null, it may add the results that it allocates, and returns false if there is
  /// nothing to verify after all.
  template <class Describe, class First>
  void watch(bool is_gemm, Stream stream, Rerun& rerun, Describe&& describe, First&& first) {
    const ReentryGuard nesting;
    if (!nesting.is_outermost || !active_.load(std::memory_order_relaxed)) {
      first(static_cast<OpCall*>(nullptr));
      return;
    }
    const Pick picked = pick(is_gemm, stream);
    MeanWork& mean = mean_work_[is_gemm ? 1 : 0];
    const auto describe_and_learn = [&](OpCall& call) {
      if (!describe(call)) return false;
      mean.learn(call);
      return true;
    };
    run(picked, stream, rerun, describe_and_learn, first);
    meter_for(picked).add(is_gemm ? OpMeter::kGemm : OpMeter::kOther, mean.of_one());
  }

  // `watch` in three parts, for a hook that knows each operation's work. It holds a `ReentryGuard`.

  /// Counts the operation, unless the gate has given it a `number`.
  Pick pick(bool is_gemm, Stream stream, std::optional<std::uint64_t> number = {}) noexcept {
    Pick pick;
    recorder_->guarded([&] {
      if (lab_.executor().is_capturing_graph(stream)) {
        pick = {is_gemm && active_ ? Pick::kAttend : Pick::kNothing, 0, true};
        return;
      }
      OpSampler& schedule = gate_->schedule;
      pick = schedule.pick(is_gemm, number ? *number : schedule.count(is_gemm), recorder_->order());
      if (!has_arena_) pick.task = Pick::kNothing;
      picked_ += pick ? 1 : 0;
      if (!pick && gate_->awaits_a_call) pick.task = Pick::kAttend;
    });
    return pick;
  }

  template <class Describe, class First>
  void run(Pick picked, Stream stream, Rerun& rerun, Describe&& describe, First&& first) {
    if (!picked) {
      first(static_cast<OpCall*>(nullptr));
      return;
    }
    const Stopwatch timed(recorder_->shared().account(CostPart::kVerifying));
    const auto jobs_own = [&](OpCall* call) {
      const Stopwatch paused(nullptr);
      return first(call);
    };
    OpCall call;
    call.stream = stream;
    bool described = false;
    recorder_->guarded([&] { described = describe(call); });
    if (described) return verify(picked, call, rerun, [&] { return jobs_own(&call); });
    jobs_own(nullptr);
  }

  [[nodiscard]] OpMeter& meter_for(Pick picked) noexcept {
    return picked.is_captured ? captured_ : gate_->meter;
  }

  void count_operations(Demand& demand) override {
    // A job may capture its graphs anew, so their operations do not add up over the steps.
    const std::array<OpWork, 3> captured = captured_.take();
    const auto count =
        static_cast<std::uint64_t>(captured[0].ops + captured[1].ops + captured[2].ops);
    if (count > in_graphs_) {
      in_graphs_ = count;
      work_in_graphs_ = captured;
      gemms_in_graphs_ = captured[OpMeter::kGemm].ops;
    }
    for (const auto& work : {gate_->meter.take(), work_in_graphs_}) {
      demand.gemms += work[OpMeter::kGemm];
      demand.other_ops += work[OpMeter::kOther];
      demand.out_of_reach += work[OpMeter::kOutOfReach];
    }
  }

  void end_step(Stream stream) override {
    const ReentryGuard nesting;
    const Turn turn(busy_);
    const std::uint64_t step = recorder_->shared().step;
    if (!turn) return;
    const Stopwatch timed(recorder_->shared().account(CostPart::kVerifying));
    const bool was_active = active_;
    const std::uint64_t seen = begin_step(step + 1);
    if (!was_active) return;
    lab_.effort.seen += seen;
    if (lab_.executor().is_capturing_graph(stream)) return;
    // An optimizer's state is made in the first step, so a later one has the peak.
    if (!allocated_ && (!lab_.executor().is_on_gpu() || ++steps_ended_ == 3)) allocate();
    lab_.executor().on_own_device([&] {
      if (has_arena_) drill(step, stream);
      lab_.end_step(stream);
    });
    gate_->awaits_a_call = lab_.awaits_a_call();
    count_graphed();
    if (picked_ != 0 || lab_.effort.nanoseconds != 0 || step % 64 == 0) report(step);
  }

  /// It queues nothing more, and waits a while for what is queued.
  void close() override {
    const Turn turn(busy_);
    if (!turn || !active_.exchange(false)) return;
    const SharedState& channel = recorder_->shared();
    const auto deadline = std::chrono::steady_clock::now() + channel.config.close_timeout / 4;
    for (lab_.collect(); !lab_.is_idle() && std::chrono::steady_clock::now() < deadline;
         lab_.collect())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lab_.give_up();
    graphed_.clear();
    lab_.effort.seen += gate_->schedule.begin_step(0, {}, false, 0, 0);
    count_graphed();
    report(std::max(channel.step.load(), channel.config.first_step + 1) - 1);
  }

 private:
  static constexpr std::uint64_t kTrialsPerAnswer = 4;
  static constexpr std::size_t kMaxHabits = 1 << 14;
  static constexpr std::size_t kMaxGraphed = 256;

  class Turn {
   public:
    explicit Turn(std::atomic<bool>& busy) noexcept
        : busy_(busy.exchange(true) ? nullptr : &busy) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      if (busy_ != nullptr) *busy_ = false;
    }
    explicit operator bool() const noexcept { return busy_ != nullptr; }

   private:
    std::atomic<bool>* busy_;
  };

  OpVerifier(std::shared_ptr<Recorder> recorder, std::unique_ptr<Executor> executor, Timing timing)
      : recorder_(std::move(recorder)),
        timing_(timing),
        platform_(executor->platform()),
        lab_(recorder_->shared(), std::move(executor)) {}

  template <class First>
  void verify(Pick pick, OpCall& call, Rerun& rerun, First&& first) {
    const Turn turn(busy_);
    std::optional<Lab::Experiment> experiment;
    bool captured = false;
    bool hunted = false;
    const bool ready =
        turn && attempt(call, [&] {
          captured = lab_.executor().is_capturing_graph(call.stream);
          if (captured) return;
          lab_.collect();
          hunted = lab_.hunts(call);
          picked_ += hunted && pick.task == Pick::kAttend ? 1 : 0;
          if (hunted) pick.task = Pick::kTrial;
          if (pick.task == Pick::kAttend || !call.is_separable() || !lab_.has_boards()) return;
          experiment.emplace(lab_, call.stream).preserve(call);
          experiment->toggle_clock();
        });
    if (!first() || !ready) return;
    attempt(call, [&] {
      if (captured) return remember(call, rerun);
      const std::uint64_t kind = call.signature(platform_);
      std::optional<Subject> tried;
      if (experiment && call.is_separable())
        tried = complete(*experiment, pick, call, rerun, hunted);
      experiment.reset();
      const auto follow_up = [&] {
        lab_.collect();
        lab_.offer(call, kind, rerun);
      };
      follow_up();
      if (tried && probe(*tried, rerun)) follow_up();
      if (tried && ++gemm_trials_ % kTrialsPerAnswer == 0 && ask(*tried, rerun)) follow_up();
    });
    gate_->awaits_a_call = lab_.awaits_a_call();
  }

  void allocate() {
    allocated_ = true;
    // Once the job has had its peak, the arena may take more of what is left.
    lab_.allocate(timing_ == Timing::kAtOnce ? 16 : 2);
    has_arena_ = lab_.has_arena();
    if (has_arena_) return;
    constexpr std::string_view kWhy = "nothing is verified: the job leaves no memory for it";
    warn(fmt::format("rank {}: {}", recorder_->shared().identity.rank, kWhy));
    recorder_->note_unwatched(kWhy);
  }

  [[nodiscard]] VerifyShares shares_in(std::uint64_t step) const {
    const SharedState& channel = recorder_->shared();
    const VerifyShares planned = channel.budget.plan().verify;
    const auto share = [&](double own) {
      return channel.control.verify(step, given_verify(channel.config).value_or(own));
    };
    return {share(planned.gemms), share(planned.others)};
  }

  std::uint64_t begin_step(std::uint64_t step) {
    SharedState& channel = recorder_->shared();
    const VerifyShares shares = shares_in(step);
    if (shares.gemms > 0 && !recorder_->closed()) active_ = true;
    return gate_->schedule.begin_step(step, shares, given_verify(channel.config).has_value(),
                                      channel.config.checksums, channel.scent.exchange(0));
  }

  /// False if the work was cut short.
  template <class Work>
  bool attempt(const OpCall& call, Work&& work) noexcept {
    bool done = false;
    recorder_->guarded([&] {
      try {
        work();
        done = true;
      } catch (const CheckSkipped& why) {
        if (std::exchange(warned_, true)) return;
        warn(
            fmt::format("rank {}: a check of {} ({}) is skipped, since {}; the verdict's coverage "
                        "counts such cases",
                        recorder_->shared().identity.rank, call.name, call.shape(), why.what()));
      }
    });
    return done;
  }

  Subject subject_of(const OpCall& call, const Rerun& rerun, std::string site) {
    const std::uint64_t kind = call.signature(platform_);
    if (habits_.size() == kMaxHabits) habits_.clear();
    std::shared_ptr<OpProfile>& habit = habits_[kind];
    if (!habit) habit = std::make_shared<OpProfile>(call);
    if (site.size() > kMaxTextBytes) site.erase(0, site.size() - kMaxTextBytes);
    return {{.step = recorder_->shared().step,
             .signature = kind,
             .op_key = call.op_key(platform_),
             .site = std::move(site)},
            call,
            habit,
            rerun.keep()};
  }

  /// Gives the subject if it was a trial of a GEMM, which made-up operands may follow.
  std::optional<Subject> complete(Lab::Experiment& experiment, Pick pick, const OpCall& call,
                                  Rerun& rerun, bool hunted) {
    experiment.toggle_clock();
    Subject subject = subject_of(call, rerun,
                                 fmt::format("{} #{}{}{}", call.name, pick.number,
                                             call.place.empty() ? "" : " in ", call.place));
    OpProfile& habit = *subject.habit;
    if (!habit.take_sample()) return std::nullopt;
    const bool has_bound = call.gemm && habit.has_formula();
    if (pick.task == Pick::kChecksum) {
      if (!has_bound) return std::nullopt;
      subject.trial.method = CheckMethod::kChecksum;
      experiment.check_sums(call);
      experiment.submit(std::move(subject));
      return std::nullopt;
    }
    const Transform transform = subject.trial.transform = habit.transform();
    subject.trial.method = transform == 0       ? CheckMethod::kRepeat
                           : transform == kRoll ? CheckMethod::kRolled
                                                : CheckMethod::kRescaled;
    experiment.run_again(call, rerun, transform);
    if (has_bound && (call.gemm->accumulation != Accumulation::kUnknown || habit.sums_widely()))
      experiment.check_bound(call, mix(subject.trial.step, pick.number));
    hunted ? experiment.submit_with_inquiry(subject, rerun) : experiment.submit(subject);
    return call.gemm ? std::optional(std::move(subject)) : std::nullopt;
  }

  /// Where shapes never come back, few are worth it.
  bool probe(const Subject& subject, Rerun& rerun) {
    if (probes_ >= 64 + gemm_trials_ / 8) return false;
    const Transform transform = subject.habit->take_probe();
    if (transform == 0) return false;
    ++probes_;
    try {
      try_made_up(subject, rerun, transform);
    } catch (...) {
      subject.habit->end_probe();  // There may be room another time.
      throw;
    }
    return true;
  }

  bool ask(Subject subject, Rerun& rerun) {
    if (!subject.habit->has_answer()) return false;
    subject.trial.seed = subject.habit->next_seed();
    try_made_up(std::move(subject), rerun, std::nullopt);
    return true;
  }

  /// Without `transform`, it asks for a known answer.
  void try_made_up(Subject subject, Rerun& rerun, std::optional<Transform> transform) {
    Lab::Experiment experiment(lab_, subject.call.stream);
    subject.call = experiment.make_up(subject.call, rerun, !transform, subject.trial.seed);
    subject.trial.method = transform ? CheckMethod::kProbe : CheckMethod::kKnownAnswer;
    subject.trial.transform = transform.value_or(0);
    transform ? experiment.run_again(subject.call, rerun, *transform)
              : experiment.check_answer(subject.call);
    experiment.submit(std::move(subject));
  }

  void remember(const OpCall& call, const Rerun& rerun) {
    if (!call.is_plain_gemm() || !call.is_separable() || graphed_.size() == kMaxGraphed) return;
    // A stand-in may run another kernel, so what is exact for it says nothing of the job's calls.
    OpCall model = call;
    model.setting = ~call.setting;
    Subject subject = subject_of(model, rerun, call.name + " of a CUDA graph");
    subject.kept = rerun.stand_in();
    const auto is_alike = [&](const Subject& other) {
      return other.trial.signature == subject.trial.signature;
    };
    if (subject.kept && subject.habit->has_formula() && std::ranges::none_of(graphed_, is_alike))
      graphed_.push_back(std::move(subject));
  }

  /// Tests the card on the shapes of the GEMMs that graphs replay. Their buffers may have been
  /// freed, and reading those would end the job, so the operands are made up.
  void drill(std::uint64_t step, Stream stream) {
    if (graphed_.empty()) return;
    const double share = shares_in(step).gemms;
    // A drill runs its GEMM twice, and so costs as much as two planned checks.
    const double rate = given_verify(recorder_->shared().config)
                            ? OpSampler::rate_of(in_graphs_, share)
                            : share * gemms_in_graphs_ / 2;
    for (auto due = OpSampler::due_of(rate, step); due != 0 && lab_.has_boards(); --due) {
      Subject subject = graphed_[drills_ % graphed_.size()];
      const bool answers = drills_++ / graphed_.size() % 2 != 0;
      subject.trial.step = step;
      subject.call.stream = stream;
      attempt(subject.call, [&] {
        if (!subject.habit->take_sample() || probe(subject, *subject.kept)) return;
        if (!answers || !ask(subject, *subject.kept))
          try_made_up(subject, *subject.kept, subject.habit->transform());
      });
      lab_.follow_up(stream);
      subject.kept->release();
    }
  }

  /// No hook sees a replay, so each captured operation is taken to run once in a step.
  void count_graphed() noexcept {
    lab_.effort.seen += in_graphs_;
    lab_.effort.graphed += in_graphs_;
  }

  void report(std::uint64_t step) {
    lab_.effort.step = step;
    lab_.effort.picked = picked_.exchange(0);
    recorder_->shared().trials.add(std::exchange(lab_.effort, {}));
  }

  const std::shared_ptr<Recorder> recorder_;
  const Timing timing_;
  const std::uint64_t platform_;
  const std::shared_ptr<OpGate> gate_ = std::make_shared<OpGate>();
  OpMeter captured_;
  MeanWork mean_work_[2];  ///< Of other operations, and of GEMMs.
  std::atomic<bool> active_ = false;
  std::atomic<bool> has_arena_ = false;
  std::atomic<std::uint64_t> picked_ = 0;
  std::atomic<std::uint64_t> in_graphs_ = 0;
  std::atomic<double> gemms_in_graphs_ = 0;
  std::array<OpWork, 3> work_in_graphs_{};  // The budget's lock guards it.

  std::atomic<bool> busy_ = false;  // It guards the rest.
  Lab lab_;
  std::unordered_map<std::uint64_t, std::shared_ptr<OpProfile>> habits_;
  std::vector<Subject> graphed_;
  std::uint64_t gemm_trials_ = 0;
  std::uint64_t probes_ = 0;
  std::uint64_t drills_ = 0;
  bool allocated_ = false;
  int steps_ended_ = 0;
  bool warned_ = false;
};

}  // namespace sdcwatch::detail
