#pragma once

// Keeps track of the experiments that are in flight, takes mismatches through further runs, and
// logs what came of each.

#include <list>
#include <sdcwatch/verify/detail/check/check_builder.hpp>
#include <sdcwatch/verify/detail/check/classify.hpp>
#include <sdcwatch/verify/detail/check/operand_file.hpp>

namespace sdcwatch::detail {

/// What an experiment is about.
struct Subject {
  CheckEntry trial;
  OpCall call;
  std::shared_ptr<OpProfile> habit;
  std::shared_ptr<Rerun> kept{};
  bool is_heard = false;  ///< Its further runs are on its own board.
};

/// For one thread at a time.
class Lab {
 public:
  /// An experiment while it is being queued. One that is not submitted still holds its memory until
  /// the device is done with it.
  class Experiment : public CheckBuilder {
   public:
    Experiment(Lab& lab, Stream stream) : Experiment(lab, stream, lab.executor_->lane_of(stream)) {}
    Experiment(const Experiment&) = delete;
    Experiment& operator=(const Experiment&) = delete;
    ~Experiment() {
      try {
        lab_.flying_.push_back({bench(), lane_, used(), std::move(subject_), is_inquiry_});
        if (paused_) toggle_clock();
        lab_.executor_->publish(bench());
      } catch (const std::exception& error) {
        lab_.channel_.drops.add(DropCause::kNotRecorded, error.what());
      }
    }

    /// The job's own run is not time spent verifying.
    void toggle_clock() {
      lab_.executor_->toggle_clock(bench());
      paused_ = !paused_;
    }

    void submit(Subject subject) {
      if (const auto vault = lab_.arena_.vault_for(subject.call))
        save_on_mismatch(subject.call, *vault, lab_.tenancy_);
      subject_ = std::move(subject);
    }

    void submit_with_inquiry(Subject subject, Rerun& rerun) {
      inquire_at_once(subject.call, rerun, subject.trial.transform);
      subject.is_heard = true;
      subject_ = std::move(subject);
    }

   private:
    friend class Lab;

    Experiment(Lab& lab, Stream stream, std::uint64_t lane)
        : CheckBuilder(*lab.executor_, {++lab.numbered_, stream}, lab.room_for(lane)),
          lab_(lab),
          lane_(lane) {
      lab.executor_->open(bench());
    }

    Lab& lab_;
    std::uint64_t lane_;
    std::optional<Subject> subject_;
    bool is_inquiry_ = false;
    bool paused_ = false;
  };

  Lab(SharedState& channel, std::unique_ptr<Executor> executor)
      : channel_(channel), executor_(std::move(executor)), files_(channel) {}

  [[nodiscard]] Executor& executor() const noexcept { return *executor_; }
  [[nodiscard]] bool has_arena() const noexcept { return !arena_.empty(); }
  void allocate(std::uint64_t parts) {
    arena_ = Arena(executor_->allocate(channel_.config.verify_bytes, parts));
  }

  /// The host may be far ahead of the device.
  [[nodiscard]] bool has_boards() const noexcept {
    return flying_.empty() || numbered_ - flying_.front().bench.number + 8 < Executor::kBoards;
  }
  [[nodiscard]] bool is_idle() const noexcept { return flying_.empty(); }
  [[nodiscard]] bool awaits_a_call() const noexcept {
    return (case_ && !case_->is_heard) || hunt_.calls != 0;
  }

  /// After a mismatch whose operands could not be saved, the next calls like it are all tried, with
  /// their further runs at once.
  bool hunts(const OpCall& call) noexcept {
    if (hunt_.calls == 0 || call.input_signature() != hunt_.input_signature) return false;
    --hunt_.calls;
    return true;
  }

  /// Takes in the results that have arrived.
  void collect() {
    for (auto next = flying_.begin(); next != flying_.end();) {
      const CheckResult* board = executor_->published(next->bench);
      if (board == nullptr) {
        ++next;
        continue;
      }
      Flight flight = std::move(*next);
      next = flying_.erase(next);
      effort.nanoseconds += board->nanoseconds;
      if (flight.is_inquiry) {
        close_case(board);
      } else if (flight.subject) {
        read(std::move(*flight.subject), *board);
      } else if (board->saving != 0) {
        ++tenancy_;
      }
    }
  }

  /// Makes the further runs of a waiting mismatch, if this call is like it.
  void offer(const OpCall& call, std::uint64_t kind, Rerun& rerun) {
    if (case_ && case_->subject.trial.signature == kind &&
        case_->subject.call.identity == call.identity)
      hear(rerun, call.stream);
  }

  /// Makes them with the mismatch's own copy of its call, if it has one.
  void follow_up(Stream stream) {
    collect();
    if (!case_ || case_->is_heard) return;
    if (const auto kept = case_->subject.kept) {
      hear(*kept, stream);
      kept->release();
    }
  }

