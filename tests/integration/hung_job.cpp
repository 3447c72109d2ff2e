// Usage: hung_job DIR NODE... Writes the evidence of a job with a rank on each node, in which rank
// 1 fell silent and the others timed out.

#include <sdcwatch/evidence/folder.hpp>

#include "../support/folder.hpp"

using namespace sdcwatch;
using namespace sdcwatch::detail;

int main(int argc, char** argv) try {
  const char* job = std::getenv("SDCWATCH_JOB_ID");
  if (job == nullptr) job = std::getenv("SLURM_JOB_ID");
  if (argc < 4 || job == nullptr) return 2;
  const auto ranks = static_cast<std::uint32_t>(argc - 2);
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const CollectiveState waiting{
      7, 64, 0, 0, Operation::kAllReduce, Dtype::kFloat32, CollectiveStage::kInside};

  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    const std::string node = argv[rank + 2];
    Identity who{job, node, node + "-card0", "", rank, ranks, rank};
    who.started_ns = static_cast<std::uint64_t>(now.count());
    std::string bytes(kFileMagic);
    encode(bytes, Header{kFormatVersion, 0, who});
    encode(bytes, GroupEntry{0, 0, ranks, rank, "world"});
    if (rank != 1)
      encode(bytes, Heartbeat{0, 4000, 2000, 4000, ExitCause::kTerminated, true, true, {waiting}});
    const auto folder = std::filesystem::path(argv[1]) / node;
    std::filesystem::create_directories(folder);
    test::write_file(folder / segment_name(who, 0), bytes);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
