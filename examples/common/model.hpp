#pragma once

// The examples' model: a small language model that predicts the next character from the last eight,
// through an embedding and one hidden layer. Each operation is a function of an index, which a
// backend runs for all indices, as a loop on the CPU or as a kernel on a GPU.

#include <cmath>
#include <cstdint>
#include <random>
#include <sdcwatch/faults/faults.hpp>
#include <sdcwatch/verify/verifier.hpp>
#include <span>
#include <vector>

#ifdef __CUDACC__
#define EXAMPLE_OP [=] __device__
#else
#define EXAMPLE_OP [=]
#endif

namespace example {

inline constexpr int kVocabulary = 128;
inline constexpr int kContext = 8;
inline constexpr int kWidth = 16;
inline constexpr int kInputs = kContext * kWidth;
inline constexpr int kHidden = 128;
inline constexpr int kBatch = 64;

/// A layer's range within the flat arrays of parameters.
struct Layer {
  const char* name;
  int first;
  int size;
};
inline constexpr Layer kEmbedding{"embedding", 0, kVocabulary * kWidth};
inline constexpr Layer kMiddle{"hidden", kEmbedding.size, kInputs * kHidden};
inline constexpr Layer kOutput{"output", kMiddle.first + kMiddle.size, kHidden * kVocabulary};
inline constexpr int kParameters = kOutput.first + kOutput.size;

/// A view of a matrix. `row` and `column` are the strides of its two indices, in elements.
struct Matrix {
  const float* data;
  int row;
  int column;

  [[nodiscard]] Matrix transposed() const { return {data, column, row}; }
  [[nodiscard]] Matrix at(const void* other) const {
    return {static_cast<const float*>(other), row, column};
  }
  [[nodiscard]] sdcwatch::Matrix view(std::uint64_t rows, std::uint64_t columns) const {
    return {data,    sdcwatch::Dtype::kFloat32,       rows,
            columns, static_cast<std::uint64_t>(row), static_cast<std::uint64_t>(column)};
  }
};

/// The model's arrays, which live in the backend's memory, and its training step.
template <class Backend>
struct Model {
  Backend& backend;
  sdcwatch::Verifier* verifier = nullptr;
  sdcwatch::faults::Defect* defect = nullptr;
  float* weights = backend.template array<float>(kParameters);
  float* gradients = backend.template array<float>(kParameters);
  float* momentum = backend.template array<float>(kParameters);
  float* variance = backend.template array<float>(kParameters);
  int* tokens = backend.template array<int>(kBatch * (kContext + 1));
  float* inputs = backend.template array<float>(kBatch * kInputs);
  float* hidden = backend.template array<float>(kBatch * kHidden);
  float* logits = backend.template array<float>(kBatch * kVocabulary);
  float* losses = backend.template array<float>(kBatch);
  float* hidden_gradient = backend.template array<float>(kBatch * kHidden);
  float* input_gradient = backend.template array<float>(kBatch * kInputs);

  /// Sets the same random weights on every rank.
  void initialise() {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::vector<float> values(kParameters);
    for (int i = 0; i < kParameters; ++i)
      values[i] = normal(random) * (i < kEmbedding.size ? 1.0F : 0.05F);
    backend.upload(weights, std::span<const float>(values));
  }

  /// Computes `product = a * b`. With a verifier, it describes the product and passes a callback
  /// that computes it, so that the verifier can run it again on other buffers.
  void multiply(Matrix a, Matrix b, float* product, int rows, int inner, int columns) {
    if (verifier == nullptr) return compute(a, b, product, rows, inner, columns);
    const sdcwatch::Gemm gemm{.a = a.view(rows, inner),
                              .b = b.view(inner, columns),
                              .d = Matrix{product, columns, 1}.view(rows, columns),
                              .accumulation = sdcwatch::Accumulation::kFloat32};
    const auto on = [&](const void* left, const void* right, void* result) {
      compute(a.at(left), b.at(right), static_cast<float*>(result), rows, inner, columns);
    };
    verifier->gemm("multiply", gemm, on, backend.stream);
  }