  /// One without a copy is given up after two whole steps.
  void end_step(Stream stream) {
    follow_up(stream);
    if (++hunt_.steps > kHuntSteps) hunt_.calls = 0;
    if (case_ && !case_->is_heard && !case_->subject.kept && ++case_->steps_waited > 2)
      close_case(nullptr);
  }

  void give_up() {
    if (case_) close_case(nullptr);
  }

  VerifyStats effort;

 private:
  static constexpr int kHuntCalls = 32;
  static constexpr std::uint64_t kHuntSteps = 32;

  struct Hunt {
    std::uint64_t input_signature = 0;
    int calls = 0;
    std::uint64_t steps = 0;
  };

  struct Flight {
    CheckHandle bench;
    std::uint64_t lane;
    std::span<std::byte> memory;
    std::optional<Subject> subject;
    bool is_inquiry;
  };

  /// The mismatch that has the vault.
  struct Case {
    Subject subject;
    CheckResult mismatch;
    bool is_heard = false;
    int steps_waited = 0;
    std::string arguments{};
  };

  [[nodiscard]] BumpAllocator room_for(std::uint64_t lane) const noexcept {
    std::span<std::byte> taken;
    for (const Flight& flight : flying_) {
      const std::span<std::byte> more = flight.memory;
      if (flight.lane == lane || more.empty()) continue;
      taken = taken.empty()
                  ? more
                  : std::span(std::min(taken.data(), more.data()),
                              std::max(taken.data() + taken.size(), more.data() + more.size()));
    }
    return arena_.room_beside(taken);
  }

  void read(Subject subject, const CheckResult& board) {
    CheckEntry& trial = subject.trial;
    if (trial.method != CheckMethod::kProbe && trial.method != CheckMethod::kKnownAnswer)
      ++effort.checked;
    if (!board.has_mismatch()) return conclude(std::move(subject), true);
    const PassResult& difference = board.results[CheckResult::kDifference];
    note_mismatch(trial, difference.sum != 0 ? difference : board.results[CheckResult::kExcess]);
    if (difference.sum == 0 && trial.compares_two_runs()) {
      trial.method = CheckMethod::kBound;
      trial.transform = 0;
    }
    trial.outcome = CheckOutcome::kUnconfirmed;
    trial.shape = subject.call.shape();
    if (subject.is_heard) {
      hunt_.calls = 0;
      const bool counts = rule(trial, subject.call, *subject.habit, board, board);
      return conclude(std::move(subject), counts);
    }
    if (board.saving == 0) return conclude(std::move(subject), true);
    case_ = Case{std::move(subject), board};
  }

  void hear(Rerun& rerun, Stream stream) {
    if (!case_ || case_->is_heard || !has_boards()) return;
    const Subject& subject = case_->subject;
    try {
      Experiment inquiry(*this, stream);
      inquiry.inquire(subject.call, vault_of(subject), rerun, subject.trial.transform);
      case_->arguments = rerun.arguments();
      inquiry.is_inquiry_ = case_->is_heard = true;
    } catch (const std::exception&) {
      // Runs that are queued only read the vault, and nobody reads their results.
      close_case(nullptr);
    }
    collect();
  }

  [[nodiscard]] Addresses vault_of(const Subject& subject) const {
    return arena_.vault_for(subject.call).value_or(Addresses{});
  }

  void close_case(const CheckResult* inquiry) {
    std::optional<Case> closed = std::exchange(case_, std::nullopt);
    if (!closed) return;
    ++tenancy_;
    Subject& subject = closed->subject;
    CheckEntry& trial = subject.trial;
    const bool counts =
        inquiry == nullptr || rule(trial, subject.call, *subject.habit, closed->mismatch, *inquiry);
    conclude(subject, counts);
    if (counts && (trial.outcome == CheckOutcome::kTransient || trial.is_conclusive))
      files_.save(trial, subject.call, closed->arguments, vault_of(subject), *executor_);
  }

  void conclude(Subject subject, bool counts) {
    if (subject.trial.outcome == CheckOutcome::kUnconfirmed && hunt_.calls == 0 &&
        subject.habit->take_hunt())
      hunt_ = {subject.call.input_signature(), kHuntCalls};
    subject.habit->learn(subject.trial);
    if (subject.trial.method == CheckMethod::kProbe) subject.habit->end_probe();
    if (counts) channel_.trials.add(std::move(subject.trial));
  }

  SharedState& channel_;
  std::unique_ptr<Executor> executor_;
  Arena arena_;
  OperandFiles files_;
  std::list<Flight> flying_;
  std::optional<Case> case_;
  Hunt hunt_;
  std::uint64_t numbered_ = 0;
  std::uint64_t tenancy_ = 1;
};

}  // namespace sdcwatch::detail
