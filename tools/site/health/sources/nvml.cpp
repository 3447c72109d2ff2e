// nvml.h is NVIDIA's. Its disclaimer and its notice to U.S. Government end users are in NOTICE.

// Reads the GPUs' state through NVML. Types, constants and signatures come from NVIDIA's nvml.h,
// and each function is looked up by name, since an older driver may lack it.

#include "nvml.hpp"

#include "site/health/parse/input.hpp"

#ifdef SDCWATCH_NO_NVML  // cmake/Nvml.cmake found no header.

namespace sdcwatch::health {

std::vector<GpuSample> Nvml::sample(bool /*with_peers*/) {
  throw InputError("this sdcwatch was built without nvml.h; install that header and build again");
}

void Nvml::close() noexcept {}

}  // namespace sdcwatch::health

#else

#include <dlfcn.h>
#include <nvml.h>

#include <cstdlib>

// The replacements of the deprecated functions are missing from drivers that are still in use.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/// Names a function of nvml.h without linking to it.
#define SDCWATCH_SYMBOL(function) (Symbol<decltype(function)>{#function})

namespace sdcwatch::health {
namespace {

// The checks cannot use these names themselves: they also judge DCGM's values, without the header.
static_assert(kHardwareSlowdowns ==
              (nvmlClocksThrottleReasonHwSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown |
               nvmlClocksThrottleReasonHwPowerBrakeSlowdown));
static_assert(kThermalSlowdown == nvmlClocksEventReasonSwThermalSlowdown);
static_assert(NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET == 4);

/// A function's name in the library, and its type.
template <class Function>
struct Symbol {
  const char* name;
};

template <class Function, class... Arguments>
nvmlReturn_t call(void* library, Symbol<Function> symbol, Arguments... arguments) {
  auto* function = reinterpret_cast<Function*>(dlsym(library, symbol.name));
  return function != nullptr ? function(arguments...) : NVML_ERROR_FUNCTION_NOT_FOUND;
}

std::string text_of(nvmlReturn_t status) {
  switch (status) {
    case NVML_ERROR_NOT_SUPPORTED:
      return "the GPU does not support it";
    case NVML_ERROR_NO_PERMISSION:
      return "NVML needs root for it";
    case NVML_ERROR_DRIVER_NOT_LOADED:
      return "NVIDIA's driver is not loaded";
    case NVML_ERROR_FUNCTION_NOT_FOUND:
      return "the driver is too old for it";
    case NVML_ERROR_GPU_IS_LOST:
      return "the GPU has fallen off the bus, or does not answer";
    case NVML_ERROR_RESET_REQUIRED:
      return "the GPU must be reset before it can be used";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH:
      return "NVML and the driver are of different versions";
    default:
      return fmt::format("NVML gave error {}", static_cast<int>(status));
  }
}

/// Reads the member of the field's union that its type names.
double value_of(const nvmlFieldValue_t& field) {
  switch (field.valueType) {
    case NVML_VALUE_TYPE_DOUBLE:
      return field.value.dVal;
    case NVML_VALUE_TYPE_UNSIGNED_SHORT:
      return field.value.usVal;
    case NVML_VALUE_TYPE_UNSIGNED_INT:
    case NVML_VALUE_TYPE_SIGNED_INT:  // No field that is read here can be negative.
      return field.value.uiVal;
    default:
      return static_cast<double>(field.value.ullVal);
  }
}

/// Reads one GPU into `gpu`, on construction. A metric that cannot be read goes into
/// `gpu.missing`, with the cause.
class DeviceReader {
 public:
  /// Throws `InputError` if this process may not open the GPU, as in a container.
  DeviceReader(void* library, unsigned index) : library_(library) {
    const nvmlReturn_t status =
        call(library, SDCWATCH_SYMBOL(nvmlDeviceGetHandleByIndex_v2), index, &handle);
    if (status == NVML_ERROR_NO_PERMISSION)
      throw InputError(fmt::format("NVML may not open GPU {}", index));
    if (status != NVML_SUCCESS) gpu.lost = fmt::format("GPU {}: {}", index, text_of(status));
    if (gpu.lost.empty()) read_identity();
    if (!gpu.lost.empty()) return;
    read_memory();
    read_load();
    read_nvlink();
    read_fabric();
    gpu.drop_impossible();
  }

