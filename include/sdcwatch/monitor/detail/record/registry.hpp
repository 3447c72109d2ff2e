#pragma once

#include <map>
#include <sdcwatch/monitor/detail/record/recorder.hpp>

namespace sdcwatch::detail {

/// Which monitor watches which GPU, for hooks whose signatures have no room for one.
class MonitorRegistry {
 public:
  static constexpr const char* kSharedName = "registry";

  void set(int device, const std::shared_ptr<Recorder>& recorder) {
    const std::lock_guard lock(mutex_);
    recorders_[device] = recorder;
  }

  /// Null unless the GPU has an open monitor.
  [[nodiscard]] std::shared_ptr<Recorder> find(int device) const {
    const std::lock_guard lock(mutex_);
    const auto found = recorders_.find(device);
    std::shared_ptr<Recorder> recorder = found != recorders_.end() ? found->second.lock() : nullptr;
    return recorder && !recorder->closed() ? recorder : nullptr;
  }

  [[nodiscard]] bool ever_had(int device) const {
    const std::lock_guard lock(mutex_);
    return recorders_.contains(device);
  }

  /// True once a framework's own collectives are hooked. Then the NCCL calls beneath them are not
  /// recorded, and the shim starts no monitor.
  std::atomic<bool> hooked_above = false;

 private:
  mutable std::mutex mutex_;
  std::map<int, std::weak_ptr<Recorder>> recorders_;
};

}  // namespace sdcwatch::detail
