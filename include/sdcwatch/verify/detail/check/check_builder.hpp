#pragma once

// Queues the passes and runs of one experiment. It decides nothing, and reads no result.

#include <bit>
#include <sdcwatch/verify/detail/check/arena.hpp>
#include <sdcwatch/verify/detail/check/executor.hpp>

namespace sdcwatch::detail {

/// Its calls throw `CheckSkipped`, and whatever the executor or a run throws.
class CheckBuilder {
 public:
  CheckBuilder(Executor& executor, CheckHandle bench, BumpAllocator room)
      : executor_(executor), bench_(bench), room_(room), begin_(room.next()) {}

  [[nodiscard]] CheckHandle bench() const noexcept { return bench_; }
  [[nodiscard]] std::span<std::byte> used() const noexcept {
    return {begin_, std::max(room_.next(), reach_)};
  }

  /// Before the first run: notes what it reads, and copies what it will overwrite.
  void preserve(const OpCall& call) {
    inputs_ = call.addresses();
    for (std::size_t i = 0; i < call.count; ++i) {
      const Operand& operand = call.slots[i];
      if (operand.access != Access::kUpdate) continue;
      inputs_[i] = room_.take(operand.matrix);
      run(CopyPass{StridedView(operand.matrix), inputs_[i]});
    }
    digest(call, inputs_, &Operand::is_read, CheckResult::kOperands);
    after_inputs_ = room_;
  }

  /// After the first run: makes a second, and compares the two.
  void run_again(const OpCall& call, Rerun& rerun, Transform transform) {
    const Addresses second = second_.emplace(run_on_copies(call, rerun, transform));
    for (std::size_t i = 0; i < call.count; ++i) {
      if (!call.slots[i].is_compared()) continue;
      run(ComparePass{StridedView(call.slots[i].matrix), second[i],
                      i == GemmForm::kResult ? transform : Transform{0}},
          CheckResult::kDifference);
    }
  }

  void check_bound(const OpCall& call, std::uint64_t seed) {
    run(BoundPass{product_of(call), false, seed}, CheckResult::kExcess);
  }

  void check_sums(const OpCall& call) {
    const Product product = product_of(call);
    auto* sums = static_cast<SumWithMagnitude*>(
        room_.take(product.d.batches * product.b.rows * sizeof(SumWithMagnitude)));
    run(RowSumPass{product, sums});
    run(ChecksumPass{product, sums}, CheckResult::kExcess);
  }

  /// After `make_up` for a known answer.
  void check_answer(const OpCall& call) {
    Product product = product_of(call);
    product.relative = 0;
    run(BoundPass{product, true}, CheckResult::kExcess);
    run(PeriodPass{StridedView(product.d)}, CheckResult::kDifference);
  }

  /// Gives a GEMM like `model` on operands of its own, after a first run of it.
  OpCall make_up(const OpCall& model, Rerun& rerun, bool known_answer, std::uint64_t seed) {
    OpCall call = model;
    const std::uint64_t depth = model.slots[GemmForm::kLeft].matrix.columns;
    for (std::size_t i = 0; i < call.count; ++i) {
      Operand& operand = call.slots[i];
      const bool is_filled = i <= GemmForm::kRight || i == model.addend();
      if (!is_filled && !operand.is_written()) continue;
      void* place = room_.take(operand.matrix);
      if (is_filled) {
        const GemmOperand factor =
            i <= GemmForm::kRight ? static_cast<GemmOperand>(i) : GemmOperand::kAddend;
        run(FillPass{StridedView(operand.at(place)), factor, depth, seed,
                     known_answer ? integer_bits(factor, operand.matrix.dtype, depth) : 0});
      } else if (operand.is_read()) {
        run(CopyPass{StridedView(operand.matrix), place});
      }
      operand.matrix.data = place;
    }
    preserve(call);
    const Addresses offered = call.addresses();
    Addresses results = offered;
    rerun.run(results, bench_.stream);
    for (std::size_t i = 0; i < call.count; ++i) {
      if (results[i] != offered[i])
        run(CopyPass{StridedView(call.slots[i].at(results[i])), offered[i]});
    }
    return call;
  }

