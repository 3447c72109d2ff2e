#pragma once

#include <bit>
#include <sdcwatch/verify/detail/check/arena.hpp>
#include <sdcwatch/verify/detail/check/executor.hpp>

namespace sdcwatch::detail {

/// What a tap has set aside of one operation. See Note [Checks in a graph].
struct TappedCall {
  Addresses buffers{};  ///< As the operation left them.
  Addresses inputs{};   ///< As it found them.
  const CheckResult* result = nullptr;
};

/// Queues the runs and the passes of one check, in the check's stream. It decides nothing, and
/// reads no result. The *first run* is the job's own, and the *second* is the check's. The order of
/// calls is: `preserve`, the first run, `run_again`, perhaps `check_bound`, and last
/// `save_on_mismatch` or `rerun_at_once`.
///
/// Its calls throw `CheckSkipped` for lack of memory, and whatever the executor or a run throws.
class CheckBuilder {
 public:
  CheckBuilder(Executor& executor, std::uint64_t number, Stream stream, BumpAllocator scratch)
      : executor_(executor), scratch_(scratch), begin_(scratch.next()) {
    handle_ = {number, stream, static_cast<CheckResult*>(scratch_.take(sizeof(CheckResult)))};
    executor_.open(handle_);
  }

  [[nodiscard]] CheckHandle handle() const noexcept { return handle_; }
  /// The scratch memory that the check has touched.
  [[nodiscard]] std::span<std::byte> used() const noexcept {
    return {begin_, std::max(scratch_.next(), high_water_)};
  }

  /// Before the first run: digests what it reads, and copies what it will overwrite.
  void preserve(const OpCall& call) {
    inputs_ = call.addresses();
    for (std::size_t i = 0; i < call.count; ++i) {
      const Operand& operand = call.slots[i];
      if (operand.access != Access::kUpdate) continue;
      inputs_[i] = scratch_.take(operand);
      run(CopyPass{StridedView(operand.matrix), inputs_[i]});
    }
    digest(call, inputs_, &Operand::is_read, CheckResult::kOperands);
    after_inputs_ = scratch_;
  }

  /// Call it before and after the job's own run, so that this is not counted as overhead.
  void toggle_clock() {
    executor_.toggle_clock(handle_);
    is_paused_ = !is_paused_;
  }

  /// The memory that `preserve` and `set_aside` take.
  static std::uint64_t tap_bytes(const OpCall& call) noexcept {
    std::uint64_t bytes = BumpAllocator::size_for(sizeof(CheckResult));
    for (const Operand& operand : call.operands()) {
      const int copies = (operand.is_read() ? 1 : 0) + (operand.is_compared() ? 1 : 0);
      bytes += static_cast<std::uint64_t>(copies) * BumpAllocator::size_for(operand);
    }
    return bytes;
  }

  /// The second half of a tap: after the first run, copies all that a check needs of it.
  TappedCall set_aside(const OpCall& call) {
    toggle_clock();
    TappedCall tapped{call.addresses(), inputs_, handle_.result};
    for (std::size_t i = 0; i < call.count; ++i) {
      const Operand& operand = call.slots[i];
      if (operand.is_written() && !operand.is_compared()) continue;
      // A product of a matrix with itself may have a kernel of its own.
      const Matrix& first = call.slots[0].matrix;
      const bool is_first_again =
          i != 0 && operand.matrix.data == first.data &&
          extent_bytes(operand.matrix) == elements_in(first) * size_of(first.dtype) &&
          extent_bytes(operand.matrix) == extent_bytes(first);
      tapped.buffers[i] = is_first_again ? tapped.buffers[0] : scratch_.take(operand);
      if (!is_first_again) run(CopyPass{StridedView(operand.matrix), tapped.buffers[i]});
      if (!operand.is_written()) tapped.inputs[i] = tapped.buffers[i];
    }
    toggle_clock();
    return tapped;
  }

  /// In place of `preserve`, for a call that a tap has set aside.
  void resume(const TappedCall& tapped) {
    inputs_ = tapped.inputs;
    after_inputs_ = scratch_;
    run(CopyPass{StridedView(Matrix{tapped.result, Dtype::kInt8, 1, sizeof(CheckResult)}),
                 handle_.result});
    executor_.toggle_clock(handle_);
  }

  /// In place of `preserve`, for a call that gets no second run.
  void digest_operands(const OpCall& call) {
    digest(call, call.addresses(), &Operand::is_read, CheckResult::kOperands);
  }

  /// After the first run: digests its first result. Any others may have padding.
  void digest_for_twins(const OpCall& call) {
    const auto result = std::ranges::find_if(call.operands(), &Operand::is_compared);
    if (result != call.operands().end())
      run(DigestPass{StridedView(result->matrix)}, CheckResult::kResult);
  }

  [[nodiscard]] bool is_paused() const noexcept { return is_paused_; }

