// All that runs on several threads. CI runs it under ThreadSanitizer.

#include <sdcwatch/ring/ring.hpp>

#include "../support/catch.hpp"
#include "../support/job.hpp"

using namespace sdcwatch;
using namespace sdcwatch::detail;

namespace {

/// Every word follows from the writer and the number, so a torn record shows.
Record record_of(std::uint32_t writer, std::uint64_t number) {
  Record record{};
  record.label.site = writer;
  record.label.sequence = number;
  record.result.parts = number % 2 == 0 ? Parts::kAll : Parts::kDigest;
  record.result.totals.digest = test::splitmix(number * 8 + writer);
  record.result.totals.moments.sketch[7] = static_cast<double>(number);
  for (std::uint64_t& bin : record.result.histogram) bin = number + writer;
  return record;
}

bool is_whole(const Record& record) {
  const Record expected = record_of(record.label.site, record.label.sequence);
  return record.result.totals.digest == expected.result.totals.digest &&
         record.result.totals.moments.sketch[7] == expected.result.totals.moments.sketch[7] &&
         (record.label.sequence % 2 == 1 ||
          std::ranges::equal(record.result.histogram, expected.result.histogram));
}

}  // namespace

TEST_CASE("Writers on a tiny ring lose nothing uncounted, and tear nothing", "[ring]") {
  constexpr std::uint32_t kWriters = 4;
  constexpr std::uint64_t kEach = 50000;
  HostRing ring(GENERATE(1, 4, 256));
  std::atomic<std::uint64_t> accepted = 0;
  std::atomic<std::uint32_t> running = kWriters;
  std::vector<std::jthread> writers;
  for (std::uint32_t writer = 0; writer < kWriters; ++writer) {
    writers.emplace_back([&, writer] {
      for (std::uint64_t number = 1; number <= kEach; ++number) {
        ring.try_push(record_of(writer, number)) ? void(++accepted) : std::this_thread::yield();
      }
      --running;
    });
  }

  RingReader reader(ring.view());
  std::uint64_t received = 0;
  std::uint64_t bad = 0;
  std::uint64_t last[kWriters] = {};
  for (bool more = true; more; std::this_thread::yield()) {
    more = running != 0;
    received += reader.read([&](const Record& record) {
      const bool in_order =
          std::exchange(last[record.label.site], record.label.sequence) < record.label.sequence;
      bad += is_whole(record) && in_order ? 0 : 1;
    });
  }
  CHECK(bad == 0);
  CHECK(received == accepted);
  CHECK(received > 4 * ring.view().capacity);
  CHECK(received + reader.dropped() == kWriters * kEach);
}

TEST_CASE("A ring takes exactly its capacity, lap after lap, even of all-zero records", "[ring]") {
  HostRing ring(8);
  RingReader reader(ring.view());
  for (std::uint64_t lap = 1; lap <= 3; ++lap) {
    for (int i = 0; i < 10; ++i) CHECK(ring.try_push({}) == (i < 8));
    CHECK(reader.read([](const Record&) {}) == 8);
    CHECK(reader.read([](const Record&) {}) == 0);
    CHECK(reader.dropped() == 2 * lap);
  }
  CHECK_THROWS_WITH(HostRing(100), test::contains("try 128"));
}

TEST_CASE("Threads may record, end steps and close at once", "[monitor]") {
  const test::TempFolder folder;
  Monitor monitor({.out = folder.path, .log_bytes_per_step = 1 << 30});
  const test::Values values = test::normal_values(64, 1);
  const auto work = [&](int id) {
    for (int i = 0; i < 500; ++i) {
      monitor.record("t" + std::to_string(id) + "." + std::to_string(i % 50), values,
                     Role::kActivation);
      if (id == 0 && i % 10 == 9) monitor.step();
    }
  };
  {
    const std::jthread threads[] = {std::jthread(work, 0), std::jthread(work, 1),
                                    std::jthread(work, 2)};
  }
  {
    const std::jthread late(work, 3);
    monitor.close();
  }
  const test::Log log = test::read_log(folder.path);
  CHECK(std::ranges::count_if(log.records, [&](const Record& r) {
          return log.names.at(r.label.site)[1] != '3';
        }) == 1500);
  CHECK(log.ended_steps.size() == 50);
  CHECK(log.closed);
}

TEST_CASE("A scan gives the same bits on any number of threads", "[scan]") {
  const test::Values values = test::normal_values(3'500'000, 2);
  const Summary alone = scan(values);
  const Summary shared = scan(values, {.threads = GENERATE(0U, 2U, 5U)});
  CHECK(shared.digest() == alone.digest());
  CHECK(shared.l2_norm() == alone.l2_norm());
  CHECK(shared.kurtosis() == alone.kurtosis());
  CHECK(std::ranges::equal(shared.histogram(), alone.histogram()));
  CHECK(test::Reference(values).mismatch(shared) == "");
}

TEST_CASE("The judge gives the same verdict on any number of threads", "[judge]") {
  const test::TempFolder folder;
  test::Training training{
      .ranks = 16, .steps = 6, .layers = 40, .weight = test::at(9, 3, test::flip_low_bit)};
  training.config.log_bytes_per_step = 1 << 20;
  training.run(folder.path);
  const Verdict alone = test::judge(folder.path, "", 1);
  const Verdict shared = test::judge(folder.path, "", 4);
  REQUIRE(test::findings_of(shared) == "proof replica gpu 9@3");
  CHECK(shared.findings[0].id == alone.findings.at(0).id);
  CHECK(shared.last_clean_step == alone.last_clean_step);
}
