#pragma once

// Note [Checks in a graph]
//
// The job's own graph is never changed. While it is captured, the hooks only note each operation
// and its nodes, as a *site*. A replay in which no check is due launches that graph.
//
// For the others there is a *variant*: a copy of the graph with a *tap* around a few sites. A tap
// digests the operands before the operation, and after it copies them and the results aside. Once
// the replay is queued, the check goes on as in eager mode, on those copies: second run,
// comparison, snapshot and reruns. So the result that is checked is the replay's own, and no
// operation of the job's libraries is ever captured twice.
//
// Each kind of kernel is checked as often as in eager mode, by enabling its taps. Which of its
// sites have taps is held for a *turn*, since a variant takes milliseconds to make. It is made just
// after a launch, while the GPU is busy.

#include <deque>
#include <sdcwatch/verify/detail/check/check_builder.hpp>
#include <sdcwatch/verify/detail/graphs/graph_captures.hpp>
#include <sdcwatch/verify/detail/op/op_sampler.hpp>

namespace sdcwatch::detail {

/// A captured graph, and its variant. Not thread-safe.
class CheckedGraph {
  struct Kind;

 public:
  struct Tap {
    Kind* of;
    std::size_t index;        ///< Of its site, among those of the kind.
    std::uint64_t begin = 0;  ///< In the taps' memory, which those that are due do not share.
    std::uint64_t end = 0;
    TappedCall copy{};
    std::vector<GraphNode> nodes{};
    bool is_enabled = true;

    [[nodiscard]] const GraphSite& site() const noexcept { return of->sites[index]; }
    [[nodiscard]] Pick pick() const noexcept {
      return {of->kind, Pick::kCheck, of->first_number + index};
    }
  };

  /// Without an `editor`, its operations are counted as out of reach.
  CheckedGraph(std::vector<GraphSite> sites, std::unique_ptr<GraphEditor> editor,
               const CostModel& model)
      : editor_(std::move(editor)), model_(model) {
    std::unordered_map<const KernelKind*, Kind*> places;
    for (GraphSite& site : sites) {
      Kind*& kind = places[site.kind];
      if (kind == nullptr) kind = &kinds_.emplace_back(Kind{site.kind});
      if (site.obstacle == Obstacle::kNone && editor_) site.chain = editor_->find(site.chain);
      if (site.obstacle == Obstacle::kNone)
        site.obstacle = editor_ ? site.work.obstacle : Obstacle::kGraph;
      kind->sites.push_back(std::move(site));
    }
    for (Kind& kind : kinds_) {
      // Kinds with few checks must not all be due in the same replay.
      kind.owed = 0x1p-64 * static_cast<double>(mix(hash_text(kind.kind->name), sites.size()));
      take_stock(kind);
    }
  }

  /// The variant is never launched again.
  void give_up() {
    taps_.clear();
    editor_.reset();
    for (Kind& kind : kinds_) {
      for (GraphSite& site : kind.sites) {
        if (site.obstacle == Obstacle::kNone) site.obstacle = Obstacle::kGraph;
      }
      take_stock(kind);
    }
  }

  /// A check has shown that the tap's site is out of reach.
  void bar(const Tap& tap, Obstacle obstacle) {
    tap.of->sites[tap.index].obstacle = obstacle;
    take_stock(*tap.of);
  }

  /// Counts and meters one replay's operations.
  void count(OpSampler& sampler) {
    for (Kind& kind : kinds_) {
      kind.first_number = sampler.count_replayed(*kind.kind, kind.sites.size());
      if (kind.kind->is_metered_in_graphs()) kind.kind->meter.measure(kind.works);
      kind.rate = OpSampler::share_of(*kind.kind) * static_cast<double>(kind.reachable.size());
      kind.owed = std::min(kind.owed + kind.rate, kind.most_owed());
    }
    ++age_;
  }