  /// The GEMM kernel. An injected `defect` acts here, so it strikes the verifier's runs just as it
  /// does the job's.
  void compute(Matrix a, Matrix b, float* product, int rows, int inner, int columns) {
    backend.for_each(
        rows * columns, EXAMPLE_OP(int i) {
          const float* left = a.data + std::ptrdiff_t{i / columns} * a.row;
          const float* right = b.data + std::ptrdiff_t{i % columns} * b.column;
          float sum = 0;
          for (int k = 0; k < inner; ++k, left += a.column, right += b.row) sum += *left * *right;
          product[i] = sum;
        });
    if (defect == nullptr) return;
    const sdcwatch::faults::Strike strike =
        defect->next(sdcwatch::faults::kFloat32, std::uint64_t{1} * rows * columns, columns);
    if (strike.size() != 0)
      backend.for_each(
          static_cast<int>(strike.size()), EXAMPLE_OP(int i) { strike.apply(product, i); });
  }

  /// Computes the losses, and leaves their gradient with respect to the logits in `logits`.
  void forward() {
    const Model m = *this;
    backend.for_each(
        kBatch * kInputs, EXAMPLE_OP(int i) {
          const int token = m.tokens[i / kInputs * (kContext + 1) + i % kInputs / kWidth];
          m.inputs[i] = m.weights[token * kWidth + i % kWidth];
        });
    multiply({inputs, kInputs, 1}, {weights + kMiddle.first, kHidden, 1}, hidden, kBatch, kInputs,
             kHidden);
    backend.for_each(kBatch * kHidden, EXAMPLE_OP(int i) { m.hidden[i] = tanhf(m.hidden[i]); });
    multiply({hidden, kHidden, 1}, {weights + kOutput.first, kVocabulary, 1}, logits, kBatch,
             kHidden, kVocabulary);
    backend.for_each(
        kBatch, EXAMPLE_OP(int row) {
          float* z = m.logits + std::ptrdiff_t{row} * kVocabulary;
          const int target = m.tokens[row * (kContext + 1) + kContext];
          float top = z[0];
          for (int k = 1; k < kVocabulary; ++k) top = fmaxf(top, z[k]);
          float sum = 0;
          for (int k = 0; k < kVocabulary; ++k) sum += z[k] = expf(z[k] - top);
          m.losses[row] = -logf(z[target] / sum);
          for (int k = 0; k < kVocabulary; ++k)
            z[k] = (z[k] / sum - (k == target ? 1.0F : 0.0F)) / kBatch;
        });
  }

  void backward() {
    const Model m = *this;
    const Matrix errors{logits, kVocabulary, 1};
    const Matrix middle{hidden_gradient, kHidden, 1};
    multiply(Matrix{hidden, kHidden, 1}.transposed(), errors, gradients + kOutput.first, kHidden,
             kBatch, kVocabulary);
    multiply(errors, Matrix{weights + kOutput.first, kVocabulary, 1}.transposed(), hidden_gradient,
             kBatch, kVocabulary, kHidden);
    backend.for_each(
        kBatch * kHidden,
        EXAMPLE_OP(int i) { m.hidden_gradient[i] *= 1 - m.hidden[i] * m.hidden[i]; });
    multiply(Matrix{inputs, kInputs, 1}.transposed(), middle, gradients + kMiddle.first, kInputs,
             kBatch, kHidden);
    multiply(middle, Matrix{weights + kMiddle.first, kHidden, 1}.transposed(), input_gradient,
             kBatch, kHidden, kInputs);
    backend.for_each(
        kEmbedding.size, EXAMPLE_OP(int i) {
          float sum = 0;
          for (int at = 0; at < kBatch * kContext; ++at) {
            if (m.tokens[at + at / kContext] == i / kWidth)
              sum += m.input_gradient[at * kWidth + i % kWidth];
          }
          m.gradients[i] = sum;
        });
  }

  /// One step of Adam. If `faulty`, the last bit of one weight comes out wrong, with no error.
  void update(int step, bool faulty) {
    const Model m = *this;
    const auto rate = static_cast<float>(0.01 * std::sqrt(1 - std::pow(0.99, step + 1)) /
                                         (1 - std::pow(0.9, step + 1)));
    const int faulty_index = faulty ? kMiddle.first + 4321 : -1;
    backend.for_each(
        kParameters, EXAMPLE_OP(int i) {
          const float g = m.gradients[i];
          m.momentum[i] += 0.1F * (g - m.momentum[i]);
          m.variance[i] += 0.01F * (g * g - m.variance[i]);
          const float weight = m.weights[i] - rate * m.momentum[i] / (sqrtf(m.variance[i]) + 1e-8F);
          m.weights[i] = i == faulty_index ? nextafterf(weight, 1e9F) : weight;
        });
  }
};

}  // namespace example
