#pragma once

// All-reduces of doubling sizes over the GPUs of one node or of two, timed and checked.

#include <nccl.h>

#include <deque>
#include <filesystem>
#include <fstream>
#include <thread>

#include "memory.cuh"

namespace sdcwatch::probe {

/// Small integers, whose sum is exact in any order.
__device__ inline float share_at(std::uint64_t index, std::uint64_t salt) {
  return static_cast<float>(scramble(index + (salt << 40)) >> 48);
}

__global__ void write_shares(float* input, float* output, std::uint64_t count, int rank,
                             std::uint64_t salt) {
  for_each_index(count, [&](std::uint64_t i) {
    input[i] = share_at(i, salt) + static_cast<float>(rank);
    output[i] = -1;
  });
}

__global__ void check_sums(const float* output, std::uint64_t count, int ranks, std::uint64_t salt,
                           unsigned long long* wrong) {
  const int rank_sum = ranks * (ranks - 1) / 2;
  for_each_index(count, [&](std::uint64_t i) {
    if (output[i] != static_cast<float>(ranks) * share_at(i, salt) + static_cast<float>(rank_sum))
      atomicAdd(wrong, 1);
  });
}

class Sweep {
 public:
  /// With a `folder`, it is side 0 or 1 of a pair, and meets the other there.
  Sweep(const std::vector<Gpu>& gpus, std::uint64_t most_bytes, int side,
        const std::filesystem::path& folder)
      : most_bytes_(most_bytes), ranks_(static_cast<int>(gpus.size())) {
    for (const Gpu& gpu : gpus) {
      check(cudaSetDevice(gpu.index));
      if (usable_bytes() < 2 * most_bytes)
        throw TestUnavailable("a GPU has too little memory for the largest size");
      members_.emplace_back(gpu, most_bytes / sizeof(float));
    }
    Greeting own{{}, ranks_};
    if (side == 0) require(ncclGetUniqueId(&own.id));
    if (!folder.empty()) {
      const Greeting other = meet(own, side, folder);
      ranks_ += other.gpus;
      first_rank_ = side == 0 ? 0 : other.gpus;
      if (side != 0) own.id = other.id;
    }
    together([&](Member& member) {
      require(ncclCommInitRank(&member.comm, ranks_, own.id, first_rank_ + member.gpu.index));
    });
  }

  void run() {
    for (std::uint64_t bytes = 8; bytes <= most_bytes_; bytes *= 2) run_size(bytes);
    for (Member& member : members_) ncclCommDestroy(member.comm);
  }

 private:
  struct Greeting {
    ncclUniqueId id;
    int gpus;
  };

  struct Member {
    Member(const Gpu& device, std::uint64_t count) : gpu(device), input(count), output(count) {}

    const Gpu& gpu;
    Array<float> input;
    Array<float> output;
    Array<unsigned long long> wrong{std::vector<unsigned long long>(1)};
    Stopwatch stopwatch;
    ncclComm_t comm = nullptr;
    double least_us = 0;
  };

  static void require(ncclResult_t result) {
    if (result != ncclSuccess)
      throw std::runtime_error(fmt::format("NCCL has failed: {}", ncclGetErrorString(result)));
  }

  /// It waits until whoever started it gives up, or for an hour if that one has gone.
  static Greeting meet(const Greeting& own, int side, const std::filesystem::path& folder) {
    constexpr int kMostLooks = 36'000;
    std::ofstream(folder / std::to_string(side), std::ios::binary)
        .write(reinterpret_cast<const char*>(&own), sizeof(own));
    std::error_code ignored;
    // Listing the folder makes NFS forget that the file was absent.
    for (int looks = 0;
         looks < kMostLooks && std::filesystem::directory_iterator(folder, ignored) !=
                                   std::filesystem::directory_iterator();
         ++looks) {
      Greeting other{};
      if (std::ifstream(folder / std::to_string(1 - side), std::ios::binary)
              .read(reinterpret_cast<char*>(&other), sizeof(other)))
        return other;
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    throw TestUnavailable(fmt::format(
        "it cannot meet its partner in {}, which all nodes must share", folder.string()));
  }

  template <class Body>
  void each(Body&& body) {
    for (Member& member : members_) {
      check(cudaSetDevice(member.gpu.index));
      body(member);
    }
  }

  template <class Body>
  void together(Body&& body) {
    require(ncclGroupStart());
    each(body);
    require(ncclGroupEnd());
  }

  /// The first round warms up, and the best of the others counts.
  void run_size(std::uint64_t bytes) {
    constexpr int kRounds = 4;
    const std::uint64_t count = bytes / sizeof(float);
    const int repeats = bytes * 64 <= most_bytes_ && most_bytes_ > 1 << 20 ? 16 : 1;
    const auto reduce = [&](Member& member) {
      require(ncclAllReduce(member.input.get(), member.output.get(), count, ncclFloat, ncclSum,
                            member.comm, nullptr));
    };
    for (int round = 0; round < kRounds; ++round) {
      each([&](Member& member) {
        write_shares<<<blocks_for(count, member.gpu), kThreads>>>(
            member.input.get(), member.output.get(), count, first_rank_ + member.gpu.index, round);
      });
      together(reduce);  // It lines the GPUs up.
      each([](Member& member) { member.stopwatch.start(); });
      for (int repeat = 0; repeat < repeats; ++repeat) together(reduce);
      each([&](Member& member) {
        member.stopwatch.stop();
        check_sums<<<blocks_for(count, member.gpu), kThreads>>>(member.output.get(), count, ranks_,
                                                                round, member.wrong.get());
      });
      each([&](Member& member) {
        const double time = member.stopwatch.microseconds() / repeats;
        member.least_us = round <= 1 ? time : std::min(member.least_us, time);
      });
    }
    each([&](Member& member) {
      member.gpu.say("sweep", fmt::format(R"("bytes":{},"us":{:.2f},"wrong":{})", bytes,
                                          member.least_us, member.wrong.read()[0]));
      check(cudaMemset(member.wrong.get(), 0, sizeof(unsigned long long)));
    });
  }

  std::deque<Member> members_;
  std::uint64_t most_bytes_;
  int ranks_;
  int first_rank_ = 0;
};

}  // namespace sdcwatch::probe
