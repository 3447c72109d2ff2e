#include <sdcwatch/evidence/reader.hpp>
#include <sdcwatch/evidence/writer.hpp>

#include "../support/catch.hpp"
#include "../support/job.hpp"

using namespace sdcwatch;
using namespace sdcwatch::detail;
using namespace test;

namespace {

Record replica_at(std::uint64_t step) {
  Record record{};
  record.label.kind = Kind::kReplica;
  record.label.step = step;
  record.result = scan_on_host(normal_values(20, step), Parts::kAll);
  return record;
}

LogWriter writer_in(const TempFolder& folder, std::uint64_t max_bytes = 1 << 30) {
  LogWriter writer(
      folder.path, {"job", "n0", "GPU-0", "0000:01:00.0"}, max_bytes,
      [](std::uint32_t) { return "weight"; }, [](const char* why) { FAIL(why); });
  writer.add(GroupEntry{0, 0, 1, 0, "world"});
  return writer;
}

void write_steps(const TempFolder& folder, std::uint64_t steps, std::uint64_t max_bytes = 1 << 30) {
  LogWriter writer = writer_in(folder, max_bytes);
  for (std::uint64_t step = 0; step < steps; ++step) writer.add(replica_at(step));
  writer.close();
}

/// Where each record ends in a file, found from the frames' lengths alone.
std::vector<std::size_t> record_ends(const std::string& bytes) {
  std::vector<std::size_t> ends;
  for (std::size_t at = 8; at < bytes.size();) {
    const bool is_record = bytes[at + 3] == 0;
    at += 7 + static_cast<unsigned char>(bytes[at + 1]) +
          256U * static_cast<unsigned char>(bytes[at + 2]);
    if (is_record) ends.push_back(at);
  }
  return ends;
}

}  // namespace

TEST_CASE("The checksum is CRC-32C", "[log]") {
  CHECK(crc32c("123456789") == 0xe3069283);
  CHECK(crc32c_portable("123456789") == 0xe3069283);
}

TEST_CASE("A record comes back from the log as it was scanned", "[log]") {
  const TempFolder folder;
  std::vector<Bytes> data;
  std::vector<Tensor> tensors;
  LogWriter writer = writer_in(folder);
  for (const Dtype dtype : kFloatTypes) {
    for (const Fill fill : kFills) {
      tensors.emplace_back(data.emplace_back(random_elements(dtype, 700, fill, 3)).data(), 700,
                           dtype);
      Record record = replica_at(1ULL << 40);
      record.result = scan_on_host(tensors.back(), Parts::kAll);
      writer.add(record);
    }
  }
  writer.close();

  const Log log = read_log(folder.path);
  CHECK(log.identity.pci_address == "0000:01:00.0");
  CHECK(log.names.at(0) == "weight");
  REQUIRE(log.records.size() == tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    CHECK(log.records[i].label.step == 1ULL << 40);
    CHECK(Reference(tensors[i]).mismatch(Summary(log.records[i].result)) == "");
  }
}

TEST_CASE("A log cut at any byte gives up every whole record, and shows no damage", "[log]") {
  const TempFolder folder;
  write_steps(folder, 6);
  const std::filesystem::path path = folder.segments().at(0);
  const std::string whole = read_file(path);
  const std::vector<std::size_t> ends = record_ends(whole);
  REQUIRE(ends.size() == 6);
  const std::size_t zeros = GENERATE(0, 5000);  // NFS may show a file's new size before its bytes.
  for (std::size_t size = ends[0]; size < whole.size() - 4; ++size) {
    write_file(path, whole.substr(0, size) + std::string(zeros, '\0'));
    const Log log = read_log(folder.path);
    CAPTURE(size);
    REQUIRE(std::ssize(log.records) ==
            std::ranges::count_if(ends, [&](std::size_t end) { return end <= size; }));
    REQUIRE(log.losses.empty());
    REQUIRE_FALSE(log.closed);
  }
}

TEST_CASE("A damaged byte costs at most its own record", "[log]") {
  const TempFolder folder;
  write_steps(folder, 6);
  const std::filesystem::path path = folder.segments().at(0);
  const std::string whole = read_file(path);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    flip_bit(&damaged[at], at % 8);
    write_file(path, damaged);
    const Log log = read_log(folder.path);
    CAPTURE(at);
    REQUIRE(log.records.size() >= 5);
    REQUIRE(log.names.size() + log.groups.size() == 2);
    REQUIRE((at < 8 || log.lost(DropCause::kDamaged) != 0 || !log.closed));
    for (const Record& record : log.records)
      REQUIRE(record.result.totals.digest == replica_at(record.label.step).result.totals.digest);
  }
}

TEST_CASE("Damage anywhere in a healthy job's logs is a gap, and never a finding", "[log]") {
  const TempFolder folder;
  Training{.steps = 60}.run(folder.path);
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const std::filesystem::path path = folder.segments().at(random() % 4);
    const std::string whole = read_file(path);
    std::string damaged = whole;
    const std::size_t size = trial % 2 == 0 ? 4096 : 1 + random() % 50;
    const std::size_t at = trial < 2 ? 0 : 8 + random() % (whole.size() - size - 8);
    for (std::size_t i = at; i < at + size + 8; ++i)
      damaged[i] = static_cast<char>(trial % 4 == 0 ? 0 : ~damaged[i]);
    write_file(path, damaged);
    const Verdict verdict = judge(folder.path);
    write_file(path, whole);
    CAPTURE(trial, at, size);
    REQUIRE(verdict.outcome() == Outcome::kUnknown);
    REQUIRE(verdict.coverage.at(Check::kReplica).checked > 0.9);
    REQUIRE(gaps_of(verdict).find("missing_rank") == std::string::npos);
  }
}

