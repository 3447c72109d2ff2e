// A stand-in for NVML, compiled against NVIDIA's header. It answers from the file that NVML_STATE
// names: a line `GPU NAME VALUE` sets a value, and a line `GPU !NAME STATUS` makes reading it fail.

#include <nvml.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <string>

namespace {

std::map<std::pair<std::uintptr_t, std::string>, std::string> state;

std::uintptr_t index_of(nvmlDevice_t device) {
  return reinterpret_cast<std::uintptr_t>(device) - 1;
}

/// Reads one value. A value that the file lacks is "not supported".
template <class Number>
nvmlReturn_t get(std::uintptr_t gpu, const std::string& name, Number* value) {
  for (const std::string& failing : {"!" + name, std::string("!all")}) {
    if (state.contains({gpu, failing}))
      return static_cast<nvmlReturn_t>(std::stoi(state[{gpu, failing}]));
  }
  if (!state.contains({gpu, name})) return NVML_ERROR_NOT_SUPPORTED;
  *value = static_cast<Number>(std::stoull(state[{gpu, name}]));
  return NVML_SUCCESS;
}

template <class Number>
nvmlReturn_t get(nvmlDevice_t device, const std::string& name, Number* value) {
  return get(index_of(device), name, value);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, performance-no-int-to-ptr): NVML's names and handles.
nvmlReturn_t nvmlInit_v2() {
  state.clear();
  const char* path = std::getenv("NVML_STATE");
  std::ifstream file(path != nullptr ? path : "");
  std::uintptr_t gpu = 0;
  for (std::string name; file >> gpu >> name;) file >> state[{gpu, name}];
  return state.empty() ? NVML_ERROR_DRIVER_NOT_LOADED : NVML_SUCCESS;
}
nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(state.rbegin()->first.first + 1);
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  *device = reinterpret_cast<nvmlDevice_t>(std::uintptr_t{index} + 1);
  return get(index, "bus", &index);
}
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "%s", state[{index_of(device), "uuid"}].c_str());
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t /*device*/, char* name, unsigned length) {
  std::snprintf(name, length, "NVIDIA H100 80GB HBM3");
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  *pci = {};
  return get(device, "bus", &pci->bus);
}
nvmlReturn_t nvmlDeviceGetEccMode(nvmlDevice_t device, nvmlEnableState_t* current,
                                  nvmlEnableState_t* pending) {
  *pending = NVML_FEATURE_ENABLED;
  return get(device, "ecc", current);
}
nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* current, unsigned* pending) {
  *pending = 0;
  return get(device, "mig", current);
}
nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long* count) {
  if (counter != NVML_VOLATILE_ECC) return NVML_ERROR_INVALID_ARGUMENT;
  return get(device, type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "corrected" : "uncorrected", count);
}
nvmlReturn_t nvmlDeviceGetSramEccErrorStatus(nvmlDevice_t device,
                                             nvmlEccSramErrorStatus_t* status) {
  if (status->version != nvmlEccSramErrorStatus_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  return get(device, "sram", &status->bThresholdExceeded);
}
nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned* corrected,
                                       unsigned* uncorrected, unsigned* pending, unsigned* failed) {
  *corrected = *uncorrected = 1;
  get(device, "remap_pending", pending);
  return get(device, "remap_failed", failed);
}
nvmlReturn_t nvmlDeviceGetRowRemapperHistogram(nvmlDevice_t device,
                                               nvmlRowRemapperHistogramValues_t* values) {
  *values = {2000, 1, 1, 0, 0};
  get(device, "banks_low", &values->low);
  return get(device, "banks_full", &values->none);
}
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t* values) {
  std::map<unsigned, std::string> names{
      {NVML_FI_DEV_RETIRED_SBE, "retired"},
      {NVML_FI_DEV_RETIRED_DBE, "retired"},
      {NVML_FI_DEV_RETIRED_PENDING, "retiring"},
      {NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, "recovery"},
      {NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS, "blackwell_errors"},
      {NVML_FI_DEV_NVLINK_ERROR_DL_CRC, "hopper_crc"},
      {NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY, "hopper_recoveries"},
      {NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, "blackwell_recoveries"}};
  for (nvmlFieldValue_t* field = values; field != values + count; ++field) {
    field->value.ullVal = ~0ULL;  // Only the half that its type names may be read.
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    field->nvmlReturn = get(device, names[field->fieldId], &field->value.uiVal);
  }
  return NVML_SUCCESS;
}
// As in drivers before 535, only the older name is there.
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device,
                                                       unsigned long long* reasons) {
  return get(device, "reasons", reasons);
}
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor,
                                      unsigned* celsius) {
  return get(device, sensor == NVML_TEMPERATURE_GPU ? "celsius" : "", celsius);
}
nvmlReturn_t nvmlDeviceGetTemperatureThreshold(nvmlDevice_t device,
                                               nvmlTemperatureThresholds_t type,
                                               unsigned* celsius) {
  return get(device, type == NVML_TEMPERATURE_THRESHOLD_SLOWDOWN ? "slowdown" : "", celsius);
}
nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned* limit) {
  return get(device, "power", limit);
}
nvmlReturn_t nvmlDeviceGetPowerManagementDefaultLimit(nvmlDevice_t device, unsigned* limit) {
  return get(device, "default_power", limit);
}
nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t device, unsigned* value) {
  return get(device, "generation", value);
}
nvmlReturn_t nvmlDeviceGetMaxPcieLinkGeneration(nvmlDevice_t device, unsigned* value) {
  return get(device, "max_generation", value);
}
nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned* value) {
  return get(device, "width", value);
}
nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned* value) {
  return get(device, "max_width", value);
}
nvmlReturn_t nvmlDeviceGetPcieReplayCounter(nvmlDevice_t device, unsigned* value) {
  return get(device, "replays", value);
}
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* rates) {
  *rates = {};
  return get(device, "busy", &rates->gpu);
}
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                     nvmlProcessInfo_t* processes) {
  *count = 2;
  processes[0] = processes[1] = {};
  return get(device, "pid", &processes[1].pid);
}
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link,
                                      nvmlEnableState_t* is_active) {
  unsigned up = 0;
  const nvmlReturn_t status =
      link < NVML_NVLINK_MAX_LINKS ? get(device, "links", &up) : NVML_ERROR_INVALID_ARGUMENT;
  *is_active = link < up ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
  return status;
}
nvmlReturn_t nvmlDeviceGetNvLinkErrorCounter(nvmlDevice_t device, unsigned /*link*/,
                                             nvmlNvLinkErrorCounter_t counter,
                                             unsigned long long* value) {
  return get(device, counter == NVML_NVLINK_ERROR_DL_RECOVERY ? "ampere_recoveries" : "", value);
}
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t* info) {
  auto* older = reinterpret_cast<nvmlGpuFabricInfo_v2_t*>(info);
  if (older->version != nvmlGpuFabricInfo_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  get(device, "fabric_health", &older->healthMask);
  get(device, "fabric_status", &older->status);
  return get(device, "fabric", &older->state);
}
nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t device, nvmlDevice_t /*peer*/,
                                    nvmlGpuP2PCapsIndex_t index, nvmlGpuP2PStatus_t* status) {
  return get(device, index == NVML_P2P_CAPS_INDEX_NVLINK ? "p2p" : "", status);
}
// NOLINTEND(readability-identifier-naming, performance-no-int-to-ptr)
