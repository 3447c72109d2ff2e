// Reading the DCGM exporter's page. The field names are those of dcgm_fields.h, with made-up
// values.

#include <site/health/checks/gpu_state.hpp>
#include <site/health/parse/dcgm.hpp>

#include "support.hpp"

namespace test {

/// A page on one GPU, from entries such as `GPU_TEMP 40`.
std::vector<GpuSample> page_of(const Strings& entries) {
  std::string page;
  for (const std::string& entry : entries) {
    const StringViews words = split(entry, " ");
    page += fmt::format("DCGM_FI_DEV_{}{{UUID=\"GPU-0\"}} {}\n", words[0], words[1]);
  }
  return parse_dcgm(page);
}

Strings findings_on(const Strings& entries, History& history) {
  history.advance_to(history.now() + kMinute);
  Results results = GpuStateChecks(page_of(entries), {}, &history).results;
  std::erase_if(results, [](const Result& result) { return !result.is_finding(); });
  return unpassed(results);
}

TEST_CASE("DCGM's page gives each GPU once, without its marks for no value") {
  const std::vector<GpuSample> gpus = parse_dcgm(read_text("dcgm.txt"));

  REQUIRE(gpus.size() == 2);
  CHECK(gpus[0].pci == "0000:1b:00");
  CHECK(gpus[0].values ==
        std::map<Metric, double>{{Metric::kUncorrected, 0}, {Metric::kCelsius, 41}});
  CHECK(gpus[1].values == std::map<Metric, double>{{Metric::kUncorrected, 2},
                                                   {Metric::kCelsius, 43},
                                                   {Metric::kLastXid, 0},
                                                   {Metric::kMigOn, 1}});
  CHECK_THROWS_AS(parse_dcgm("<html>"), InputError);
}

TEST_CASE("A fault is found under a field's old name and its new one") {
  const auto [names, value, finding] = GENERATE(table<const char*, int, const char*>(
      {{"ECC_CURRENT ECC_MODE", 0, "degraded ecc_mode"},
       {"ROW_REMAP_FAILURE ROW_REMAP_FAILED", 1, "failed row_remap"},
       {"THRESHOLD_SRM SRAM_EXCEEDED", 1, "failed sram"},
       {"RETIRED_PENDING PAGE_RETIRED_PENDING", 1, "degraded row_remap"},
       {"PCIE_REPLAY_COUNTER PCIE_REPLAY_TOTAL", 5000, "degraded pcie_replays"},
       {"NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL NVLINK_CRC_FLIT_ERROR_TOTAL", 400'000,
        "degraded nvlink_errors"},
       {"NVLINK_COUNT_EFFECTIVE_ERRORS NVLINK_EFFECTIVE_ERROR_TOTAL", 1, "degraded nvlink_errors"},
       {"NVLINK_RECOVERY_ERROR_COUNT_TOTAL NVLINK_RECOVERY_ERROR_TOTAL", 1,
        "degraded nvlink_recoveries"},
       {"GET_GPU_RECOVERY_ACTION GPU_RECOVERY_ACTION", 5, "noticed recovery"},
       {"FABRIC_HEALTH_MASK", 0x19a, "degraded nvswitch"},
       {"FABRIC_HEALTH_MASK", 0x1a6, "noticed nvswitch"},
       {"FABRIC_HEALTH_MASK", 0x5aa, "degraded nvswitch"}}));
  for (const std::string_view name : split(names, " ")) {
    CAPTURE(name);
    History history;
    findings_on({fmt::format("{} 0", name)}, history);
    CHECK(findings_on({fmt::format("{} {}", name, value)}, history) == Strings{finding});
  }
}

TEST_CASE("An impossible reading is not believed, and a series that vanishes is noticed once") {
  History history;
  CHECK(findings_on(
            {"GPU_TEMP 40", "SLOWDOWN_TEMP 90", "ECC_DBE_VOL_TOTAL 0", "FABRIC_HEALTH_MASK 426"},
            history)
            .empty());
  CHECK(findings_on({"GPU_TEMP 82000", "SLOWDOWN_TEMP 90", "ECC_DBE_VOL_TOTAL 140737488355328",
                     "ROW_REMAP_FAILED 4294967295"},
                    history) == Strings{"noticed nvswitch"});
  CHECK(findings_on({"GPU_TEMP 40"}, history).empty());
  CHECK_THROWS_AS(parse_dcgm("DCGM_FI_DEV_GPU_TEMP{UUID=\"GPU-0\"} 8"), InputError);
}

}  // namespace test
