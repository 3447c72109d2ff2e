#pragma once

// The probe's NCCL sweep: timed and checked all-reduces of doubling sizes, over the GPUs of one
// node or of two.

#include <nccl.h>

#include <deque>
#include <filesystem>
#include <fstream>
#include <thread>

#include "memory.cuh"

namespace sdcwatch::probe {

/// An all-reduce's input, before the rank is added. It is a small integer, so the sum is exact in
/// any order.
__device__ inline float input_at(std::uint64_t index, std::uint64_t salt) {
  return static_cast<float>(mix_bits(index + (salt << 40)) >> 48);
}

__global__ void write_inputs(float* input, float* output, std::uint64_t count, int rank,
                             std::uint64_t salt) {
  for_each_index(count, [&](std::uint64_t i) {
    input[i] = input_at(i, salt) + static_cast<float>(rank);
    output[i] = -1;
  });
}

__global__ void check_sums(const float* output, std::uint64_t count, int ranks, std::uint64_t salt,
                           unsigned long long* wrong) {
  const int rank_sum = ranks * (ranks - 1) / 2;
  for_each_index(count, [&](std::uint64_t i) {
    if (output[i] != static_cast<float>(ranks) * input_at(i, salt) + static_cast<float>(rank_sum))
      atomicAdd(wrong, 1);
  });
}

class AllReduceSweep {
 public:
  /// Creates a communicator over `gpus`. If `folder` is not empty, this node is `side` 0 or 1 of a
  /// pair, and the two exchange their handshakes through files in that folder.
  AllReduceSweep(const std::vector<GpuUnderTest>& gpus, std::uint64_t max_bytes, int side,
                 const std::filesystem::path& folder)
      : max_bytes_(max_bytes), ranks_(static_cast<int>(gpus.size())) {
    for (const GpuUnderTest& gpu : gpus) {
      check(cudaSetDevice(gpu.index));
      if (usable_bytes() < 2 * max_bytes)
        throw TestUnavailable("a GPU has too little memory for the largest size");
      locals_.emplace_back(gpu, max_bytes / sizeof(float));
    }
    Handshake own{{}, ranks_};
    if (side == 0) check_status(ncclGetUniqueId(&own.id));
    if (!folder.empty()) {
      const Handshake other = exchange_handshakes(own, side, folder);
      ranks_ += other.gpus;
      first_rank_ = side == 0 ? 0 : other.gpus;
      if (side != 0) own.id = other.id;
    }
    in_nccl_group([&](LocalRank& local) {
      check_status(ncclCommInitRank(&local.comm, ranks_, own.id, first_rank_ + local.gpu.index));
    });
  }

  /// Prints a line for each size and GPU.
  void run() {
    for (std::uint64_t bytes = 8; bytes <= max_bytes_; bytes *= 2) run_size(bytes);
    for (LocalRank& local : locals_) ncclCommDestroy(local.comm);
  }

 private:
  struct Handshake {
    ncclUniqueId id;
    int gpus;
  };

  /// One of this node's GPUs, with its buffers and its communicator.
  struct LocalRank {
    LocalRank(const GpuUnderTest& device, std::uint64_t count)
        : gpu(device), input(count), output(count) {}

    const GpuUnderTest& gpu;
    DeviceArray<float> input;
    DeviceArray<float> output;
    DeviceArray<unsigned long long> wrong{std::vector<unsigned long long>(1)};
    EventTimer timer;
    ncclComm_t comm = nullptr;
    double best_us = 0;
  };

  static void check_status(ncclResult_t result) {
    if (result != ncclSuccess)
      throw std::runtime_error(fmt::format("NCCL has failed: {}", ncclGetErrorString(result)));
  }

  /// Writes this side's handshake, and waits for the other's. Normally the caller's timeout ends a
  /// vain wait; the limit of an hour is for when the caller has gone.
  static Handshake exchange_handshakes(const Handshake& own, int side,
                                       const std::filesystem::path& folder) {
    constexpr int kMaxPolls = 36'000;
    std::ofstream(folder / std::to_string(side), std::ios::binary)
        .write(reinterpret_cast<const char*>(&own), sizeof(own));
    std::error_code ignored;
    // Listing the folder clears NFS's cached answer that the file is absent.
    for (int polls = 0; polls < kMaxPolls && std::filesystem::directory_iterator(folder, ignored) !=
                                                 std::filesystem::directory_iterator();
         ++polls) {
      Handshake other{};
      if (std::ifstream(folder / std::to_string(1 - side), std::ios::binary)
              .read(reinterpret_cast<char*>(&other), sizeof(other)))
        return other;
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    throw TestUnavailable(
        fmt::format("the node cannot reach its partner through {}, which all nodes must share",
                    folder.string()));
  }

  template <class Body>
  void for_each_rank(Body&& body) {
    for (LocalRank& local : locals_) {
      check(cudaSetDevice(local.gpu.index));
      body(local);
    }
  }

  template <class Body>
  void in_nccl_group(Body&& body) {
    check_status(ncclGroupStart());
    for_each_rank(body);
    check_status(ncclGroupEnd());
  }

  /// Measures one size. The first round warms up, and the fastest of the others counts.
  void run_size(std::uint64_t bytes) {
    constexpr int kRounds = 4;
    const std::uint64_t count = bytes / sizeof(float);
    const int repeats = bytes * 64 <= max_bytes_ && max_bytes_ > 1 << 20 ? 16 : 1;
    const auto reduce = [&](LocalRank& local) {
      check_status(ncclAllReduce(local.input.get(), local.output.get(), count, ncclFloat, ncclSum,
                                 local.comm, nullptr));
    };
    for (int round = 0; round < kRounds; ++round) {
      for_each_rank([&](LocalRank& local) {
        write_inputs<<<blocks_for(count, local.gpu), kThreads>>>(
            local.input.get(), local.output.get(), count, first_rank_ + local.gpu.index, round);
      });
      in_nccl_group(reduce);  // Synchronises the GPUs before the timers start.
      for_each_rank([](LocalRank& local) { local.timer.start(); });
      for (int repeat = 0; repeat < repeats; ++repeat) in_nccl_group(reduce);
      for_each_rank([&](LocalRank& local) {
        local.timer.stop();
        check_sums<<<blocks_for(count, local.gpu), kThreads>>>(local.output.get(), count, ranks_,
                                                               round, local.wrong.get());
      });
      for_each_rank([&](LocalRank& local) {
        const double time = local.timer.microseconds() / repeats;
        local.best_us = round <= 1 ? time : std::min(local.best_us, time);
      });
    }
    for_each_rank([&](LocalRank& local) {
      local.gpu.print_line("sweep", fmt::format(R"("bytes":{},"us":{:.2f},"wrong":{})", bytes,
                                                local.best_us, local.wrong.read()[0]));
      check(cudaMemset(local.wrong.get(), 0, sizeof(unsigned long long)));
    });
  }

  std::deque<LocalRank> locals_;
  std::uint64_t max_bytes_;
  int ranks_;
  int first_rank_ = 0;
};

}  // namespace sdcwatch::probe
