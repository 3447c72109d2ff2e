#pragma once

// Made-up traces of a chain of operations, in which an error spoils all that follows it.

#include <job/replay/replay_plan.hpp>

namespace test {

struct Chain {
  static constexpr std::size_t kOps = 6;
  static constexpr std::size_t kCollective = 3;

  std::vector<std::string> devices;
  std::size_t runs = 10;
  /// What a device adds to the result of an op in a run. 0 means that it computes it correctly.
  std::function<std::uint64_t(const std::string& device, std::size_t op, std::size_t run)> error =
      [](const std::string&, std::size_t, std::size_t) { return 0; };

  [[nodiscard]] sdcwatch::cli::Trace trace(std::size_t members = 1) const {
    using namespace sdcwatch::cli;
    using sdcwatch::detail::mix;
    Trace made{"trace", std::vector<MemberTrace>(members)};
    for (std::size_t m = 0; m < members; ++m) {
      MemberTrace& member = made.members[m];
      member.rank = static_cast<int>(m);
      member.device = {"node", devices[m % devices.size()], ""};
      member.platform = {{"torch", "2"}};
      member.runs = runs;
      member.operands.resize(runs * kOps);
      for (std::size_t op = 0; op < kOps; ++op) {
        member.ops.push_back({fmt::format("op{}", op), "layer", "forward", 0, "1",
                              op == kCollective ? TracedOp::kCollective : TracedOp::kExact});
      }
    }
    for (std::size_t run = 0; run < runs; ++run) {
      std::vector<std::uint64_t> values(members);
      for (std::size_t op = 0; op < kOps; ++op) {
        const std::uint64_t sum = std::accumulate(values.begin(), values.end(), std::uint64_t{0});
        for (std::size_t m = 0; m < members; ++m) {
          values[m] = op == kCollective
                          ? sum
                          : mix(values[m], op, m) + error(made.members[m].device.gpu_uuid, op, run);
          made.members[m].results.push_back(values[m]);
        }
      }
    }
    return made;
  }
};

}  // namespace test
