#include "nvml.hpp"

#include <dlfcn.h>

#include <bit>
#include <cstdlib>

#include "site/health/parse/input.hpp"

namespace sdcwatch::health {
namespace {

// The parts of nvml.h that are used. The tests hold them to NVIDIA's header.

enum Return : int {  // NOLINT(performance-enum-size): NVML's.
  kSuccess = 0,
  kNotSupported = 3,
  kNoPermission = 4,
  kDriverNotLoaded = 9,
  kFunctionNotFound = 13,
  kGpuIsLost = 15,
  kResetRequired = 16,
  kDriverMismatch = 18,
};

struct PciInfo {
  char legacy_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char id[32];
};

struct FieldValue {
  unsigned field, scope;
  long long timestamp = 0, latency = 0;
  int type = 0;
  Return status = kNotSupported;
  std::uint64_t bits = 0;
};

struct SramStatus {
  unsigned version = sizeof(SramStatus) | 1U << 24;
  unsigned long long counts[11] = {};
  unsigned is_over_threshold = 0;
};

struct FabricInfo {
  unsigned version = sizeof(FabricInfo) | 2U << 24;
  unsigned char cluster[16] = {};
  int status = 0;
  unsigned clique = 0;
  unsigned char state = 0;
  unsigned health = 0;
};

struct ProcessInfo {
  unsigned pid;
  unsigned long long memory;
  unsigned instances[2];
};

std::string text_of(Return status) {
  switch (status) {
    case kNotSupported:
      return "the GPU does not support it";
    case kNoPermission:
      return "NVML needs root for it";
    case kDriverNotLoaded:
      return "NVIDIA's driver is not loaded";
    case kFunctionNotFound:
      return "the driver is too old for it";
    case kGpuIsLost:
      return "it has fallen off the bus, or does not answer";
    case kResetRequired:
      return "it must be reset before it can be used";
    case kDriverMismatch:
      return "NVML and the driver are of different versions";
    default:
      return fmt::format("NVML gave error {}", static_cast<int>(status));
  }
}

template <class... Arguments>
Return call(void* library, const char* name, Arguments... arguments) {
  void* function = dlsym(library, name);
  return function == nullptr ? kFunctionNotFound
                             : reinterpret_cast<Return (*)(Arguments...)>(function)(arguments...);
}

class DeviceReader {
 public:
  DeviceReader(void* library, unsigned index) : library_(library) {
    const Return status = call(library, "nvmlDeviceGetHandleByIndex_v2", index, &handle);
    char uuid[96] = {};
    char model[96] = {};
    PciInfo pci{};
    if (status == kSuccess) {
      if (ask("nvmlDeviceGetUUID", {}, +uuid, unsigned{sizeof(uuid) - 1})) gpu.uuid = uuid;
      if (ask("nvmlDeviceGetName", {}, +model, unsigned{sizeof(model) - 1})) gpu.model = model;
      if (ask("nvmlDeviceGetPciInfo_v3", {}, &pci))
        gpu.pci = fmt::format("{:04x}:{:02x}:{:02x}", pci.domain, pci.bus, pci.device);
    } else if (status == kNoPermission) {  // A container may see only some.
      throw InputError(fmt::format("NVML may not open GPU {}", index));
    } else {
      gpu.lost = fmt::format("GPU {}: {}", index, text_of(status));
    }
    if (!gpu.lost.empty()) return;
    read_memory();
    read_load();
    read_nvlink();
  }

  GpuSample gpu;
  void* handle = nullptr;

 private:
  using Metrics = std::initializer_list<Metric>;

  bool note(Return status, Metrics metrics) {
    if (status == kGpuIsLost || status == kResetRequired) gpu.lost = text_of(status);
    for (const Metric metric : status != kSuccess ? metrics : Metrics{})
      gpu.missing[metric] = text_of(status);
    return status == kSuccess;
  }

  template <class... Arguments>
  bool ask(const char* name, Metrics metrics, Arguments... arguments) {
    return note(call(library_, name, handle, arguments...), metrics);
  }

