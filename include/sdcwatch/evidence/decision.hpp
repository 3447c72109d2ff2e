#pragma once

// An operator's decision to resume from a checkpoint that the evidence does not clear, kept beside
// the logs. docs/formats.md has the bytes.

#include <optional>
#include <sdcwatch/evidence/codec.hpp>
#include <sdcwatch/evidence/file.hpp>
#include <sdcwatch/evidence/paths.hpp>

namespace sdcwatch::detail {

inline constexpr std::string_view kDecisionMagic = "SDCWACPT";
inline constexpr std::uint64_t kDecisionVersion = 1;
inline constexpr std::size_t kMaxReasonBytes = 700;

struct Decision {
  std::uint64_t version = kDecisionVersion;
  /// A log of the attempt that saved the checkpoint. 0 for a file that no watched job has saved.
  std::uint64_t run = 0;
  std::uint64_t step = 0;  ///< As in `CheckpointEntry`.
  std::uint64_t unix_ms = 0;
  FileStamp stamp{};
  std::string path{};
  std::string user{};
  std::string reason{};
  /// The ids of the doubts that were known. One that arises later is not overruled.
  std::vector<std::uint64_t> overruled{};
};

template <class Io, EntryOf<Decision> Self>
void layout(Io& io, Self& decision) {
  io.number(decision.version);
  io.require(decision.version == kDecisionVersion);
  io.fixed(decision.run);
  io.number(decision.step, kMaxStep);
  io.number(decision.unix_ms, kMaxStep);
  io.number(decision.stamp.bytes);
  io.number(decision.stamp.modified_ns);
  io.fixed(decision.stamp.sample);
  io.text(decision.path, kMaxPathBytes);
  io.text(decision.user);
  io.text(decision.reason, kMaxReasonBytes);
}

/// Writes a new file in `folder`. Throws `std::system_error`.
inline void write_decision(const std::filesystem::path& folder, const Decision& decision) {
  std::string bytes(kDecisionMagic);
  Encoder head;
  layout(head, decision);
  append_frame(bytes, head.payload());
  for (const std::uint64_t id : decision.overruled) {
    Encoder doubt;
    doubt.fixed(id);
    append_frame(bytes, doubt.payload());
  }
  write_whole(
      folder / fmt::format("{}-{:08x}{}", decision.unix_ms, crc32c(bytes), kDecisionExtension),
      bytes, 0666);
}

/// Empty if the file is damaged, foreign or of a newer format. Throws `std::system_error`.
inline std::optional<Decision> read_decision(const std::filesystem::path& path) {
  std::string content(1 << 20, '\0');
  content.resize(File::open(path).read_at(0, content.data(), content.size()));
  if (!content.starts_with(kDecisionMagic)) return std::nullopt;
  std::string_view rest = std::string_view(content).substr(kDecisionMagic.size());
  const auto next_frame = [&] {
    const std::string_view payload = frame_payload(rest);
    rest.remove_prefix(payload.empty() ? rest.size() : kFrameHead + payload.size() + 4);
    return Decoder(payload);
  };
  Decision decision;
  Decoder io = next_frame();
  layout(io, decision);
  while (io.valid() && !rest.empty()) {
    io = next_frame();
    io.fixed(decision.overruled.emplace_back());
  }
  return io.valid() ? std::optional(decision) : std::nullopt;
}

}  // namespace sdcwatch::detail
