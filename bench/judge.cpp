// Times the judge on logs on disk, against only reading and decoding them. At most 1,024 files may
// be open.

#include <sys/resource.h>
#include <sys/wait.h>

#include <sdcwatch/judge/analyze.hpp>

#include "../tests/support/folder.hpp"
#include "generated.hpp"
#include "timing.hpp"

namespace {

using namespace bench;

void only_read(const std::filesystem::path& path) {
  EvidenceFolder folder(path);
  folder.refresh();
  const std::vector<Attempt> attempts = folder.attempts();
  for (const auto& run : attempts[0]) {
    LogReader reader(run, 256 << 10);
    for (Entry entry; reader.next(entry, false) == EntrySource::Status::kEntry;) keep(entry);
  }
}

/// Judges in a child process, so that its peak memory can be measured. Returns seconds and MiB.
std::pair<double, long> judge(const std::filesystem::path& folder, unsigned threads) {
  rusage usage{};
  int status = 0;
  const double time = seconds([&] {
    const pid_t child = fork();
    if (child == 0) {
      const rlimit files{1024, 1024};
      setrlimit(RLIMIT_NOFILE, &files);
      _exit(analyze(folder, {.threads = threads}).outcome() == Outcome::kClean ? 0 : 1);
    }
    wait4(child, &status, 0, &usage);
  });
  if (status != 0) throw std::runtime_error("the healthy logs were not judged clean");
  return {time, usage.ru_maxrss >> 10};
}

}  // namespace

int main() try {
  fmt::print("100 records per rank and step; millions of records a second\n");
  fmt::print(" ranks   steps   read only   one core   all cores   peak MiB\n");
  const std::pair<std::uint32_t, std::uint64_t> sizes[] = {{8, 4000},  {64, 500},  {64, 2000},
                                                           {1024, 20}, {4096, 20}, {16384, 20}};
  for (const auto& [ranks, steps] : sizes) {
    const test::TempFolder folder;
    const auto millions = static_cast<double>(write_logs({ranks, steps, 25}, folder.path)) / 1e6;
    sync();
    const double reading = seconds([&] { only_read(folder.path); });
    const auto [alone, memory] = judge(folder.path, 1);
    const auto [shared, shared_memory] = judge(folder.path, 0);
    fmt::print("{:6}{:8}{:12.1f}{:11.1f}{:12.1f}{:11}\n", ranks, steps, millions / reading,
               millions / alone, millions / shared, std::max(memory, shared_memory));
    std::fflush(stdout);
  }
} catch (const std::exception& error) {
  return bench::fail(error);
}
