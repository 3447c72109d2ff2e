// The host ring between two threads, beside a deque under a mutex.

#include <deque>
#include <mutex>
#include <sdcwatch/ring/ring.hpp>
#include <thread>

#include "timing.hpp"

namespace {

using namespace sdcwatch::detail;
constexpr std::uint64_t kRecords = 4'000'000;
constexpr std::uint64_t kCapacity = 1 << 14;

/// The writer stays within the capacity, so any drop or gap in the numbers is a loss with room.
template <class Push, class Read>
double transfer(Record record, Push&& push, Read&& read) {
  alignas(64) std::atomic<std::uint64_t> consumed = 0;
  return bench::seconds([&] {
    const std::jthread writer([&, record]() mutable {
      for (std::uint64_t i = 0, room = 0; i < kRecords; ++i) {
        while (i >= room) room = consumed + kCapacity;
        record.label.sequence = i;
        if (!push(record)) std::abort();
      }
    });
    for (std::uint64_t next = 0; next < kRecords; consumed = next) {
      Record copy;
      read([&](const Record& taken) {
        std::memcpy(&copy, &taken, taken.bytes_in_use());
        bench::keep(copy);
        if (copy.label.sequence != next++) std::abort();
      });
      // The drain sleeps between its passes. A reader on the writer's heels would only fight it.
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  });
}

double through_ring(const Record& record) {
  HostRing ring(kCapacity);
  RingReader reader(ring.view());
  return transfer(
      record, [&](const Record& r) { return ring.try_push(r); },
      [&](auto&& take) { reader.read(take); });
}

double through_deque(const Record& record) {
  std::mutex mutex;
  std::deque<Record> queue;
  return transfer(
      record,
      [&](const Record& r) {
        const std::lock_guard lock(mutex);
        queue.push_back(r);
        return true;
      },
      [&](auto&& take) {
        std::deque<Record> batch;
        {
          const std::lock_guard lock(mutex);
          batch.swap(queue);
        }
        for (const Record& r : batch) take(r);
      });
}

}  // namespace

int main() try {
  for (const sdcwatch::Parts parts : {sdcwatch::Parts::kSketch, sdcwatch::Parts::kAll}) {
    Record record{};
    record.result.parts = parts;
    const auto result = bench::compare(
        7, [&] { return through_ring(record); }, [&] { return through_deque(record); });
    fmt::print(
        "ring, {} bytes in use: {:5.1f} million records/s, none lost   locked deque {:4.1f}\n",
        record.bytes_in_use(), kRecords / result.subject_seconds / 1e6,
        kRecords / result.baseline_seconds / 1e6);
  }
} catch (const std::exception& error) {
  return bench::fail(error);
}
