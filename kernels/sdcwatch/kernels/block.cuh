#pragma once

// A block-wide reduction of `Totals`.

#include <cub/block/block_reduce.cuh>
#include <sdcwatch/scan/detail/totals.hpp>

namespace sdcwatch::detail {

/// Merges one Totals per thread, in an order that is the same from run to run.
template <int kThreads>
struct BlockTotals {
  using Reduce = cub::BlockReduce<Totals, kThreads>;
  using Storage = typename Reduce::TempStorage;

  struct Merge {
    __device__ Totals operator()(Totals a, const Totals& b) const {
      a.merge(b);
      return a;
    }
  };

  /// All threads call it, and thread 0 stores the result. A barrier must come before `storage` is
  /// used again.
  __device__ static void merge(const Totals& mine, Storage& storage, Totals& result) {
    const Totals total = Reduce(storage).Reduce(mine, Merge{});
    if (threadIdx.x == 0) result = total;
  }
};

}  // namespace sdcwatch::detail
