// Feeds any bytes to the readers of all other files. Only an Error with a message may come out.

// NOLINTBEGIN(bugprone-suspicious-include): they are built with the fuzzer's instrumentation.
#include <job/replay/files.cpp>
#include <runbooks/runbooks.cpp>
#include <site/fleet/inventory/inventory.cpp>
#include <site/health/report.cpp>
// NOLINTEND(bugprone-suspicious-include)

#include <common/launcher.hpp>
#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/evidence/diagnosis.hpp>

#include "../support/folder.hpp"
#include "refusals.hpp"

namespace sdcwatch::cli {

const std::map<std::string_view, std::string_view>& embedded_files() {
  static const std::map<std::string_view, std::string_view> none;
  return none;
}

}  // namespace sdcwatch::cli

namespace {

/// Rewrites the checksum of a tensor file's header, which no mutated header would otherwise pass.
std::string with_valid_checksum(std::string bytes) {
  using namespace sdcwatch::detail;
  std::uint64_t size = 0;
  if (bytes.size() < sizeof(size)) return bytes;
  std::memcpy(&size, bytes.data(), sizeof(size));
  const std::string header = bytes.substr(sizeof(size), size);
  if (!header.starts_with(kHeaderStart) || header.size() < kHeaderStart.size() + kChecksumDigits)
    return bytes;
  return bytes.replace(sizeof(size), header.size(), with_checksum(header));
}

std::string as_diagnosis(std::string_view bytes) {
  using namespace sdcwatch::detail;
  std::string file(kDiagnosisMagic);
  append_frame(file, bytes.substr(std::min(bytes.size(), file.size() + kFrameHead), kMaxPayload));
  return file;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace sdcwatch;
  static const test::TempFolder folder;
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  const auto file = [&](const std::string& name, const std::string& content) {
    test::write_file(folder.path / name, content);
    return folder.path / name;
  };
  const std::function<void()> readers[] = {
      [&] { static_cast<void>(fleet::Inventory(file("servers.csv", bytes), "").parts()); },
      [&] { cli::read_date(bytes.substr(0, 40)); },
      [&] { runbooks::RunbookStore(file("page.md", bytes).parent_path()); },
      [&] { health::as_text(health::read_report(file("report.sdch", bytes))); },
      [&] { cli::read_capture(file("rank00001.safetensors", with_valid_checksum(bytes))); },
      [&] { cli::read_trace(folder.path); },
      [&] { detail::read_diagnosis(file("one.sdcd", as_diagnosis(bytes))); },
      [&] {
        file(fmt::format(".control-{:016x}", detail::hash_text("job")), bytes);
        static_cast<void>(detail::ControlFile(folder.path, "job").read());
      },
      [&] { static_cast<void>(cli::Launcher(bytes.substr(0, 200)).to("gpu-1")); }};
  test::read_or_refuse<Error>(readers);
  return 0;
}
