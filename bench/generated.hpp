#pragma once

// The evidence of a data-parallel job, made up entry by entry.

#include <cmath>
#include <deque>
#include <numbers>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/evidence/folder.hpp>

#include "../tests/support/folder.hpp"

namespace bench {

using namespace sdcwatch;
using namespace sdcwatch::detail;

struct Scenario {
  std::uint32_t ranks = 64;
  std::uint64_t steps = 1000;
  std::uint32_t layers = 1;
  bool exact_checks = true;  ///< Each layer also has an all-reduce and a replica.
  std::uint64_t seed = 1;
  /// From the middle step on, the faulty rank's gradients are this many times too large.
  double fault = 1;
  std::uint32_t faulty_rank = 1;
};

/// One rank's log. The log2 of its gradients' norm varies by:
/// - a drift and rare tenfold spikes that all ranks share;
/// - a fixed offset for each rank, and a level of noise that differs up to 3 times among ranks;
/// - noise from Student's t with 3 degrees of freedom, with a memory of one half from step to step,
///   and the same at all of a rank's layers, as bad batches are.
class GeneratedRank final : public EntrySource {
 public:
  GeneratedRank(const Scenario& scenario, std::uint32_t rank) : scenario_(scenario), rank_(rank) {
    queue_.emplace_back(GroupEntry{0, 0, scenario.ranks, rank, "world"});
    for (std::uint32_t name = 0; name < 2 * scenario.layers; ++name) {
      queue_.emplace_back(
          NameEntry{name, fmt::format("layer{}.{}", name / 2, name % 2 == 0 ? "grad" : "weight")});
    }
  }

  [[nodiscard]] Identity identity() const {
    return {"generated", fmt::format("n{}", rank_ / 8), "", "", rank_, scenario_.ranks, rank_};
  }

  Status next(Entry& entry, bool /*live*/) override {
    if (queue_.empty() && step_ < scenario_.steps) make_step();
    if (queue_.empty()) return Status::kEnd;
    entry = std::move(queue_.front());
    queue_.pop_front();
    return Status::kEntry;
  }

 private:
  static double uniform(std::uint64_t key) {
    return (static_cast<double>(mix(key) >> 11) + 0.5) * 0x1p-53;
  }

  /// Bailey's polar method.
  static double student3(std::uint64_t key) {
    return std::sqrt(3 * (std::pow(uniform(key), -2.0 / 3) - 1)) *
           std::cos(2 * std::numbers::pi * uniform(~key));
  }

  void make_step() {
    const std::uint64_t own = mix(scenario_.seed, rank_);
    const double level = 0.1 * (1 + 2 * uniform(own));
    for (std::size_t k = 0; k < 2; ++k)
      noise_[k] = noise_[k] / 2 + level * student3(mix(own, step_, k));
    const double shared = std::sin(static_cast<double>(step_) / 300) +
                          (uniform(mix(scenario_.seed, step_ / 4, 0)) < 0.005 ? 3.3 : 0);
    const double fault =
        rank_ == scenario_.faulty_rank && step_ >= scenario_.steps / 2 ? scenario_.fault : 1;
    const double scale =
        fault * std::exp2(std::clamp(shared + uniform(own + 1) + noise_[0], -40.0, 40.0));
    const double peak = std::exp2(std::clamp(noise_[1], -40.0, 40.0));

    for (std::uint32_t layer = 0; layer < scenario_.layers; ++layer) {
      Record record{};
      record.label.step = step_;
      record.label.site = 2 * layer;
      record.label.order = layer;
      record.result.parts = Parts::kMoments;
      const double sum2 = 1e6 * scale * scale;
      record.result.totals = {1'000'000, mix(step_, layer),
                              0,         0,
                              0,         {5 * scale * peak, sum2, 3e-6 * peak * sum2 * sum2, {}}};
      queue_.emplace_back(record);
      if (scenario_.exact_checks) add_exact_checks(record, layer);
    }
    Record mark{};
    mark.label.kind = Kind::kStep;
    mark.label.step = step_++;
    queue_.emplace_back(mark);
    if (step_ == scenario_.steps) queue_.emplace_back(Trailer{true});
  }

  void add_exact_checks(Record record, std::uint32_t layer) {
    record.label.kind = Kind::kInput;
    record.label.site = layer;
    record.label.sequence = step_ * scenario_.layers + layer;
    record.result.parts = Parts::kSketch;
    std::fill_n(record.result.totals.moments.sketch, kSketchSize, 100);
    queue_.emplace_back(record);

    const double sum = 100.0 * scenario_.ranks;
    record.label.kind = Kind::kOutput;
    record.result.parts = Parts::kSketch | Parts::kDigest;
    record.result.totals.moments = {
        sum, 8 * sum * sum, sum * sum * sum * sum, {sum, sum, sum, sum, sum, sum, sum, sum}};
    queue_.emplace_back(record);

    record.label.kind = Kind::kReplica;
    record.label.site = 2 * layer + 1;
    record.label.sequence = 0;
    queue_.emplace_back(record);
  }

  Scenario scenario_;
  std::uint32_t rank_;
  std::uint64_t step_ = 0;
  double noise_[2] = {};
  std::deque<Entry> queue_;
};

/// Returns the number of records.
inline std::uint64_t write_logs(const Scenario& scenario, const std::filesystem::path& folder) {
  std::uint64_t records = 0;
  for (std::uint32_t rank = 0; rank < scenario.ranks; ++rank) {
    GeneratedRank source(scenario, rank);
    const Identity who = source.identity();
    std::string bytes(kFileMagic);
    encode(bytes, Header{kFormatVersion, 0, who});
    for (Entry entry; source.next(entry, false) == EntrySource::Status::kEntry;) {
      std::visit([&](const auto& typed) { encode(bytes, typed); }, entry);
      const auto* record = std::get_if<Record>(&entry);
      records += record != nullptr && record->label.kind != Kind::kStep ? 1 : 0;
    }
    std::filesystem::create_directories(folder / who.node_id);
    test::write_file(folder / who.node_id / segment_name(who, 0), bytes);
  }
  return records;
}

}  // namespace bench