  GpuSample gpu;
  nvmlDevice_t handle = nullptr;

 private:
  using enum Metric;
  using Metrics = std::initializer_list<Metric>;

  /// Whether `status` is a success. If not, it is recorded as the reason that `metrics` are
  /// missing.
  bool succeeded(nvmlReturn_t status, Metrics metrics) {
    if (status == NVML_SUCCESS) return true;
    if (status == NVML_ERROR_GPU_IS_LOST || status == NVML_ERROR_RESET_REQUIRED)
      gpu.lost = text_of(status);
    for (const Metric metric : metrics) gpu.missing[metric] = text_of(status);
    return false;
  }

  /// Calls a function on this GPU, on behalf of `metrics`, and returns whether it succeeded.
  bool query(Metrics metrics, auto symbol, auto... arguments) {
    return succeeded(call(library_, symbol, handle, arguments...), metrics);
  }

  /// Reads a metric from a function whose last parameter receives a `Number`.
  template <class Number = unsigned>
  bool read(Metric metric, auto symbol, auto... arguments) {
    Number value{};
    if (!query({metric}, symbol, arguments..., &value)) return false;
    gpu.values[metric] = static_cast<double>(value);
    return true;
  }

  /// Adds the field `id` of each scope to a metric. A scope is an NVLink's number, or 0 for the
  /// whole GPU. Returns whether the metric now has a value.
  bool add_field(Metric metric, unsigned id, const std::vector<unsigned>& scopes = {0}) {
    std::vector<nvmlFieldValue_t> fields;
    fields.reserve(scopes.size());
    for (const unsigned scope : scopes)
      fields.push_back({id, scope, 0, 0, NVML_VALUE_TYPE_DOUBLE, NVML_ERROR_NOT_SUPPORTED, {}});
    if (fields.empty() || !query({metric}, SDCWATCH_SYMBOL(nvmlDeviceGetFieldValues),
                                 static_cast<int>(fields.size()), fields.data()))
      return false;
    for (const nvmlFieldValue_t& field : fields) {
      if (succeeded(field.nvmlReturn, {metric})) gpu.values[metric] += value_of(field);
    }
    return gpu.values.contains(metric);
  }

  void read_identity() {
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE] = {};
    char model[NVML_DEVICE_NAME_V2_BUFFER_SIZE] = {};
    if (query({}, SDCWATCH_SYMBOL(nvmlDeviceGetUUID), uuid, sizeof(uuid) - 1)) gpu.uuid = uuid;
    if (query({}, SDCWATCH_SYMBOL(nvmlDeviceGetName), model, sizeof(model) - 1)) gpu.model = model;
    if (nvmlPciInfo_t pci{}; query({}, SDCWATCH_SYMBOL(nvmlDeviceGetPciInfo_v3), &pci))
      gpu.pci = fmt::format("{:04x}:{:02x}:{:02x}", pci.domain, pci.bus, pci.device);
  }