  /// Enables the taps that are due in this replay, and only those. If there are any, launch
  /// `executable()`. `memory` tells apart the allocations for taps.
  std::vector<Tap*> take_due(const OpSampler& sampler, std::uint64_t memory) {
    if (memory != memory_) taps_.clear();
    std::vector<Tap*> waiting;
    waiting.reserve(taps_.size());
    for (Tap& tap : taps_) waiting.push_back(&tap);
    std::ranges::sort(waiting, {}, [&](const Tap* tap) {
      return std::pair(-tap->of->owed, mix(age_, tap->index, hash_text(tap->of->kind->name)));
    });
    std::vector<Tap*> due;
    for (Tap* tap : waiting) {
      const auto collides = [&](const Tap* other) {
        return tap->begin < other->end && other->begin < tap->end;
      };
      if ((tap->of->owed < 1 && !sampler.is_awaited(*tap->of->kind)) ||
          tap->site().obstacle != Obstacle::kNone || std::ranges::any_of(due, collides))
        continue;
      tap->of->owed = std::max(0.0, tap->of->owed - 1);
      due.push_back(tap);
    }
    if (due.empty()) return due;
    for (Tap& tap : taps_) {
      const bool is_due = std::ranges::count(due, &tap) != 0;
      if (std::exchange(tap.is_enabled, is_due) != is_due) editor_->enable(tap.nodes, is_due);
    }
    return due;
  }

  [[nodiscard]] void* executable() const noexcept { return editor_->executable(); }

  /// Whether it is time for `begin_turn`. That is early if a kind's share has grown.
  [[nodiscard]] bool is_turn_over() const noexcept {
    if (!editor_) return false;
    const double replays = replays_in_turn();
    const auto is_owed = [](const Kind& kind) { return kind.owed >= 1 && kind.rate > 0; };
    const auto is_starved = [](const Kind& kind) {
      return kind.owed == kind.most_owed() && kind.rate > 2 * kind.planned_rate;
    };
    if (taps_.empty()) return std::ranges::any_of(kinds_, is_owed);
    const auto age = static_cast<double>(age_);
    return age >= replays || (8 * age >= replays && std::ranges::any_of(kinds_, is_starved));
  }

  /// Chooses the next turn's sites, and makes their variant.
  void begin_turn(Executor& executor, std::span<std::byte> space, std::uint64_t memory,
                  Stream stream) {
    age_ = 0;
    std::deque<Tap> next = choose_taps(space.size());
    const auto is_same = [](const Tap& a, const Tap& b) { return &a.site() == &b.site(); };
    if (std::exchange(memory_, memory) == memory &&
        std::ranges::is_permutation(next, taps_, is_same))
      return;
    taps_.clear();
    if (next.empty()) return;
    editor_->begin();
    for (Tap& tap : next) {
      const GraphSite& site = tap.site();
      std::optional<CheckBuilder> builder;
      const auto before = [&] {
        builder.emplace(executor, 0, editor_->stream(),
                        BumpAllocator(space.subspan(tap.begin, tap.end - tap.begin)));
        builder->preserve(*site.call);
        builder->toggle_clock();
      };
      editor_->insert(site.chain, GraphEditor::Side::kBefore, before, tap.nodes);
      editor_->insert(
          site.chain, GraphEditor::Side::kAfter, [&] { tap.copy = builder->set_aside(*site.call); },
          tap.nodes);
    }
    editor_->finish(stream);
    taps_ = std::move(next);
  }

 private:
  static constexpr double kBuildNsPerNode = 10'000;  ///< To copy, instantiate and upload one.
  /// Taps that are not due are disabled nodes, so this bounds what they add to a check.
  static constexpr double kTapsPerCheck = 8;
  static constexpr double kMostTaps = 512;

