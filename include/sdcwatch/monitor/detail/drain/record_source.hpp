#pragma once

#include <sdcwatch/monitor/detail/drain/observer.hpp>

namespace sdcwatch::detail {

/// Reads the host's ring and the GPU's as one stream of records, in the form that `Observer`
/// promises. It logs a `Drop` for whatever did not make it there. For the drain thread alone.
class RecordSource {
 public:
  RecordSource(SharedState& shared, DrainLog& log)
      : shared_(shared), log_(log), host_(shared.ring.view()) {
    if (shared.device) device_.emplace(shared.device->ring());
  }

  /// Calls `consume(const Record&)` for the records that are ready, and returns their number.
  template <class Consume>
  std::uint64_t read(Consume&& consume) {
    log_drops();
    const auto from_host = [&](const Record& record) { pass_on(record, !device_, consume); };
    std::uint64_t records = host_.read(from_host);
    if (device_) {
      records += device_->read([&](const Record& record) {
        const Label& label = record.label;
        if (label.kind == Kind::kCheckResult)
          return shared_.inbox.post(label.sequence, record.check);
        if (label.kind == Kind::kStep) host_.read(from_host);  // They belong before the mark.
        // A host's records are shown to the trigger as they are made.
        if (label.step >= shared_.trusted_from.scans) shared_.control.captures().observe(record);
        pass_on(record, true, consume);
      });
    }
    log_drops();
    return records;
  }

  /// The step that the job is in. Where graphs end the steps, the GPU is ahead of the host's count.
  [[nodiscard]] std::uint64_t latest_step() const noexcept {
    return std::max(shared_.step.load(), shared_.drain.first_unread_step());
  }

 private:
  template <class Consume>
  void pass_on(const Record& raw, bool is_by_step_clock, Consume& consume) {
    Record record;
    std::memcpy(&record, &raw, raw.bytes_in_use());
    Label& label = record.label;
    if (!is_by_step_clock) record.time_ns = 0;
    if (label.has(kScaled)) record.result.totals.moments.divide(record.loss_scale());
    const bool is_digest = label.kind == Kind::kForwardDigest;
    if ((is_scan(label.kind) || is_digest) && label.step < shared_.trusted_from.scans) {
      shared_.drops.add(DropCause::kNotRecorded, "a communicator was aborted with scans queued");
      if (!is_transfer(label.kind)) return;
      // The scan is discarded, but its time is kept.
      label.kind = label.kind == Kind::kInput ? Kind::kReach : Kind::kLeave;
    }
    // The digest that this one is to be paired with may just have been dropped.
    if (is_digest && ring_drops() != logged(DropCause::kRingFull)) log_drops();
    consume(record);
  }

  [[nodiscard]] std::uint64_t ring_drops() const {
    return host_.dropped() + shared_.check_log.dropped() + (device_ ? device_->dropped() : 0);
  }

  std::uint64_t& logged(DropCause cause) noexcept { return logged_[static_cast<int>(cause)]; }

  /// Logs the drops that are new. They happened between the last look and the job's latest step.
  void log_drops() {
    const std::uint64_t now = latest_step();
    for (const DropCause cause :
         {DropCause::kRingFull, DropCause::kNotRecorded, DropCause::kForkedChild}) {
      const bool is_ring = cause == DropCause::kRingFull;
      const std::uint64_t total = is_ring ? ring_drops() : shared_.drops.count(cause);
      if (total <= logged(cause)) continue;
      const std::uint64_t last = latest_step();
      shared_.totals.add_lost(total - logged(cause));
      log_.writer().add(Drop{cause, total - std::exchange(logged(cause), total),
                             std::min(looked_at_, shared_.drain.first_unread_step()), last});
      if (!is_ring) continue;
      shared_.drops.warn_once(cause, "the ring is full, so records are dropped (see ring_records)");
      shared_.trusted_from.distrust_forward_digests(last);
      shared_.inbox.note_ring_overflow();
    }
    looked_at_ = now;
  }

  SharedState& shared_;
  DrainLog& log_;
  RingReader host_;
  std::optional<RingReader> device_;
  std::uint64_t logged_[DropCounters::kCauses] = {};
  std::uint64_t looked_at_ = shared_.config.first_step;
};

}  // namespace sdcwatch::detail
