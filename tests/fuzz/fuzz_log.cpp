// Feeds any bytes to the log reader and the judge, which must give a verdict or an EvidenceError.
//
// The input is judged as one file, and as three ranks of a job. Its checksums are mostly mended
// first, or no mutation would get past them.

#include <sdcwatch/judge/analyze.hpp>

#include "../support/folder.hpp"

namespace {

using namespace sdcwatch::detail;

std::string mended(std::string_view bytes) {
  std::string frames;
  for (std::size_t at = bytes.find(kFrameMarker);
       at != std::string_view::npos && at + kFrameHead <= bytes.size();) {
    std::uint16_t size = 0;
    std::memcpy(&size, bytes.data() + at + 1, 2);
    const std::string_view payload = bytes.substr(at + kFrameHead, size % kMaxPayload);
    append_frame(frames, payload);
    at = bytes.find(kFrameMarker, at + kFrameHead + payload.size() + 4);
  }
  return frames;
}

std::string start_of(std::uint32_t rank, std::uint64_t attempt = 0) {
  std::string bytes(kFileMagic);
  encode(bytes, Header{kFormatVersion,
                       0,
                       {"fuzz", "n0", "", "", rank, 3, rank + 3 * attempt, attempt, attempt}});
  encode(bytes, GroupEntry{0, 0, 3, rank, "world"});
  return bytes;
}

void judge(const std::filesystem::path& path) {
  try {
    const sdcwatch::Verdict verdict = sdcwatch::analyze(path, {.threads = 1});
    for (const sdcwatch::Finding& finding : verdict.findings) {
      if (finding.rank.value_or(0) >= verdict.ranks) std::abort();
    }
  } catch (const sdcwatch::EvidenceError& refusal) {
    if (*refusal.what() == '\0') std::abort();
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const test::TempFolder alone;
  static const test::TempFolder job;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  test::write_file(alone.path / "log.sdcw",
                   size % 2 == 0 ? std::string(bytes) : std::string(kFileMagic) + mended(bytes));
  judge(alone.path);

  // Two ranks hold the first half, and one the second, so that their records meet and differ.
  for (std::uint32_t rank = 0; rank < 3; ++rank) {
    const std::string_view half = rank < 2 ? bytes.substr(0, size / 2) : bytes.substr(size / 2);
    test::write_file(job.path / (std::to_string(rank) + ".sdcw"), start_of(rank) + mended(half));
    // A second attempt has the same entries in its journals.
    test::write_file(job.path / (std::to_string(rank) + "b.sdcw"), start_of(rank, 1));
    test::write_file(job.path / (std::to_string(rank) + "b.sdcj"),
                     start_of(rank, 1) + mended(half));
  }
  judge(job.path);
  decode_judgement(std::string(kJudgementMagic) + mended(bytes));
  test::write_file(alone.path / "decision", std::string(kDecisionMagic) + mended(bytes));
  read_decision(alone.path / "decision");
  return 0;
}
