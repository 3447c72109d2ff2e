// Judging the output of nccl-tests. It has the shapes that the program prints, with made-up values.

#include <site/health/checks/fabric.hpp>
#include <site/health/parse/nccl_tests.hpp>

#include "support.hpp"

namespace test {

constexpr const char* kRow = " 4096 1024 float sum -1 20.50 0.20 0.30 0 20.10 0.20 0.30 0\n";
constexpr const char* kEnd = "# Out of bounds values : 0 OK\n";

/// A run up to its table's first row. Each of `ranks` is `RANK GROUP HOST`.
std::string opening(const Strings& ranks) {
  std::string text = "# nThread 1 nGpus 1 minBytes 4096 maxBytes 4096\n";
  for (const std::string& rank : ranks) {
    const StringViews words = split(rank, " ");
    text += fmt::format("# Rank {} Group {} Pid 7 on {} device 0 [0x1b] NVIDIA H100\n", words[0],
                        words[1], words[2]);
  }
  return text + "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n";
}

/// What is said of `run`, in one log with whole runs of the nodes a and b.
Strings judged(const std::string& run) {
  const std::string good = opening({"0 0 a", "1 0 b"}) + kRow + kEnd;
  return unpassed(judge_runs(parse_nccl_tests(good + run + good), 0.25));
}

TEST_CASE("The tables of nccl-tests are read by their headings") {
  const std::vector<SweepResult> sweeps =
      parse_nccl_tests(read_text("nccl-tests-2.19.txt") + read_text("nccl-tests-2.11.txt"));

  REQUIRE(sweeps.size() == 2);
  CHECK(sweeps[0].nodes == std::set<std::string>{"gpu-1", "gpu-2"});
  CHECK(sweeps[0].microseconds ==
        std::map<std::uint64_t, double>{{8, 20.25}, {1 << 20, 88}, {1 << 30, 23000}});
  CHECK(sweeps[0].wrong_sizes == std::set<std::uint64_t>{1 << 20});
  CHECK(sweeps[1].ranks == 2);
  CHECK(sweeps[1].microseconds == std::map<std::uint64_t, double>{{1024, 11.9}, {2048, 12.6}});
  CHECK(sweeps[1].wrong_sizes.empty());
  CHECK_THROWS_AS(parse_nccl_tests("8 2 float sum -1 1 1 1 0"), InputError);
}

TEST_CASE("The oldest releases name their hosts without a process, and can fail") {
  CHECK(judged("nThread 1 nGpus 1\n# Rank 0 on a device 0 [0x04] P100\n"
               "# Rank 1 on c device 0 [0x04] P100\n"
               "# bytes N type op time algbw busbw res time algbw busbw res\n"
               " 4096 1024 float sum 20.50 0.20 0.30 2e+00 20.10 0.20 0.30 2e+00\n"
               " Out of bounds values : 2 FAILED\n") == Strings{"failed fabric c"});
}

TEST_CASE("A run vouches for its nodes only if it is whole, and has crossed the network") {
  const std::string pair = opening({"0 0 a", "1 0 c"});
  CHECK(judged(pair + kRow + kEnd).empty());
  for (const std::string& run :
       {pair, pair + kRow, pair + kEnd, pair + kRow + " 8192 2048 float sum -1\n" + kEnd,
        pair + kRow + " 8192 2048 float sum -1 20.50 0.20 0.30 20.1 0.20 0.30 0 0\n" + kEnd,
        pair + " 4096 1024 float sum -1 20.50 0.20 0.30 7 20.10 0.20 0.30 0\n" + kEnd,
        pair + "a:7:7 [0] NCCL INFO comm 0x1 rank 0 nRanks 2 nNodes 1 localRanks 2\n" + kRow + kEnd,
        opening({"0 0 a", "0 0 c"}) + kRow + kEnd,
        opening({"0 0 a", "1 0 a", "2 1 c", "3 1 c"}) + kRow + kEnd}) {
    CAPTURE(run);
    CHECK(judged(run) == Strings{"skipped fabric c"});
  }
  CHECK(judged(opening({"0 0 c"}) + kRow + kEnd) == Strings{"skipped node_fabric c"});
  CHECK(judged(pair + "c: Test NCCL failure common.cu:1 'remote process exited'\n") ==
        Strings{"failed fabric c"});
}

TEST_CASE("A row is put together again wherever a debug line has split it") {
  const auto [left, right] =
      GENERATE(std::pair(" 4096 1024 float sum -1", " 20.50 0.20 0.30 3 20.10 0.20 0.30 0\n"),
               std::pair(" 4096 1024 float sum -1 20.50 0.20 0.30 3", " 20.10 0.20 0.30 0\n"));
  const SweepResult sweep =
      parse_nccl_tests(
          opening({"0 0 7c", "1 0 7c"}) + left + "7c:7:7 [0] NCCL INFO Connected\n" + right +
          " 8192 2048 float sum -1 21 1 1 0 22 1 1 0\n# Out of bounds values : 1 FAILED\n")
          .at(0);
  CHECK(sweep.wrong_sizes == std::set<std::uint64_t>{4096});
  CHECK(sweep.microseconds == std::map<std::uint64_t, double>{{4096, 20.1}, {8192, 21}});
}

TEST_CASE("Runs are told apart by their labels, and read behind any prefix") {
  const std::string one = opening({"0 0 a", "1 0 a"}) + kRow + kEnd;
  const std::string other = opening({"0 0 b", "1 0 b"}) + kRow + kEnd;
  const std::string form = GENERATE("{}: {}\n", "[pod/{}/main] 2026-01-05T10:00:00.5Z {}\n");
  std::string mixed;
  for (std::size_t i = 0; i < lines_of(one).size(); ++i)
    mixed += fmt::format(fmt::runtime(form), "a", lines_of(one)[i]) +
             fmt::format(fmt::runtime(form), "b", lines_of(other)[i]);

  const std::vector<SweepResult> sweeps = parse_nccl_tests(mixed);

  REQUIRE(sweeps.size() == 2);
  CHECK(sweeps[1].nodes == std::set<std::string>{"b"});
  CHECK(sweeps[0].flaw + sweeps[1].flaw == "");
}

}  // namespace test
