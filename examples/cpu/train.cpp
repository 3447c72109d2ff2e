// Trains on the CPU, one process per rank, with an all-reduce through shared memory.

#include "../common/train.hpp"

#include <pthread.h>

#include "../common/ranks.hpp"

namespace {

/// Runs the model's operations as loops, in host memory.
class CpuBackend {
 public:
  /// The shared memory and the barrier through which the ranks average their gradients.
  struct Exchange {
    explicit Exchange(int count)
        : ranks(count),
          barrier(example::shared_array<pthread_barrier_t>(1)),
          slots(example::shared_array<float>(static_cast<std::size_t>(count) *
                                             example::kParameters)) {
      pthread_barrierattr_t shared;
      pthread_barrierattr_init(&shared);
      pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
      pthread_barrier_init(barrier, &shared, static_cast<unsigned>(count));
    }

    int ranks;
    pthread_barrier_t* barrier;
    float* slots;
  };

  CpuBackend(const Exchange& exchange, int rank, sdcwatch::Monitor* monitor)
      : exchange_(exchange), rank_(rank), monitor_(monitor) {}

  template <class T>
  T* array(int size) {
    auto values = std::make_shared<std::vector<T>>(size);
    arrays_.push_back(values);
    return values->data();
  }
  template <class T>
  static void upload(T* to, std::span<const T> values) {
    std::copy(values.begin(), values.end(), to);
  }
  static std::vector<float> download(const float* from, int size) { return {from, from + size}; }

  template <class Operation>
  static void for_each(int count, Operation operation) {
    for (int i = 0; i < count; ++i) operation(i);
  }

  /// An all-reduce that does not use NCCL. Such a collective is watched by calling the monitor's
  /// `before` and `after` around it.
  void average(float* values, int size) {
    sdcwatch::PendingCollective call;
    if (monitor_ != nullptr) {
      call = monitor_->before({.operation = sdcwatch::Operation::kAllReduce,
                               .input = values,
                               .output = values,
                               .count = static_cast<std::uint64_t>(size),
                               .reduction = sdcwatch::Reduction::kAverage});
    }
    std::copy_n(values, size, exchange_.slots + std::ptrdiff_t{rank_} * size);
    pthread_barrier_wait(exchange_.barrier);
    for (int i = 0; i < size; ++i) {
      float sum = 0;
      for (int from = 0; from < exchange_.ranks; ++from) sum += exchange_.slots[from * size + i];
      values[i] = sum / static_cast<float>(exchange_.ranks);
    }
    pthread_barrier_wait(exchange_.barrier);
    if (monitor_ != nullptr) monitor_->after(call);
  }

  const sdcwatch::Stream stream = nullptr;

 private:
  Exchange exchange_;
  int rank_;
  sdcwatch::Monitor* monitor_;
  std::vector<std::shared_ptr<void>> arrays_;
};

}  // namespace

int main(int argc, char** argv) {
  const example::Options options(argc, argv);
  const CpuBackend::Exchange exchange(options.ranks);
  return example::run_ranks(options.ranks, [&](int rank) {
    std::unique_ptr<sdcwatch::Monitor> monitor;
    std::unique_ptr<sdcwatch::Verifier> verifier;
    if (options.watch != 0) {
      monitor = std::make_unique<sdcwatch::Monitor>(example::config_of(options, rank));
      verifier = std::make_unique<sdcwatch::Verifier>(*monitor);
    }
    CpuBackend backend(exchange, rank, monitor.get());
    example::train(backend, monitor.get(), verifier.get(), options, rank);
  });
}
