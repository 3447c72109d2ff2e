// Reads an attempt's logs in lockstep, and feeds gradient norms, waits and distances between
// replicas to a `Metric` each.

#include "series.hpp"

#include <numeric>
#include <sdcwatch/judge/detail/file_judge.hpp>

#include "common/terminal.hpp"
#include "metric.hpp"

namespace sdcwatch::report {
namespace {

using detail::GlobalRecord;
using detail::Kind;
using detail::Step;

constexpr std::int64_t kMaxCells = 1 << 19;

/// A sum over records that counts nothing twice. If there is an aggregate, it stands for its
/// members, of which the log may hold only some.
template <class Sum>
class AggregatedSum {
 public:
  /// The partial sum to which a record with this label must be added.
  Sum& part_of(const detail::Label& label) {
    const bool is_aggregate = label.has(detail::kAggregate);
    has_aggregate_ = has_aggregate_ || is_aggregate;
    return is_aggregate ? aggregates_ : label.has(detail::kInAggregate) ? members_ : others_;
  }

  [[nodiscard]] Sum total() const {
    Sum sum = has_aggregate_ ? aggregates_ : members_;
    sum += others_;
    return sum;
  }

 private:
  Sum aggregates_{}, members_{}, others_{};
  bool has_aggregate_ = false;
};

/// The L2 norm over some tensors, and a hash of which they are. The hash is 0 for none.
struct Norm {
  std::uint64_t tensors = 0;
  double value = 0;

  void operator+=(const Norm& other) {
    tensors += other.tensors;
    value = std::hypot(value, other.value);
  }
};

struct Counts {
  std::array<double, detail::kHistogramBins> bins{};

  void operator+=(const Counts& other) {
    std::ranges::transform(bins, other.bins, bins.begin(), std::plus{});
  }
};

/// A heat map of a rank's activation magnitudes over time. A cell has its bin's share on a log
/// scale: 126 for all, down to 1 for one in 10^7.
cli::Json histograms_of(const std::shared_ptr<const detail::RunLog>& log, const Axis& all_steps) {
  const Axis steps(all_steps.first, all_steps.size, 256);
  std::map<std::int64_t, AggregatedSum<Counts>> columns;
  detail::LogReader reader(log, 1 << 20);
  for (detail::Entry entry; reader.next(entry, false) == detail::EntrySource::Status::kEntry;) {
    const auto* record = std::get_if<detail::Record>(&entry);
    if (record == nullptr || record->label.kind != Kind::kActivation ||
        !detail::has(record->result.parts, Parts::kHistogram))
      continue;
    const auto step = std::clamp(static_cast<Step>(record->label.step), steps.first,
                                 steps.first + steps.size - 1);
    auto& counts = columns[steps.bin_of(step)].part_of(record->label).bins;
    for (std::size_t bin = 0; bin < counts.size(); ++bin)
      counts[bin] += static_cast<double>(record->result.histogram[bin]);
  }
  Grid grid(steps, {0, detail::kHistogramBins, detail::kHistogramBins});
  for (const auto& [column, sums] : columns) {
    const auto counts = sums.total().bins;
    const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
    for (std::size_t bin = 0; bin < counts.size(); ++bin)
      grid.put(column, static_cast<std::int64_t>(bin),
               counts[bin] == 0 ? 0 : std::max(1.0, 126 + 18 * std::log10(counts[bin] / total)));
  }
  return grid.json();
}

/// Does the work of `series_of`.
class SeriesBuilder {
 public:
  SeriesBuilder(const detail::Attempt& logs, Step first, Step last, const std::vector<int>& charted)
      : logs_(logs),
        charted_(charted),
        steps_(first, last - first + 1,
               std::clamp<std::int64_t>(kMaxCells / logs[0]->identity.world_size, 128, 512)),
        ranks_(0, logs[0]->identity.world_size, kMaxCells / steps_.bins),
        cursors_(make_cursors(open_logs(logs))) {}

  cli::Json collect() {
    read_in_lockstep();
    cli::Json histograms = cli::Json::object();
    cli::Json example_peers = cli::Json::object();
    std::set<int> shown(charted_.begin(), charted_.end());
    for (const auto& [rank, example] : example_peers_) {
      example_peers[std::to_string(rank)] = example;
      shown.insert(example);
    }
    for (const auto& log : logs_) {
      if (shown.contains(static_cast<int>(log->identity.rank)))
        histograms[std::to_string(log->identity.rank)] = histograms_of(log, steps_);
    }
    return {{"steps", steps_.json()},
            {"ranks", ranks_.json()},
            {"gradient", gradients_.json()},
            {"wait", waits_.json()},
            {"replica", replicas_.json()},
            {"histograms", std::move(histograms)},
            {"example_peers", std::move(example_peers)}};
  }

 private:
  using PeerGroups = std::map<std::uint64_t, std::vector<Reading>>;

  /// One rank's sums in the present step.
  struct Sums {
    AggregatedSum<Norm> gradients, inputs, distances;
  };

  void read_in_lockstep() {
    cli::Progress progress("charting");
    detail::Workers workers(0);
    detail::GlobalNames names;
    for (Step step = 0; step != detail::kForever;) {
      if (step % 16 == 0) progress.set(fmt::format("charting step {}", step));
      workers.for_each(
          cursors_.size(), [&](std::size_t i) { cursors_[i].fill(step, false, names); },
          cursors_.size() >= 64);
      read_gradients(step);
      read_replicas(step);
      Step next = detail::kForever;
      for (detail::RankCursor& cursor : cursors_) {
        static_cast<void>(cursor.take_checks());
        static_cast<void>(cursor.take_checkpoints());
        next = std::min(next, cursor.consume(step));
      }
      // A large step comes in several batches.
      if (next != step) end_step(step);
      step = next;
    }
  }

