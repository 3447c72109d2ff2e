#pragma once

// What replays have shown, kept beside the logs. docs/formats.md has the bytes.

#include <optional>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/codec.hpp>
#include <sdcwatch/evidence/file.hpp>
#include <vector>

namespace sdcwatch::detail {

inline constexpr std::string_view kDiagnosisExtension = ".sdcd";
inline constexpr std::string_view kDiagnosisMagic = "SDCWDIAG";
inline constexpr std::uint64_t kDiagnosisVersion = 1;

/// What the replays of a step came to. The values are stored.
enum class ReplayVerdict : std::uint8_t {
  kHardware,
  kDataOrSoftware,
  kNotReproduced,
  kNotComparable,
};

constexpr std::string_view name_of(ReplayVerdict verdict) noexcept {
  constexpr std::string_view kNames[] = {"hardware", "data_or_software", "not_reproduced",
                                         "not_comparable"};
  return kNames[static_cast<int>(verdict)];
}

/// The result of replaying a step on the device that one monitor ran on.
struct Diagnosis {
  std::uint64_t version = kDiagnosisVersion;
  std::uint64_t run = 0;  ///< As in that monitor's `Identity`.
  std::uint64_t step = 0;
  ReplayVerdict verdict = ReplayVerdict::kNotComparable;
  bool marks_onset = false;  ///< The job itself first showed a fault in that step.
  std::uint64_t runs = 0;
  std::uint64_t failures = 0;
  std::string site{};
  std::string detail{};
  std::uint64_t unix_ms = 0;  ///< When the replay ran, if that is known.
};

template <class Io, EntryOf<Diagnosis> Self>
void layout(Io& io, Self& diagnosis) {
  io.number(diagnosis.version);
  if (diagnosis.version != kDiagnosisVersion) return;
  io.fixed(diagnosis.run);
  io.number(diagnosis.step, kMaxStep);
  io.number(diagnosis.verdict, up_to(ReplayVerdict::kNotComparable));
  io.number(diagnosis.marks_onset, 1);
  io.number(diagnosis.runs);
  io.number(diagnosis.failures);
  io.text(diagnosis.site);
  io.text(diagnosis.detail, 1500);
  if (io.has_more()) io.number(diagnosis.unix_ms, kMaxStep);
}

/// Writes a file, which replaces one with the same step, device and verdict. Throws
/// `std::system_error`.
inline void write_diagnosis(const std::filesystem::path& folder, const Diagnosis& diagnosis) {
  Encoder encoder;
  layout(encoder, diagnosis);
  std::string bytes(kDiagnosisMagic);
  append_frame(bytes, encoder.payload());
  write_whole(folder / fmt::format("step{}-{:016x}-{}{}", diagnosis.step, diagnosis.run,
                                   name_of(diagnosis.verdict), kDiagnosisExtension),
              bytes, 0666);
}

/// Reads a file. Empty if it is damaged or foreign. Throws `EvidenceError` if its format is too
/// new.
inline std::optional<Diagnosis> read_diagnosis(const std::filesystem::path& path) {
  std::string bytes(kDiagnosisMagic.size() + kMaxFrame, '\0');
  bytes.resize(File::open(path).read_at(0, bytes.data(), bytes.size()));
  if (!bytes.starts_with(kDiagnosisMagic)) return std::nullopt;
  Decoder decoder(frame_payload(std::string_view(bytes).substr(kDiagnosisMagic.size())));
  Diagnosis diagnosis;
  layout(decoder, diagnosis);
  if (!decoder.valid()) return std::nullopt;
  if (diagnosis.version != kDiagnosisVersion) {
    throw EvidenceError(fmt::format(
        "{} has diagnosis format {}, but this sdcwatch reads formats up to {}; use a newer release",
        path.string(), diagnosis.version, kDiagnosisVersion));
  }
  return diagnosis;
}

}  // namespace sdcwatch::detail
