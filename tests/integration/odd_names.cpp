// Usage: odd_names DIR NAME. Three ranks record a replica called NAME, and one of them differs.

#include <sdcwatch/sdcwatch.hpp>

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  for (int rank = 0; rank < 3; ++rank) {
    sdcwatch::Monitor monitor(
        {.out = argv[1], .rank = rank, .world_size = 3, .job_id = argv[2], .node_id = argv[2]});
    monitor.record(argv[2], std::vector<float>{3, rank == 1 ? 5.0F : 4.0F},
                   sdcwatch::Role::kReplica);
    monitor.step();
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