  /// The host hears of a mismatch after the operands are gone, so the device saves them.
  void save_on_mismatch(const OpCall& call, const Addresses& vault, std::uint64_t tenancy) {
    executor_.claim_vault(bench_, tenancy);
    only_if_saving_ = true;
    for (std::size_t i = 0; i < call.count; ++i) {
      if (call.slots[i].is_read())
        run(CopyPass{StridedView(call.slots[i].at(inputs_[i])), vault[i]});
    }
    digest_results(call);
  }

  /// Makes the further runs now, whether or not there turns out to be a mismatch.
  void inquire_at_once(const OpCall& call, Rerun& rerun, Transform transform) {
    digest_results(call);
    reach_ = std::max(reach_, std::exchange(room_, after_inputs_).next());
    inquire(call, Addresses(inputs_), rerun, transform);
  }

  /// Runs both sides of a mismatch several times more, on its saved operands.
  void inquire(const OpCall& call, const Addresses& vault, Rerun& rerun, Transform transform) {
    inputs_ = vault;
    for (int again = 0; again < CheckResult::kRuns; ++again) {
      const auto side = [&](Transform made, int field) {
        const BumpAllocator before = room_;
        const Addresses results = run_on_copies(call, rerun, made);
        digest(call, results, &Operand::is_compared, field + again);
        reach_ = std::max(reach_, std::exchange(room_, before).next());
      };
      side(0, CheckResult::kPlainRuns);
      if (transform != 0) side(transform, CheckResult::kChangedRuns);
    }
    // Last, so that it also shows a change to them during these runs.
    digest(call, vault, &Operand::is_read, CheckResult::kOperandsAfter);
    if ((transform & kScale) == 0) return;
    const auto range = [&](std::size_t i, int field) {
      run(RangePass{StridedView(call.slots[i].at(vault[i]))}, CheckResult::kRanges + field);
    };
    range(GemmForm::kLeft, 0);
    range(GemmForm::kRight, 1);
    if (const auto addend = call.addend()) range(*addend, 2);
  }

 private:
  /// So many that a sum of `depth` products has just 24 bits, if the type and TF32 keep them all.
  static int integer_bits(GemmOperand factor, Dtype dtype, std::uint64_t depth) noexcept {
    const int both = 24 - static_cast<int>(std::bit_width(depth - 1));
    return std::min({(both + (factor == GemmOperand::kLeft ? 1 : 0)) / 2, 11,
                     BitLayout(dtype).mantissa_bits + 1});
  }

  void run(const Pass& pass, int field = CheckResult::kUnused) {
    executor_.run(bench_, pass, field, only_if_saving_);
  }

  void digest(const OpCall& call, const Addresses& places, bool (Operand::*wanted)() const noexcept,
              int field) {
    for (std::size_t i = 0; i < call.count; ++i) {
      if ((call.slots[i].*wanted)())
        run(DigestPass{StridedView(call.slots[i].at(places[i])), i}, field);
    }
  }

  void digest_results(const OpCall& call) {
    digest(call, call.addresses(), &Operand::is_compared, CheckResult::kFirst);
    if (second_) digest(call, *second_, &Operand::is_compared, CheckResult::kSecond);
  }

  Addresses run_on_copies(const OpCall& call, Rerun& rerun, Transform transform) {
    Addresses places = inputs_;
    for (std::size_t i = 0; i < call.count; ++i) {
      const Operand& operand = call.slots[i];
      const Transform made = i == GemmForm::kLeft || i == call.addend() ? transform : Transform{0};
      if (made == 0 && !operand.is_written()) continue;
      places[i] = room_.take(operand.matrix);
      if (operand.is_read()) run(CopyPass{StridedView(operand.at(inputs_[i])), places[i], made});
    }
    rerun.run(places, bench_.stream);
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
  CheckHandle bench_;
  BumpAllocator room_;
  BumpAllocator after_inputs_;
  std::byte* begin_;
  std::byte* reach_ = begin_;
  Addresses inputs_{};  ///< Where what the first run read still is.
  std::optional<Addresses> second_;
  bool only_if_saving_ = false;
};

}  // namespace sdcwatch::detail