TEST_CASE("A follower waits for a half-visible tail and for a hole", "[log]") {
  const TempFolder folder;
  write_steps(folder, 6);
  const std::filesystem::path path = folder.segments().at(0);
  const std::string whole = read_file(path);
  const std::size_t cut = record_ends(whole)[2] + 10;
  std::string visible = whole.substr(0, cut);
  SECTION("a tail") {}
  SECTION("a hole") { visible += std::string(100, '\0') + whole.substr(cut + 100); }
  write_file(path, visible);
  EvidenceFolder evidence(folder.path);
  evidence.refresh();
  LogReader reader(evidence.attempts()[0][0], 0);
  int records = 0;
  int losses = 0;
  const auto read = [&] {
    for (Entry entry;;) {
      if (const auto status = reader.next(entry, true); status != EntrySource::Status::kEntry)
        return status;
      records += std::holds_alternative<Record>(entry) ? 1 : 0;
      losses += std::holds_alternative<Drop>(entry) ? 1 : 0;
    }
  };

  CHECK(read() == EntrySource::Status::kNotYet);
  CHECK(records == 3);
  write_file(path, whole);
  CHECK(read() == EntrySource::Status::kEnd);
  CHECK(records == 6);
  CHECK(losses == 0);
}

TEST_CASE("The size cap removes the oldest segments, and says what they held", "[log]") {
  const TempFolder folder;
  write_steps(folder, 3000, 64 << 10);
  std::uintmax_t bytes = 0;
  for (const auto& path : folder.segments()) bytes += std::filesystem::file_size(path);
  CHECK(bytes <= 64 << 10);
  CHECK(bytes > 48 << 10);

  const Log log = read_log(folder.path);
  REQUIRE(log.closed);
  CHECK(log.records.back().label.step == 2999);
  REQUIRE(log.losses.size() == 1);
  CHECK(log.losses[0].cause == DropCause::kSizeCap);
  CHECK(log.losses[0].count == 3000 - log.records.size());
  CHECK(log.losses[0].first_step == 0);
  CHECK(log.losses[0].last_step + 1 == log.records[0].label.step);
}

TEST_CASE("A segment that has gone missing is reported, and the rest is read", "[log]") {
  const TempFolder folder;
  write_steps(folder, 300, 64 << 10);
  std::filesystem::remove(folder.segments().at(1));
  const Log log = read_log(folder.path);
  CHECK(log.lost(DropCause::kMissingSegment) == 1);
  CHECK(log.records.back().label.step == 299);
}

TEST_CASE("A folder that cannot be judged gets a message that names the cause", "[log]") {
  const TempFolder folder;
  CHECK_THROWS_WITH(judge(folder.path / "nowhere"), contains("nowhere does not exist"));
  CHECK_THROWS_WITH(judge(folder.path), contains("is empty"));
  write_file(folder.path / "notes.txt", "hello");
  CHECK_THROWS_WITH(judge(folder.path), contains("only other files, such as"));
  write_file(folder.path / "other.sdcw", "hello");
  CHECK_THROWS_WITH(judge(folder.path), contains("other.sdcw has no sdcwatch header"));

  Training{.config = {.job_id = "first"}}.run(folder.path);
  CHECK(gaps_of(judge(folder.path)) == "unreadable_file");
  std::filesystem::remove(folder.path / "other.sdcw");
  CHECK(judge(folder.path).outcome() == Outcome::kClean);

  Training{.config = {.job_id = "second"}}.run(folder.path);
  CHECK_THROWS_WITH(judge(folder.path), contains("2 jobs ('first', 'second')"));
  CHECK_THROWS_WITH(judge(folder.path, "third"), contains("no job 'third'"));
  CHECK(judge(folder.path, "second").job_id == "second");

  std::string newer(kFileMagic);
  encode(newer, Header{2, 0, {}});
  write_file(folder.path / "newer.sdcw", newer);
  CHECK_THROWS_WITH(judge(folder.path), contains("newer.sdcw has evidence format 2"));
  CHECK(gaps_of(judge(folder.path, "second")) == "unreadable_file");
}

TEST_CASE("An optional entry of a later release's is passed over, and is no damage", "[log]") {
  const TempFolder folder;
  write_steps(folder, 6);
  std::string bytes = read_file(folder.segments().at(0));
  std::string frame;
  append_frame(frame, "\x80 news");
  write_file(folder.segments().at(0), bytes.insert(record_ends(bytes).at(2), frame + frame));
  const Log log = read_log(folder.path);
  CHECK(log.records.size() == 6);
  CHECK(log.losses.empty());
}

TEST_CASE("Copies, renames and a file manager's litter change nothing", "[log]") {
  const TempFolder folder;
  Training{.weight = at(2, 20, flip_low_bit)}.run(folder.path);
  const std::vector<std::filesystem::path> logs = folder.segments();
  write_file(folder.path / "n0" / "copy (1).sdcw", read_file(logs[2]).substr(0, 3000));
  write_file(folder.path / "n0" / ("._" + logs[0].filename().string()), "resource fork");
  std::filesystem::rename(logs[1], folder.path / "renamed.sdcw");
  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "proof replica gpu 2@20");
  CHECK(gaps_of(verdict) == "");
  CHECK(verdict.attempts == 1);
}
