#pragma once

// A data-parallel job in one thread, with a real monitor for each rank. Faults are made in its
// tensors, and the monitors see only those.

#include <functional>
#include <numeric>
#include <sdcwatch/sdcwatch.hpp>

#include "evidence.hpp"
#include "folder.hpp"
#include "reference.hpp"

namespace test {

using Values = std::vector<float>;

/// Changes one rank's tensor in one step.
using Damage = std::function<void(int rank, int step, Values& values)>;

inline Damage at(int faulty_rank, int faulty_step, const std::function<void(Values&)>& change) {
  return [=](int rank, int step, Values& values) {
    if (rank == faulty_rank && step == faulty_step) change(values);
  };
}

inline void flip_low_bit(Values& values) { flip_bit(&values[7], 0); }

/// A monitor for each rank, with four ranks on a node.
class Ranks {
 public:
  Ranks(const std::filesystem::path& out, int count, sdcwatch::Config config = {}) {
    config.out = out;
    config.world_size = count;
    if (config.job_id.empty()) config.job_id = "job";
    if (config.ring_records == sdcwatch::Config{}.ring_records) config.ring_records = 1 << 13;
    for (int rank = 0; rank < count; ++rank) {
      config.rank = rank;
      config.node_id = "n" + std::to_string(rank / 4);
      config.device_id = "GPU-" + std::to_string(rank);
      monitors_.push_back(std::make_unique<sdcwatch::Monitor>(config));
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(monitors_.size()); }
  sdcwatch::Monitor& operator[](int rank) { return *monitors_[static_cast<std::size_t>(rank)]; }

  void step() {
    for (auto& monitor : monitors_) monitor->step();
  }
  void close() {
    for (auto& monitor : monitors_) monitor->close();
  }

 private:
  std::vector<std::unique_ptr<sdcwatch::Monitor>> monitors_;
};

/// The job's options and faults. `run` writes its evidence, and `verdict` also judges it.
struct Training {
  int ranks = 4;
  int steps = 40;
  int layers = 2;
  sdcwatch::Config config{};
  bool record_weights = true;
  bool record_collectives = true;
  Damage initial{};   ///< Of the weights, at the first step.
  Damage gradient{};  ///< Before the all-reduce.
  Damage received{};  ///< The all-reduce's output.
  Damage weight{};    ///< After the update.

  /// Faults are made in layer 1.
  void run(const std::filesystem::path& out) const {
    Ranks monitors(out, ranks, config);
    std::vector<std::vector<Values>> weights(layers, std::vector(ranks, normal_values(kSize, 1)));
    const int first = static_cast<int>(config.first_step);
    for (int rank = 0; initial && rank < ranks; ++rank) initial(rank, first, weights[1][rank]);
    for (int step = first; step < first + steps; ++step) {
      for (int layer = 0; layer < layers; ++layer) update(monitors, step, layer, weights[layer]);
      monitors.step();
    }
  }

  [[nodiscard]] sdcwatch::Verdict verdict() const {
    const TempFolder folder;
    run(folder.path);
    return judge(folder.path);
  }

 private:
  static constexpr std::size_t kSize = 256;

  void update(Ranks& monitors, int step, int layer, std::vector<Values>& weights) const {
    const std::string name = "layer" + std::to_string(layer);
    const auto strike = [&](const Damage& fault, int rank, Values& values) {
      if (fault && layer == 1) fault(rank, step, values);
    };
    std::vector<Values> gradients(ranks);
    std::vector<sdcwatch::PendingCollective> calls(ranks);
    Values sum(kSize);
    for (int rank = 0; rank < ranks; ++rank) {
      Values& mine = gradients[rank] =
          normal_values(kSize, splitmix(step) + 1000ULL * layer + rank);
      strike(gradient, rank, mine);
      monitors[rank].record(name + ".grad", mine, sdcwatch::Role::kGradient);
      if (record_collectives)
        calls[rank] =
            monitors[rank].before({.input = mine.data(), .output = mine.data(), .count = kSize});
      for (std::size_t i = 0; i < kSize; ++i) sum[i] += mine[i];
    }
    for (int rank = 0; rank < ranks; ++rank) {
      std::copy(sum.begin(), sum.end(), gradients[rank].begin());
      strike(received, rank, gradients[rank]);
      monitors[rank].after(calls[rank]);
      // As a loss scaler does, skip an update that overflowed.
      const bool skip = config.loss_scaling &&
                        sdcwatch::scan(sum).inf_count() + sdcwatch::scan(sum).nan_count() != 0;
      for (std::size_t i = 0; !skip && i < kSize; ++i)
        weights[rank][i] -= 0x1p-10F * gradients[rank][i];
      strike(weight, rank, weights[rank]);
      if (record_weights)
        monitors[rank].record(name + ".weight", weights[rank], sdcwatch::Role::kReplica);
    }
  }
};

}  // namespace test