  template <class Number = unsigned, class... Arguments>
  bool read(Metric metric, const char* name, Arguments... arguments) {
    Number value = 0;
    if (!ask(name, {metric}, arguments..., &value)) return false;
    gpu.values[metric] = static_cast<double>(value);
    return true;
  }

  /// The sum of those that can be read. Each has a status and a type of its own.
  bool read_fields(Metric metric, std::vector<FieldValue> fields) {
    if (fields.empty() ||
        !ask("nvmlDeviceGetFieldValues", {metric}, static_cast<int>(fields.size()), fields.data()))
      return false;
    for (const FieldValue& field : fields) {
      if (!note(field.status, {metric})) continue;
      const std::uint64_t mask = field.type == 1 || field.type == 5 ? ~0U
                                 : field.type == 6                  ? 0xffff
                                                                    : ~0ULL;
      gpu.values[metric] += field.type == 0 ? std::bit_cast<double>(field.bits)
                                            : static_cast<double>(field.bits & mask);
    }
    return gpu.values.contains(metric);
  }

  void read_memory() {
    unsigned words[5] = {};
    if (ask("nvmlDeviceGetEccMode", {Metric::kEccOn}, &words[0], &words[1]))
      gpu.values[Metric::kEccOn] = words[0];
    read<unsigned long long>(Metric::kCorrected, "nvmlDeviceGetTotalEccErrors", 0, 0);
    read<unsigned long long>(Metric::kUncorrected, "nvmlDeviceGetTotalEccErrors", 1, 0);
    if (SramStatus sram;
        ask("nvmlDeviceGetSramEccErrorStatus", {Metric::kSramOverThreshold}, &sram))
      gpu.values[Metric::kSramOverThreshold] = sram.is_over_threshold;
    if (ask("nvmlDeviceGetRemappedRows", {Metric::kRemapFailed}, &words[0], &words[1], &words[2],
            &words[3])) {
      gpu.values[Metric::kRemapPending] = words[2];
      gpu.values[Metric::kRemapFailed] = words[3];
    } else {
      read_fields(Metric::kPagesRetired, {{29, 0}, {30, 0}});
      read_fields(Metric::kPagesPending, {{31, 0}});
    }
    if (ask("nvmlDeviceGetRowRemapperHistogram", {Metric::kBanksLow}, +words)) {
      gpu.values[Metric::kBanksLow] = words[3];
      gpu.values[Metric::kBanksExhausted] = words[4];
    }
    read_fields(Metric::kRecoveryAction, {{230, 0}});
  }

  void read_load() {
    if (!read<unsigned long long>(Metric::kClockEvents, "nvmlDeviceGetCurrentClocksEventReasons"))
      read<unsigned long long>(Metric::kClockEvents, "nvmlDeviceGetCurrentClocksThrottleReasons");
    read(Metric::kCelsius, "nvmlDeviceGetTemperature", 0);
    read(Metric::kSlowdownCelsius, "nvmlDeviceGetTemperatureThreshold", 1);
    for (const auto& [metric, name] :
         {std::pair(Metric::kPowerLimit, "nvmlDeviceGetEnforcedPowerLimit"),
          std::pair(Metric::kDefaultPowerLimit, "nvmlDeviceGetPowerManagementDefaultLimit"),
          std::pair(Metric::kPcieGeneration, "nvmlDeviceGetCurrPcieLinkGeneration"),
          std::pair(Metric::kMaxPcieGeneration, "nvmlDeviceGetMaxPcieLinkGeneration"),
          std::pair(Metric::kPcieWidth, "nvmlDeviceGetCurrPcieLinkWidth"),
          std::pair(Metric::kMaxPcieWidth, "nvmlDeviceGetMaxPcieLinkWidth"),
          std::pair(Metric::kPcieReplays, "nvmlDeviceGetPcieReplayCounter")}) {
      read(metric, name);
    }
    if (unsigned rates[2] = {}; ask("nvmlDeviceGetUtilizationRates", {}, +rates))
      gpu.values[Metric::kUtilisation] = rates[0];
    ProcessInfo processes[64] = {};
    unsigned count = std::size(processes);
    if (!ask("nvmlDeviceGetComputeRunningProcesses_v3", {}, &count, +processes)) return;
    for (unsigned i = 0; i < std::min<std::size_t>(count, std::size(processes)); ++i)
      gpu.processes.push_back(processes[i].pid);
  }

