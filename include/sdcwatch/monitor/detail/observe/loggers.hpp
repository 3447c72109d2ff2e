#pragma once

// The observers that only copy something into the log.

#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/monitor/detail/drain/observer.hpp>
#include <sdcwatch/monitor/detail/observe/overhead_meter.hpp>
#include <sdcwatch/monitor/detail/observe/step_timer.hpp>

namespace sdcwatch::detail {

/// Writes what waits in the `CheckLog`, and hands the rank's own proofs to `Control`.
class CheckLogger final : public Observer {
 public:
  using Observer::Observer;

  /// Proofs wait for the end of a step, so that a mismatch is weighed with the checks around it.
  void end_step(const Record& /*mark*/) override {
    end_round(ExitCause::kNone);
    for (Proof& proof : shared_.check_log.take_proofs()) {
      log_.flush_durably();
      shared_.totals.add_proof();
      shared_.control.add(std::move(proof));
    }
  }

  void end_round(ExitCause /*exit*/) override {
    for (const CheckLog::Item& item : shared_.check_log.take()) {
      std::visit([this](const auto& entry) { log_.writer().add(entry); }, item);
      if (const auto* stats = std::get_if<VerifyStats>(&item)) shared_.totals.add(*stats);
      if (const auto* times = std::get_if<OverheadEntry>(&item)) shared_.totals.add(*times);
      const auto* check = std::get_if<CheckEntry>(&item);
      const bool is_mismatch = check != nullptr && check->outcome != CheckOutcome::kAgreed;
      if (is_mismatch || std::holds_alternative<OnsetEntry>(item)) log_.flush_soon();
    }
  }
};

/// Logs the wall clock once a minute, and when the log closes.
class ClockLogger final : public Observer {
 public:
  using Observer::Observer;

  void end_step(const Record& mark) override {
    const auto now = std::chrono::steady_clock::now();
    if (now < due_) return;
    due_ = now + std::chrono::minutes(1);
    log_.writer().add(Timestamp{mark.label.step, unix_ms()});
  }

  void end_round(ExitCause exit) override {
    if (exit == ExitCause::kClosed)
      log_.writer().add(Timestamp{shared_.drain.first_unread_step(), unix_ms()});
  }

 private:
  std::chrono::steady_clock::time_point due_;
};

/// Logs where the time of each step went.
class StepTimingLogger final : public Observer {
 public:
  using Observer::Observer;

  void observe(const Record& record) override { timer_.observe(record); }

  void end_step(const Record& mark) override {
    if (const auto timing = timer_.end_step(mark, mark.starved_ns())) log_.writer().add(*timing);
  }

 private:
  StepTimer timer_{shared_.names};
};

/// Logs the GPU time that scans and checks have taken.
class DeviceOverheadLogger final : public Observer {
 public:
  using Observer::Observer;

  void end_step(const Record& mark) override {
    if (!shared_.device) return;
    PartTimes totals{};
    std::copy_n(mark.result.histogram, kCostParts, totals.begin());
    totals[static_cast<std::size_t>(CostPart::kVerifying)] += shared_.check_log.verifying_ns();
    if (const auto entry = meter_.end_step(mark.label.step, mark.time_ns, totals)) {
      log_.writer().add(*entry);
      shared_.totals.add(*entry);
    }
  }

  void end_round(ExitCause exit) override {
    if (exit != ExitCause::kClosed) return;
    if (const auto rest = meter_.take()) log_.writer().add(*rest);
  }

 private:
  OverheadMeter meter_{true};
};

}  // namespace sdcwatch::detail
