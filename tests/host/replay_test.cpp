#include "../support/catch.hpp"
#include "../support/traces.hpp"

namespace replay_test {

using namespace sdcwatch;
using namespace sdcwatch::cli;
using test::Chain;
using test::contains;

/// Device "bad" gets op 1 wrong in every `period`th run.
Chain on(std::vector<std::string> devices, std::size_t period = 1) {
  return {std::move(devices), 10, [=](const std::string& device, std::size_t op, std::size_t run) {
            return device == "bad" && op == 1 && run % period == period - 1 ? 1 : 0;
          }};
}

Comparison against(const Trace& suspect, const std::vector<Trace>& references,
                   bool trusted = true) {
  return TraceComparer(suspect, references, trusted).judge();
}

TEST_CASE("The member that errs first is named, and not those that receive its error", "[replay]") {
  const std::size_t faulty = GENERATE(0, 1, 2, 3);
  const std::size_t period = GENERATE(1, 5, 10);
  std::vector<std::string> devices{"a", "b", "c", "d"};
  devices[faulty] = "bad";

  const Comparison found = against(on(devices, period).trace(4), {on({"golden"}).trace(4)});

  CHECK(found.verdict == ReplayVerdict::kHardware);
  CHECK(found.member == faulty);
  CHECK(found.op == 1U);
  CHECK(found.failures == 10 / period);
}

TEST_CASE("Peers outvote a faulty peer, and one peer alone decides nothing", "[replay]") {
  const Trace bad = on({"bad"}).trace();
  const Trace a = on({"a"}).trace();
  const Trace b = on({"b"}).trace();
  const Trace c = on({"c"}).trace();

  const Comparison healthy = against(a, {bad, b, c}, false);

  CHECK(healthy.verdict == ReplayVerdict::kNotReproduced);
  CHECK_THAT(healthy.notes.at(0), contains("the reference bad"));
  CHECK(against(bad, {a, b, c}, false).verdict == ReplayVerdict::kHardware);
  CHECK(against(a, {bad}, false).verdict == ReplayVerdict::kNotComparable);
  CHECK(against(a, {bad, bad}, false).verdict == ReplayVerdict::kNotComparable);
  CHECK(against(a, {bad, b}, false).verdict == ReplayVerdict::kNotComparable);
  // It disagrees with itself, and the peer does not.
  CHECK(against(on({"bad"}, 2).trace(), {a}, false).verdict == ReplayVerdict::kHardware);
  CHECK(against(a, {on({"bad"}, 2).trace(), b, c}, false).verdict == ReplayVerdict::kNotReproduced);
}

TEST_CASE("A difference that has another cause blames nobody", "[replay]") {
  Trace suspect = on({"bad"}).trace();
  Trace reference = on({"golden"}).trace();
  MemberTrace& member = suspect.members[0];
  std::string why;
  SECTION("another library") {
    member.platform["torch"] = "3";
    why = "torch is 3 on the suspect, but 2 on the reference";
  }
  SECTION("a setting on one side alone") {
    reference.members[0].platform["NVIDIA_TF32_OVERRIDE"] = "0";
    why = "NVIDIA_TF32_OVERRIDE is none on the suspect";
  }
  SECTION("an op that torch calls non-deterministic") {
    member.ops[1].determinism = TracedOp::kInexact;
    why = "op1 in layer, forward is not deterministic";
  }
  SECTION("a reference that disagrees with itself") {
    reference.members[0].results[Chain::kOps + 1] ^= 1;
    why = "op1 in layer, forward is not deterministic";
  }
  SECTION("a reference with one run") {
    reference = Chain{{"golden"}, 1}.trace();
    why = "two runs";
  }
  SECTION("other operands") {
    std::ranges::fill(member.operands, 7);
    why = "same code on the same data";
  }
  SECTION("a rare difference in an unknown kernel") {
    suspect = on({"bad"}, 10).trace();
    suspect.members[0].ops[1].determinism = TracedOp::kOpaque;
    why = "more runs would tell";
  }
  SECTION("all of a node's devices alike") {
    suspect = Chain{{"a", "b"}, 10, [](auto&, std::size_t op, auto) { return op == 1; }}.trace(2);
    reference = on({"golden"}).trace(2);
    why = "several devices differ alike";
  }

  const Comparison found = against(suspect, {reference});

  CHECK(found.verdict == ReplayVerdict::kNotComparable);
  CHECK_THAT(found.detail, contains(why));
}

TEST_CASE("A fault before an unsteady operation is still proven", "[replay]") {
  Trace reference = on({"golden"}).trace();
  reference.members[0].results[Chain::kOps + 4] ^= 1;

  CHECK(against(on({"bad"}).trace(), {reference}).verdict == ReplayVerdict::kHardware);
}

TEST_CASE("Traces of different captures are refused", "[replay]") {
  Trace other = on({"golden"}).trace();
  other.members[0].subject = "another";

  CHECK_THROWS_AS(against(on({"a"}).trace(), {other}), EvidenceError);
}

TEST_CASE("A deviation has its count, bits, size and period", "[replay]") {
  const auto deviation = [](const std::vector<std::size_t>& places, float wrong) {
    const std::vector<float> right(1000, 1.0F);
    std::vector<float> seen = right;
    for (const std::size_t place : places) seen[place] = wrong;
    const auto kept = [](const std::vector<float>& values) {
      return KeptResult{0, Dtype::kFloat32, {reinterpret_cast<const char*>(values.data()), 4000}};
    };
    return describe(deviation_of(kept(seen), kept(right)));
  };

  CHECK(deviation({3, 19, 51, 99}, -1) ==
        "4 of 1000 elements differ, by up to 2 (bits 0x80000000), from element 3 with a period of "
        "16");
  CHECK(deviation({3, 5, 9}, 1.5F) ==
        "3 of 1000 elements differ, by up to 0.5 (bits 0x400000), from element 3");
  CHECK(deviation({999}, std::numeric_limits<float>::infinity()) ==
        "1 of 1000 elements differ (bits 0x40000000), 1 as NaN or Inf, from element 999");
}

}  // namespace replay_test
