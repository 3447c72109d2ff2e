#pragma once

// Writes a job's logs directly, for tests that make up its timings and heartbeats.

#include <deque>
#include <numeric>
#include <sdcwatch/evidence/writer.hpp>

#include "evidence.hpp"
#include "folder.hpp"

namespace test {

class Timings {
 public:
  /// Group 0 is the world. Each `per_node` ranks share a node, and each `per_group` ranks form a
  /// group with the index 1.
  explicit Timings(std::uint32_t ranks, std::uint32_t per_node = 1, std::uint32_t per_group = 2) {
    using namespace sdcwatch::detail;
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      const Identity who{"job",
                         fmt::format("n{}", rank / per_node),
                         fmt::format("GPU-{}", rank),
                         "0000:01:00.0",
                         rank,
                         ranks,
                         rank + 1};
      LogWriter& log = logs_.emplace_back(
          folder_.path, who, 1 << 30, [](std::uint32_t) { return "weight"; }, nullptr);
      log.add(GroupEntry{0, 0, ranks, rank, "world"});
      log.add(GroupEntry{1, 1 + rank / per_group, per_group, rank % per_group,
                         fmt::format("team{}", rank / per_group)});
    }
  }

  sdcwatch::detail::LogWriter& operator[](std::size_t rank) { return logs_[rank]; }

  void end_step(std::uint64_t step) {
    sdcwatch::detail::Record mark{};
    mark.label.kind = sdcwatch::detail::Kind::kStep;
    mark.label.step = step;
    for (auto& log : logs_) log.add(mark);
  }

  sdcwatch::Verdict verdict() {
    for (auto& log : logs_) log.flush();
    return judge(folder_.path, "", 1, true);
  }

 private:
  TempFolder folder_;
  std::deque<sdcwatch::detail::LogWriter> logs_;
};

}  // namespace test
