// Feeds arbitrary bytes to each of the health parsers, and their output to the checks. No exception
// but `InputError` may escape.

#include <site/health/checks/fabric.hpp>
#include <site/health/checks/gpu_state.hpp>
#include <site/health/parse/dcgm.hpp>
#include <site/health/parse/ib_timeout.hpp>
#include <site/health/parse/ipmi.hpp>
#include <site/health/parse/kernel_log.hpp>
#include <site/health/parse/log_time.hpp>
#include <site/health/parse/nccl_tests.hpp>
#include <site/health/parse/redfish.hpp>

#include "refusals.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace sdcwatch::health;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const std::function<void()> readers[] = {
      [&] {
        KernelLogParser parser;
        for (const std::string_view line : lines_of(text)) {
          if (const std::optional<LoggedXid> error = parser.parse(line)) meaning_of(error->xid);
          written_at(line, 1'800'000'000);
        }
      },
      [&] {
        History history;
        const GpuStateChecks checks(parse_dcgm(text), {}, &history);
      },
      [&] { parse_sensors(text); },
      [&] { parse_event_log(text); },
      [&] { IbTimeout().parse_settings(lines_of(text)); },
      [&] { judge_runs(parse_nccl_tests(text), 0.25); },
      [&] {
        const Json service = parse_json(text);
        const RedfishWalker walked(
            [&](const std::string& path) { return at(service, {path.c_str()}).dump(); });
      }};
  test::read_or_refuse<InputError>(readers);
  return 0;
}