  void read_nvlink() {
    constexpr unsigned kMaxLinks = 36;
    std::vector<unsigned> links;
    for (unsigned link = 0; link < kMaxLinks; ++link) {
      unsigned is_up = 0;
      const auto first = {Metric::kNvlinksUp};
      if (!ask("nvmlDeviceGetNvLinkState", link == 0 ? first : Metrics{}, link, &is_up)) continue;
      gpu.values[Metric::kNvlinksUp] += is_up;
      if (is_up != 0) links.push_back(link);
    }
    // Each generation has counters of its own: Blackwell's, Hopper's, and the older call's.
    for (const auto& [metric, newest, newer, old] :
         {std::tuple(Metric::kNvlinkErrors, 219U, 163U, 2),
          std::tuple(Metric::kNvlinkRecoveries, 215U, 162U, 1)}) {
      const auto of_links = [&](unsigned field) {
        std::vector<FieldValue> fields;
        fields.reserve(links.size());
        for (const unsigned link : links) fields.push_back({field, link});
        return fields;
      };
      gpu.missing[metric] = "it has no link up";
      if (read_fields(metric, of_links(newest)) || read_fields(metric, of_links(newer))) continue;
      for (const unsigned link : links) {
        if (unsigned long long errors = 0;
            ask("nvmlDeviceGetNvLinkErrorCounter", {metric}, link, old, &errors))
          gpu.values[metric] += static_cast<double>(errors);
      }
    }
    FabricInfo fabric;
    if (!ask("nvmlDeviceGetGpuFabricInfoV", {Metric::kFabricState}, &fabric) ||
        !note(fabric.state == 0 ? kNotSupported : kSuccess, {Metric::kFabricState})) {
      return;
    }
    gpu.values[Metric::kFabricState] = fabric.state;
    gpu.values[Metric::kFabricStatus] = fabric.status;
  }

  void* library_;
};

}  // namespace

std::vector<GpuSample> Nvml::sample(bool with_peers) {
  constexpr int kOverNvlink = 2;
  const char* path = std::getenv("SDCWATCH_NVML");
  if (library_ == nullptr)
    library_ = dlopen(path != nullptr ? path : "libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library_ == nullptr) throw InputError(fmt::format("cannot load NVML: {}", dlerror()));
  Return status = is_initialised_ ? kSuccess : call(library_, "nvmlInit_v2");
  is_initialised_ = status == kSuccess;
  unsigned count = 0;
  if (is_initialised_) status = call(library_, "nvmlDeviceGetCount_v2", &count);
  if (status != kSuccess) throw InputError(text_of(status));
  std::vector<DeviceReader> devices;
  devices.reserve(count);
  for (unsigned index = 0; index < count; ++index) devices.emplace_back(library_, index);
  std::vector<GpuSample> gpus;
  for (const DeviceReader& device : devices) {
    GpuSample& gpu = gpus.emplace_back(device.gpu);
    for (const DeviceReader& peer : devices) {
      int refusal = 1;
      if (with_peers && &peer != &device && gpu.lost.empty() && peer.gpu.lost.empty() &&
          call(library_, "nvmlDeviceGetP2PStatus", device.handle, peer.handle, kOverNvlink,
               &refusal) == kSuccess &&
          refusal == 0) {
        gpu.nvlink_peers.push_back(peer.gpu.uuid);
      }
    }
  }
  return gpus;
}

void Nvml::close() noexcept {
  if (std::exchange(is_initialised_, false)) call(library_, "nvmlShutdown");
}

}  // namespace sdcwatch::health