  void read_gradients(Step step) {
    for (const detail::RankCursor& cursor : cursors_) {
      Sums& sums = sums_[cursor.identity().rank];
      for (const GlobalRecord& record : cursor.records()) {
        if (record.step() != step || record.label.kind == Kind::kActivation ||
            !record.is_computed_locally())
          continue;
        (record.label.kind == Kind::kGradient ? sums.gradients : sums.inputs)
            .part_of(record.label) +=
            {record.series(), record.is_finite() ? detail::l2_norm(record.totals.moments) : NAN};
      }
    }
  }

  /// Passes the step's sums to the metrics. Peers are the ranks that record the same tensors. For a
  /// rank that records no gradients, its inputs to reductions are used.
  void end_step(Step step) {
    PeerGroups groups;
    std::vector<Reading> distances;
    for (std::size_t rank = 0; rank < sums_.size(); ++rank) {
      const Sums sums = std::exchange(sums_[rank], {});
      const auto reading_of = [&](const Norm& norm) {
        return Reading{static_cast<int>(rank), std::isfinite(norm.value) ? norm.value : NAN};
      };
      const Norm own = (sums.gradients.total().tensors != 0 ? sums.gradients : sums.inputs).total();
      if (own.tensors != 0) groups[own.tensors].push_back(reading_of(own));
      if (const Norm apart = sums.distances.total(); apart.tensors != 0)
        distances.push_back(reading_of(apart));
    }
    if (step < steps_.first || step - steps_.first >= steps_.size) return;
    for (const auto& [key, peers] : groups) {
      gradients_.add(step, peers);
      pick_example_peers(peers);
    }
    replicas_.add(step, distances);
    add_waits(step);
  }

  /// Gives each charted rank a peer that is not charted, whose histogram is shown beside its own.
  void pick_example_peers(const std::vector<Reading>& peers) {
    const auto is_charted = [&](const Reading& peer) {
      return std::ranges::count(charted_, peer.rank) != 0;
    };
    const auto example = std::ranges::find_if_not(peers, is_charted);
    for (const Reading& peer : peers) {
      if (example != peers.end() && is_charted(peer))
        example_peers_.try_emplace(peer.rank, example->rank);
    }
  }

  void add_waits(Step step) {
    PeerGroups groups;
    for (const detail::RankCursor& cursor : cursors_) {
      if (const detail::StepTiming* timing = cursor.timing_of(step)) {
        groups[timing->role].push_back({static_cast<int>(cursor.identity().rank),
                                        static_cast<double>(timing->waited_us) / 1000,
                                        static_cast<double>(timing->step_us)});
      }
    }
    for (const auto& [role, peers] : groups) waits_.add(step, peers);
  }

  /// Adds each rank's distance from the copy that most ranks hold. Without a majority, all differ.
  void read_replicas(Step step) {
    std::unordered_map<std::uint64_t, std::vector<const GlobalRecord*>> tensors;
    for (const detail::RankCursor& cursor : cursors_) {
      for (const GlobalRecord& record : cursor.records()) {
        if (record.step() == step && record.label.kind == Kind::kReplica &&
            detail::has(record.parts, Parts::kDigest))
          tensors[detail::mix(record.series(), record.label.graph_launch)].push_back(&record);
      }
    }
    for (auto& [key, copies] : tensors) {
      if (copies.size() < 2) continue;
      if (!detail::digests_agree(copies))
        std::ranges::sort(copies, {},
                          [](const GlobalRecord* record) { return record->totals.digest; });
      const GlobalRecord* middle = copies[copies.size() / 2];
      const auto is_alike = [&](const GlobalRecord* record) {
        return record->totals.digest == middle->totals.digest;
      };
      const bool is_majority = 2 * std::ranges::count_if(copies, is_alike) > std::ssize(copies);
      const GlobalRecord* reference =
          is_majority ? middle : *std::ranges::find_if_not(copies, is_alike);
      for (const GlobalRecord* copy : copies) {
        sums_[copy->rank].distances.part_of(copy->label) +=
            {1, distance_between(*copy, is_alike(copy) ? *reference : *middle)};
      }
    }
  }

  static double distance_between(const GlobalRecord& one, const GlobalRecord& other) {
    if (one.totals.digest == other.totals.digest) return 0;
    if (one.totals.nan_count != 0) return NAN;
    return std::max(1e-30, detail::sketch_distance(one.totals.moments, other.totals.moments).value);
  }

  const detail::Attempt& logs_;
  const std::vector<int>& charted_;
  Axis steps_;
  Axis ranks_;
  std::vector<detail::RankCursor> cursors_;
  std::vector<Sums> sums_ = std::vector<Sums>(static_cast<std::size_t>(ranks_.size));
  std::map<int, int> example_peers_;
  // The units are 1/16 of a doubling for gradients, 1% of the step for waits, and yes or no.
  Metric gradients_{steps_, ranks_, charted_, [](const Reading& own, double median) {
                      return own.value == median
                                 ? 0
                                 : std::clamp(16 * std::log2(own.value / median), -126.0, 126.0);
                    }};
  Metric waits_{steps_, ranks_, charted_, [](const Reading& own, double median) {
                  return 1e5 * (median - own.value) / std::max(1.0, own.step_us);
                }};
  Metric replicas_{steps_, ranks_, charted_,
                   [](const Reading& own, double /*median*/) { return own.value > 0 ? 1e30 : 0; }};
};

}  // namespace

cli::Json series_of(const detail::Attempt& logs, Step first, Step last,
                    const std::vector<int>& charted) {
  return SeriesBuilder(logs, first, last, charted).collect();
}

}  // namespace sdcwatch::report
