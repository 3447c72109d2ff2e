#pragma once

// The data-parallel training loop of the CPU and the CUDA example. The lines that mention `monitor`
// or `verifier` are all that sdcwatch adds to it.

#include <unistd.h>

#include <fstream>
#include <iterator>
#include <numeric>
#include <sdcwatch/sdcwatch.hpp>
#include <sstream>

#include "model.hpp"
#include "options.hpp"

namespace example {

inline std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (text.size() <= kContext)
    throw std::runtime_error("cannot read at least 9 characters from " + path);
  return text;
}

/// Draws `kBatch` random excerpts, each of `kContext` characters and the target that follows them.
inline std::vector<int> draw_batch(const std::string& text, std::mt19937& random) {
  std::vector<int> tokens;
  for (int row = 0; row < kBatch; ++row) {
    for (const char c : text.substr(random() % (text.size() - kContext), kContext + 1)) {
      tokens.push_back(c & (kVocabulary - 1));
    }
  }
  return tokens;
}

inline void show_progress(int step, int steps, const std::vector<float>& losses) {
  const bool terminal = isatty(STDOUT_FILENO) != 0;
  if (!terminal && step % 50 != 0 && step + 1 != steps) return;
  std::printf("%s  step %3d of %d   loss %.4f%s", terminal ? "\r" : "", step + 1, steps,
              std::accumulate(losses.begin(), losses.end(), 0.0) / kBatch,
              terminal && step + 1 != steps ? "" : "\n");
  std::fflush(stdout);
}

/// The monitor's settings for one rank. With `--nodes`, the ranks are dealt to those nodes in turn.
inline sdcwatch::Config config_of(const Options& options, int rank) {
  sdcwatch::Config config{
      .out = options.out, .rank = rank, .world_size = options.ranks, .job_id = "demo"};
  std::vector<std::string> nodes;
  std::istringstream list(options.nodes);
  for (std::string node; std::getline(list, node, ',');) nodes.push_back(node);
  if (nodes.empty()) return config;
  const auto index = static_cast<std::size_t>(rank);
  config.node_id = nodes[index % nodes.size()];
  config.device_id = config.node_id + "-card" + std::to_string(index / nodes.size());
  return config;
}

/// Trains one rank. `monitor` and `verifier` are null for an unwatched run.
template <class Backend>
void train(Backend& backend, sdcwatch::Monitor* monitor, sdcwatch::Verifier* verifier,
           const Options& options, int rank) {
  using sdcwatch::Role;
  const auto floats = [](const float* data, int size) {
    return sdcwatch::Tensor(data, static_cast<std::uint64_t>(size), sdcwatch::Dtype::kFloat32);
  };
  const std::string text = read_text(options.text);
  std::mt19937 random(static_cast<unsigned>(100 + rank));
  Model<Backend> model{backend, verifier};
  sdcwatch::faults::Defect defect(
      {.effect = sdcwatch::faults::Effect::kLowMantissaBit, .rate = 0.1});
  model.initialise();

  const auto per_layer = [&](const float* data, const char* suffix, Role role) {
    std::vector<sdcwatch::NamedTensor> tensors;
    for (const Layer& layer : {kEmbedding, kMiddle, kOutput}) {
      tensors.push_back({std::string(layer.name) + suffix, floats(data + layer.first, layer.size)});
    }
    return monitor != nullptr
               ? std::make_unique<sdcwatch::TensorSet>(monitor->prepare(tensors, role))
               : nullptr;
  };
  const auto gradients = per_layer(model.gradients, ".grad", Role::kGradient);
  const auto weights = per_layer(model.weights, ".weight", Role::kReplica);

  for (int step = 0; step < options.steps; ++step) {
    const std::vector<int> batch = draw_batch(text, random);
    backend.upload(model.tokens, std::span(batch));
    const bool fault_starts = rank == options.faulty_rank && step == options.faulty_step;
    if (fault_starts && options.fault == "gemm") model.defect = &defect;
    model.forward();
    model.backward();
    if (monitor != nullptr) {
      monitor->record("hidden", floats(model.hidden, kBatch * kHidden), Role::kActivation,
                      backend.stream);
      monitor->record(*gradients, backend.stream);
    }
    backend.average(model.gradients, kParameters);
    model.update(step, fault_starts && options.fault == "optimizer");
    if (monitor != nullptr) {
      monitor->record(*weights, backend.stream);
      monitor->step(backend.stream);
    }
    if (rank == 0) show_progress(step, options.steps, backend.download(model.losses, kBatch));
    if (monitor != nullptr && monitor->should_stop()) {
      std::printf("  rank %d stops after step %d\n", rank, step);
      break;
    }
  }

  const std::vector<float> final_weights = backend.download(model.weights, kParameters);
  if (rank == 0) {
    std::printf("  digest of the weights %016llx\n",
                static_cast<unsigned long long>(sdcwatch::scan(final_weights).digest()));
  }
}

}  // namespace example