  /// After the first run: makes a second, and compares the two, apart from the `loose` results. Of
  /// those it measures how far they are apart, and if it `measures` then of the others too.
  void run_again(const OpCall& call, Rerun& op, Transform transform, OperandSet loose = 0,
                 bool measures = false) {
    loose_ = loose;
    const Addresses second = second_.emplace(run_on_copies(call, op, transform));
    for (std::size_t i = 0; i < call.count; ++i) {
      const Operand& result = call.slots[i];
      if (!result.is_compared()) continue;
      const StridedView first(result.matrix);
      const Unwritten unwritten{result.is_poisoned,
                                result.is_partly_updated ? inputs_[i] : nullptr};
      if (is_loose(i) || measures) {
        run(DeviationPass{first, second[i], OperandSet{1} << i, unwritten},
            is_loose(i) ? CheckResult::kLooseDeviation : CheckResult::kDeviation);
      }
      if (is_loose(i)) continue;
      const Transform applied = call.applied_to(i, transform);
      run(ComparePass{first.rolled(applied), second[i], applied, applied == 0, unwritten},
          CheckResult::kDifference);
    }
  }

  /// Holds a sample of a GEMM's outputs to their rounding bound.
  void check_bound(const OpCall& call, std::uint64_t seed) {
    run(BoundPass{product_of(call), false, seed}, CheckResult::kExcess);
  }

  /// Compares the result of `run_synthetic` with the exact answer: its corner with sums in double
  /// precision, and the rest with the corner.
  void check_answer(const OpCall& call) {
    Product product = product_of(call);
    product.relative = 0;
    run(BoundPass{product, true}, CheckResult::kExcess);
    run(ComparePass{.expected = StridedView(product.d).repeating(kRowPeriod, kColumnPeriod),
                    .found = product.d.data,
                    .is_repeat = false},
        CheckResult::kDifference);
  }

  /// Makes the first run of a GEMM like `model` on synthetic operands, and returns that call.
  OpCall run_synthetic(const OpCall& model, Rerun& op, bool known_answer, std::uint64_t seed) {
    OpCall call = model;
    const std::uint64_t depth = model.slots[GemmForm::kLeft].matrix.columns;
    for (std::size_t i = 0; i < call.count; ++i) {
      Operand& operand = call.slots[i];
      const bool is_filled = i <= GemmForm::kRight || i == model.addend();
      if (!is_filled && !operand.is_written()) continue;
      void* place = scratch_.take(operand);
      if (is_filled) {
        const GemmOperand factor =
            i <= GemmForm::kRight ? static_cast<GemmOperand>(i) : GemmOperand::kAddend;
        fill({StridedView(operand.at(place)), factor, depth, seed,
              known_answer ? integer_bits(factor, operand.matrix.dtype, depth) : 0});
      } else if (operand.is_read()) {
        run(CopyPass{StridedView(operand.matrix), place});
      }
      operand.matrix.data = place;
    }
    preserve(call);
    const Addresses offered = call.addresses();
    Addresses results = offered;
    op.run(results, handle_.stream);
    for (std::size_t i = 0; i < call.count; ++i) {
      if (results[i] != offered[i])
        run(CopyPass{StridedView(call.slots[i].at(results[i])), offered[i]});
    }
    return call;
  }

  /// Has the device copy the operands to `snapshot` and digest both results, but only if there is a
  /// mismatch and the snapshot buffer is free in this epoch.
  void save_on_mismatch(const OpCall& call, const Addresses& snapshot, std::uint64_t epoch) {
    executor_.claim_snapshot(handle_, epoch);
    only_with_snapshot_ = true;
    for (std::size_t i = 0; i < call.count; ++i) {
      if (call.slots[i].is_read())
        run(CopyPass{StridedView(call.slots[i].at(inputs_[i])), snapshot[i]});
    }
    digest_results(call);
  }

  /// Queues the reruns now, on the live operands, whether or not there turns out to be a mismatch.
  void rerun_at_once(const OpCall& call, Rerun& op, Transform transform) {
    digest_results(call);
    high_water_ = std::max(high_water_, std::exchange(scratch_, after_inputs_).next());
    rerun(call, Addresses(inputs_), op, transform, loose_);
  }

  /// Queues the reruns of both sides of a mismatch on its saved operands, and digests each result.
  void rerun(const OpCall& call, const Addresses& snapshot, Rerun& op, Transform transform,
             OperandSet loose) {
    inputs_ = snapshot;
    loose_ = loose;
    for (int again = 0; again < CheckResult::kReruns; ++again) {
      const auto side = [&](Transform applied, int field) {
        const BumpAllocator before = scratch_;
        const Addresses results = run_on_copies(call, op, applied);
        digest(call, results, &Operand::is_compared, field + again);
        high_water_ = std::max(high_water_, std::exchange(scratch_, before).next());
      };
      side(0, CheckResult::kPlainReruns);
      if (transform != 0) side(transform, CheckResult::kTransformedReruns);
    }
    // Last, so that it also shows a change to them during these runs.
    digest(call, snapshot, &Operand::is_read, CheckResult::kOperandsAfter);
    if ((transform & kScale) == 0) return;
    const auto range = [&](std::size_t i, int field) {
      run(RangePass{StridedView(call.slots[i].at(snapshot[i]))}, CheckResult::kRanges + field);
    };
    range(GemmForm::kLeft, 0);
    range(GemmForm::kRight, 1);
    if (const auto addend = call.addend()) range(*addend, 2);
  }

