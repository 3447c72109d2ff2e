#include <future>
#include <sdcwatch/cuda/monitor.cuh>
#include <sdcwatch/nccl/divergence.cuh>

#include "../support/catch.hpp"
#include "../support/evidence.hpp"
#include "../support/folder.hpp"
#include "../support/reference.hpp"
#include "support.cuh"

using namespace test;
namespace nccl = sdcwatch::nccl;

namespace {

/// Each replica is on a GPU and a thread of its own. With `out`, each has a monitor.
std::vector<nccl::Divergence> diverge(const std::vector<Bytes>& replicas, Dtype dtype,
                                      std::size_t shift, const nccl::DivergenceOptions& options,
                                      const std::filesystem::path& out = {}) {
  const auto ranks = static_cast<int>(replicas.size());
  ncclUniqueId id;
  check(ncclGetUniqueId(&id));
  std::vector<std::future<nccl::Divergence>> running;
  for (int rank = 0; rank < ranks; ++rank) {
    running.push_back(std::async(std::launch::async, [&, rank] {
      check(cudaSetDevice(rank));
      std::optional<sdcwatch::cuda::Monitor> monitor;
      if (!out.empty())
        monitor.emplace(sdcwatch::Config{.out = out, .rank = rank, .world_size = ranks});
      const DeviceArray<unsigned char> bytes(shift + replicas[rank].size());
      bytes.write(replicas[rank], shift);
      ncclComm_t comm = nullptr;
      check(nccl::comm_init_rank(&comm, ranks, id, rank));
      const Tensor tensor(bytes.get() + shift, replicas[rank].size() / encoding_of(dtype).bytes,
                          dtype);
      nccl::Divergence result = nccl::exact_divergence(tensor, comm, OwnedStream(), options);
      check(nccl::comm_destroy(comm));
      return result;
    }));
  }
  std::vector<nccl::Divergence> results;
  for (auto& result : running) results.push_back(result.get());
  return results;
}

}  // namespace

TEST_CASE("The exact divergence is the true distance, chunk by chunk, in small scratch memory",
          "[nccl]") {
  const Dtype dtype = GENERATE(from_range(kFloatTypes));
  const Fill fill = GENERATE(Fill::kNarrow, Fill::kTiny);
  const std::size_t size = encoding_of(dtype).bytes;
  const std::size_t shift = fill == Fill::kTiny ? 3 : 0;
  CAPTURE(dtype, fill);
  constexpr std::size_t kCount = 20001;
  std::vector<Bytes> replicas(3, random_elements(dtype, kCount, fill, 1));
  long double squares = 0;
  for (const std::size_t element : {std::size_t{5}, std::size_t{6}, kCount - 1}) {
    flip_bit(&replicas[0][element * size], 0);
    squares += std::pow(
        decode(&replicas[0][element * size], dtype) - decode(&replicas[1][element * size], dtype),
        2);
  }

  const auto results = diverge(replicas, dtype, shift,
                               {.reference = 1, .chunk_bytes = 4096, .scratch_bytes = 10000});

  CHECK(std::abs(results[0].l2 - std::sqrt(squares)) <= 1e-12L * std::sqrt(squares) + 5e-324L);
  CHECK(results[0].differing == 3);
  REQUIRE(results[0].chunks.size() == 2);
  CHECK(results[0].chunks[0].first_element == 0);
  CHECK(results[0].chunks[0].differing == 2);
  CHECK(results[0].chunks[1].first_element == (kCount - 1) * size / 4096 * 4096 / size);
  for (const int rank : {1, 2}) CHECK((results[rank].l2 == 0 && results[rank].chunks.empty()));
}

TEST_CASE("Differences that have no size are counted, and their distance is NaN", "[nccl]") {
  std::vector<Bytes> replicas(2, Bytes(64, 0xff));
  replicas[1][0] = 0;
  const auto results = diverge(replicas, GENERATE(Dtype::kFloat32, Dtype::kInt32), 0, {});
  CHECK(results[0].l2 == 0);
  CHECK(results[1].differing == 1);
  CHECK(std::isnan(results[1].l2));
  CHECK_THROWS_WITH(nccl::exact_divergence({}, nullptr, nullptr, {.chunk_bytes = 100}),
                    contains("multiple of 16"));
}

TEST_CASE("A named divergence reaches the verdict", "[nccl]") {
  const TempFolder folder;
  std::vector<Bytes> replicas(3, Bytes(100, 0x38));  // 1 in e4m3.
  replicas[2][50] = 0x48;                            // 4.
  diverge(replicas, Dtype::kFloat8E4M3, 0, {.name = "weight"}, folder.path);
  const sdcwatch::Verdict verdict = judge(folder.path);
  REQUIRE(findings_of(verdict) == "proof replica unplaced 2@0");
  CHECK_THAT(verdict.findings[0].detail, contains("distance of exactly 3:"));
}