  void read_memory() {
    if (unsigned current = 0, pending = 0;
        query({}, SDCWATCH_SYMBOL(nvmlDeviceGetMigMode), &current, &pending))
      gpu.values[kMigOn] = current;
    if (nvmlEnableState_t current{}, pending{};
        query({kEccOn}, SDCWATCH_SYMBOL(nvmlDeviceGetEccMode), &current, &pending))
      gpu.values[kEccOn] = current;
    for (const auto& [metric, type] :
         {std::pair(kCorrected, NVML_MEMORY_ERROR_TYPE_CORRECTED),
          std::pair(kUncorrected, NVML_MEMORY_ERROR_TYPE_UNCORRECTED)}) {
      read<unsigned long long>(metric, SDCWATCH_SYMBOL(nvmlDeviceGetTotalEccErrors), type,
                               NVML_VOLATILE_ECC);
    }
    nvmlEccSramErrorStatus_t sram{};
    sram.version = nvmlEccSramErrorStatus_v1;
    if (query({kSramOverThreshold}, SDCWATCH_SYMBOL(nvmlDeviceGetSramEccErrorStatus), &sram))
      gpu.values[kSramOverThreshold] = sram.bThresholdExceeded;
    if (unsigned corrected = 0, uncorrected = 0, pending = 0, failed = 0;
        query({kRemapFailed}, SDCWATCH_SYMBOL(nvmlDeviceGetRemappedRows), &corrected, &uncorrected,
              &pending, &failed)) {
      gpu.values[kRemappedRows] = uncorrected;
      gpu.values[kRemapPending] = pending;
      gpu.values[kRemapFailed] = failed;
    } else {  // GPUs before the A100 retire pages instead.
      add_field(kPagesRetiredForSingleBits, NVML_FI_DEV_RETIRED_SBE);
      add_field(kPagesRetiredForDoubleBits, NVML_FI_DEV_RETIRED_DBE);
      add_field(kPagesPending, NVML_FI_DEV_RETIRED_PENDING);
    }
    if (nvmlRowRemapperHistogramValues_t banks{};
        query({kBanksLow}, SDCWATCH_SYMBOL(nvmlDeviceGetRowRemapperHistogram), &banks)) {
      gpu.values[kBanksLow] = banks.low;
      gpu.values[kBanksExhausted] = banks.none;
    }
    add_field(kRecoveryAction, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
  }

  void read_load() {
    // Drivers before 535 have only the second name.
    for (const auto& symbol : {SDCWATCH_SYMBOL(nvmlDeviceGetCurrentClocksEventReasons),
                               SDCWATCH_SYMBOL(nvmlDeviceGetCurrentClocksThrottleReasons)}) {
      if (read<unsigned long long>(kClockEvents, symbol)) break;
    }
    read(kCelsius, SDCWATCH_SYMBOL(nvmlDeviceGetTemperature), NVML_TEMPERATURE_GPU);
    read(kSlowdownCelsius, SDCWATCH_SYMBOL(nvmlDeviceGetTemperatureThreshold),
         NVML_TEMPERATURE_THRESHOLD_SLOWDOWN);
    read(kPowerLimit, SDCWATCH_SYMBOL(nvmlDeviceGetEnforcedPowerLimit));
    read(kDefaultPowerLimit, SDCWATCH_SYMBOL(nvmlDeviceGetPowerManagementDefaultLimit));
    read(kPcieGeneration, SDCWATCH_SYMBOL(nvmlDeviceGetCurrPcieLinkGeneration));
    read(kMaxPcieGeneration, SDCWATCH_SYMBOL(nvmlDeviceGetMaxPcieLinkGeneration));
    read(kPcieWidth, SDCWATCH_SYMBOL(nvmlDeviceGetCurrPcieLinkWidth));
    read(kMaxPcieWidth, SDCWATCH_SYMBOL(nvmlDeviceGetMaxPcieLinkWidth));
    read(kPcieReplays, SDCWATCH_SYMBOL(nvmlDeviceGetPcieReplayCounter));
    if (nvmlUtilization_t rates{};
        query({}, SDCWATCH_SYMBOL(nvmlDeviceGetUtilizationRates), &rates))
      gpu.values[kUtilisation] = rates.gpu;
    nvmlProcessInfo_t processes[64] = {};
    unsigned count = std::size(processes);
    if (!query({}, SDCWATCH_SYMBOL(nvmlDeviceGetComputeRunningProcesses_v3), &count, processes))
      return;
    for (unsigned i = 0; i < std::min<std::size_t>(count, std::size(processes)); ++i)
      gpu.processes.push_back(processes[i].pid);
  }

  void read_nvlink() {
    // A GPU may be newer than the header. NVML refuses the numbers of links that it lacks.
    constexpr unsigned kMaxLinks = std::max(36, NVML_NVLINK_MAX_LINKS);
    const Metrics links_up = {kNvlinksUp};
    std::vector<unsigned> links;
    for (unsigned link = 0; link < kMaxLinks; ++link) {
      nvmlEnableState_t state{};
      if (!query(link == 0 ? links_up : Metrics{}, SDCWATCH_SYMBOL(nvmlDeviceGetNvLinkState), link,
                 &state))
        continue;
      if (state == NVML_FEATURE_ENABLED) links.push_back(link);
      gpu.values[kNvlinksUp] = static_cast<double>(links.size());
    }
    // Each GPU generation has counters of its own.
    add_field(kNvlinkEffectiveErrors, NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS, links);
    add_field(kNvlinkRecoveries, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, links);
    for (const auto& [metric, hopper, older] :
         {std::tuple(kNvlinkErrors, NVML_FI_DEV_NVLINK_ERROR_DL_CRC, NVML_NVLINK_ERROR_DL_CRC_FLIT),
          std::tuple(kNvlinkRecoveries, NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
                     NVML_NVLINK_ERROR_DL_RECOVERY)}) {
      gpu.missing[metric] = "the GPU has no link up";
      if (gpu[metric] || add_field(metric, hopper, links)) continue;
      for (const unsigned link : links) {
        if (unsigned long long errors = 0;
            query({metric}, SDCWATCH_SYMBOL(nvmlDeviceGetNvLinkErrorCounter), link, older, &errors))
          gpu.values[metric] += static_cast<double>(errors);
      }
    }
  }

  void read_fabric() {
    // The function takes any version of the structure, and more drivers know this one.
    nvmlGpuFabricInfo_v2_t fabric{};
    fabric.version = nvmlGpuFabricInfo_v2;
    if (!query({kFabricJoined}, SDCWATCH_SYMBOL(nvmlDeviceGetGpuFabricInfoV),
               reinterpret_cast<nvmlGpuFabricInfoV_t*>(&fabric)))
      return;
    if (fabric.state == NVML_GPU_FABRIC_STATE_NOT_SUPPORTED) {
      gpu.missing[kFabricJoined] = text_of(NVML_ERROR_NOT_SUPPORTED);
      return;
    }
    gpu.values[kFabricJoined] = fabric.state == NVML_GPU_FABRIC_STATE_COMPLETED ? 1 : 0;
    gpu.values[kFabricError] = fabric.status;
    gpu.values[kFabricHealth] = fabric.healthMask;
  }

  void* library_;
};

}  // namespace

std::vector<GpuSample> Nvml::sample(bool with_peers) {
  const char* path = std::getenv("SDCWATCH_NVML");
  if (library_ == nullptr)
    library_ = dlopen(path != nullptr ? path : "libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library_ == nullptr) throw InputError(fmt::format("cannot load NVML: {}", dlerror()));
  nvmlReturn_t status =
      is_initialised_ ? NVML_SUCCESS : call(library_, SDCWATCH_SYMBOL(nvmlInit_v2));
  is_initialised_ = status == NVML_SUCCESS;
  unsigned count = 0;
  if (is_initialised_) status = call(library_, SDCWATCH_SYMBOL(nvmlDeviceGetCount_v2), &count);
  if (status != NVML_SUCCESS) throw InputError(text_of(status));
  std::vector<DeviceReader> devices;
  devices.reserve(count);
  for (unsigned index = 0; index < count; ++index) devices.emplace_back(library_, index);
  std::vector<GpuSample> gpus;
  for (const DeviceReader& device : devices) {
    GpuSample& gpu = gpus.emplace_back(device.gpu);
    for (const DeviceReader& peer : devices) {
      if (!with_peers || &peer == &device || !gpu.lost.empty() || !peer.gpu.lost.empty()) continue;
      nvmlGpuP2PStatus_t p2p = NVML_P2P_STATUS_UNKNOWN;
      status = call(library_, SDCWATCH_SYMBOL(nvmlDeviceGetP2PStatus), device.handle, peer.handle,
                    NVML_P2P_CAPS_INDEX_NVLINK, &p2p);
      if (status == NVML_SUCCESS && p2p == NVML_P2P_STATUS_OK)
        gpu.nvlink_peers.push_back(peer.gpu.uuid);
    }
  }
  return gpus;
}

void Nvml::close() noexcept {
  if (std::exchange(is_initialised_, false)) call(library_, SDCWATCH_SYMBOL(nvmlShutdown));
}

}  // namespace sdcwatch::health

#undef SDCWATCH_SYMBOL
#pragma GCC diagnostic pop

#endif