 private:
  /// The bits of a known answer's factors: so many that a sum of `depth` products has just 24, but
  /// no more than the type and TF32 keep.
  static int integer_bits(GemmOperand factor, Dtype dtype, std::uint64_t depth) noexcept {
    const int both = 24 - static_cast<int>(std::bit_width(depth - 1));
    return std::min({(both + (factor == GemmOperand::kLeft ? 1 : 0)) / 2, 11,
                     BitLayout(dtype).mantissa_bits + 1});
  }

  /// A known answer's factors repeat, and copying is far cheaper than computing. So only the first
  /// period is computed, or on a GPU the first eight, which keeps the copy's loads aligned.
  void fill(FillPass pass) {
    const bool is_left = pass.factor == GemmOperand::kLeft;
    const auto lines = is_left ? &Matrix::rows : &Matrix::columns;
    const std::uint64_t period =
        (executor_.is_on_gpu() ? 8 : 1) * (is_left ? kRowPeriod : kColumnPeriod);
    Matrix first = pass.view.matrix;
    if (pass.integer_bits == 0 || pass.factor == GemmOperand::kAddend || first.*lines <= period)
      return run(pass);
    Matrix rest = first;
    first.*lines = period;
    rest.*lines -= period;
    pass.view = StridedView(first);
    run(pass);
    const std::uint64_t skipped = period * (is_left ? rest.row_stride : rest.column_stride);
    run(CopyPass{
        StridedView(rest).repeating(first.rows, first.columns),
        static_cast<std::byte*>(const_cast<void*>(rest.data)) + skipped * size_of(rest.dtype)});
  }

  void run(const Pass& pass, int field = CheckResult::kNone) {
    executor_.run(handle_, pass, field, only_with_snapshot_);
  }

  [[nodiscard]] bool is_loose(std::size_t i) const noexcept { return (loose_ >> i & 1) != 0; }

  void digest(const OpCall& call, const Addresses& places, bool (Operand::*wanted)() const noexcept,
              int field) {
    for (std::size_t i = 0; i < call.count; ++i) {
      if ((call.slots[i].*wanted)() && (wanted == &Operand::is_read || !is_loose(i)))
        run(DigestPass{StridedView(call.slots[i].at(places[i])), i}, field);
    }
  }

  void digest_results(const OpCall& call) {
    digest(call, call.addresses(), &Operand::is_compared, CheckResult::kFirst);
    if (second_) digest(call, *second_, &Operand::is_compared, CheckResult::kSecond);
  }

  /// Runs the operation with scratch memory for all that it writes or that is transformed.
  Addresses run_on_copies(const OpCall& call, Rerun& op, Transform transform) {
    Addresses places = inputs_;
    for (std::size_t i = 0; i < call.count; ++i) {
      const Operand& operand = call.slots[i];
      const Transform applied = call.applied_to(i, transform);
      if (operand.is_allocated) places[i] = nullptr;
      if (operand.is_allocated || (applied == 0 && !operand.is_written())) continue;
      places[i] = scratch_.take(operand);
      if (!operand.is_read()) continue;
      run(CopyPass{StridedView(operand.at(inputs_[i])).rolled(applied), places[i], applied});
    }
    op.run(places, handle_.stream);
    return places;
  }

  [[nodiscard]] Product product_of(const OpCall& call) const {
    const GemmForm form = call.gemm.value_or(GemmForm{});
    Product product{call.slots[GemmForm::kLeft].matrix,
                    call.slots[GemmForm::kRight].matrix,
                    {},
                    call.slots[GemmForm::kResult].matrix,
                    form.alpha,
                    form.beta};
    if (const auto addend = call.addend()) product.c = call.slots[*addend].at(inputs_[*addend]);
    product.bound_by(form.accumulation);
    return product;
  }

  Executor& executor_;
  CheckHandle handle_;
  BumpAllocator scratch_;
  BumpAllocator after_inputs_;
  std::byte* begin_;
  std::byte* high_water_ = begin_;
  Addresses inputs_{};  ///< Where the inputs of the first run can still be read.
  std::optional<Addresses> second_;
  OperandSet loose_ = 0;
  bool only_with_snapshot_ = false;
  bool is_paused_ = false;
};

}  // namespace sdcwatch::detail