  /// The graph's sites of one kind of kernel.
  struct Kind {
    KernelKind* kind;
    std::vector<GraphSite> sites{};
    std::vector<std::size_t> reachable{};  ///< In the order of their turns.
    OpMeter::Works works{};
    double check_ns = 0;      ///< The mean of one check.
    double rate = 0;          ///< Checks in a replay.
    double planned_rate = 0;  ///< The same when the turn began.
    double owed = 0;
    std::size_t next = 0;
    std::uint64_t room = ~std::uint64_t{0};  ///< What its reachable sites are known to fit in.
    std::uint64_t first_number = 0;  ///< In this replay, among the step's calls of the kind.

    [[nodiscard]] double most_owed() const noexcept { return std::max(4.0, 2 * rate); }
  };

  void take_stock(Kind& kind) const {
    kind.reachable.clear();
    kind.works = {};
    for (std::size_t i = 0; i < kind.sites.size(); ++i) {
      const GraphSite& site = kind.sites[i];
      kind.works.add({site.work.work, site.work.portion, site.obstacle}, true);
      if (site.obstacle == Obstacle::kNone) kind.reachable.push_back(i);
    }
    // The golden ratio spreads each turn's sites over the graph.
    std::ranges::sort(kind.reachable, {}, [](std::uint64_t i) { return i * 0x9e3779b97f4a7c15; });
    kind.check_ns = kind.works.time_to_verify(model_, kind.kind->is_gemm) /
                    std::max(1.0, static_cast<double>(kind.reachable.size()));
  }

  /// So many that making the variant takes the host half as long as its checks take the GPU.
  [[nodiscard]] double replays_in_turn() const noexcept {
    double checks_ns = 1;
    for (const Kind& kind : kinds_) checks_ns += kind.rate * kind.check_ns;
    return 2 * kBuildNsPerNode * static_cast<double>(editor_->nodes()) / checks_ns;
  }

  /// The kinds that will be due in the turn get taps, first those that are owed most.
  std::deque<Tap> choose_taps(std::uint64_t bytes) {
    const double replays = std::max(1.0, replays_in_turn());
    std::vector<Kind*> wanting;
    double rate = 0;
    for (Kind& kind : kinds_) {
      rate += kind.planned_rate = kind.rate;
      if (kind.rate > 0 && kind.owed + replays * kind.rate >= 1) wanting.push_back(&kind);
    }
    std::ranges::stable_sort(wanting, {}, [](const Kind* kind) {
      return std::pair(-std::floor(kind->owed / std::max(1.0, kind->rate)), -kind->rate);
    });
    const double most = std::clamp(kTapsPerCheck * rate, kTapsPerCheck, kMostTaps);
    std::deque<Tap> taps;
    std::uint64_t used = 0;
    for (Kind* kind : wanting) {
      bar_larger_than(*kind, bytes);
      const double count =
          std::min({std::ceil(kind->rate), static_cast<double>(kind->reachable.size()),
                    most - static_cast<double>(taps.size())});
      for (int i = 0; i < count; ++i) {
        const std::size_t index = kind->reachable[kind->next++ % kind->reachable.size()];
        const std::uint64_t size = CheckBuilder::tap_bytes(*kind->sites[index].call);
        const std::uint64_t begin = used + size <= bytes ? used : 0;
        used = taps.emplace_back(Tap{kind, index, begin, begin + size}).end;
      }
    }
    return taps;
  }

  void bar_larger_than(Kind& kind, std::uint64_t bytes) const {
    if (std::exchange(kind.room, bytes) == bytes) return;
    for (GraphSite& site : kind.sites) {
      if (site.obstacle == Obstacle::kNone && CheckBuilder::tap_bytes(*site.call) > bytes)
        site.obstacle = Obstacle::kMemory;
    }
    take_stock(kind);
  }

  std::unique_ptr<GraphEditor> editor_;
  CostModel model_;
  std::deque<Kind> kinds_;
  std::deque<Tap> taps_;
  std::uint64_t memory_ = 0;
  std::uint64_t age_ = 0;  ///< Replays in this turn.
};

}  // namespace sdcwatch::detail
