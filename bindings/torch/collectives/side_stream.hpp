#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <mutex>
#include <sdcwatch/error.hpp>
#include <vector>

#include "../core/gpu.hpp"
#include "../core/tensors.hpp"

namespace sdcwatch::pytorch {

/// Where one process group's outputs are scanned while the job's streams go on. Torch's own pool
/// would not do: NCCL's streams come from it, and a scan behind another group's pending receive
/// could deadlock the job. Thread-safe.
class SideStream {
 public:
  /// Made at first use, and kept for good.
  c10::Stream on(c10::Device device) {
    const std::lock_guard lock(mutex_);
    if (handle_ == nullptr) handle_ = new_stream(device.index());
    return outside_stream(device, handle_);
  }

  /// Call it just after a CUDA graph's capture has begun, and just before it ends. The capture
  /// would fail if a side stream had joined it, and the job had not waited for that.
  static void expect_capture(bool is_under_way) {
    Capture& capture = current_capture();
    const std::lock_guard lock(capture.mutex);
    capture.is_under_way = is_under_way;
    for (const c10::Stream side : std::exchange(capture.joined, {})) {
      try {
        c10::Event event(side.device_type());
        event.record(side);
        event.block(c10::impl::VirtualGuardImpl(side.device_type()).getStream(side.device()));
      } catch (const c10::Error&) {
        return;  // The capture has failed already, and the job will hear why.
      }
    }
  }

  /// Whether `side` may join the capture that is under way. If so, it must do that next.
  static bool join_capture(c10::Stream side) {
    Capture& capture = current_capture();
    const std::lock_guard lock(capture.mutex);
    if (capture.is_under_way && std::ranges::count(capture.joined, side) == 0)
      capture.joined.push_back(side);
    return capture.is_under_way;
  }

 private:
  struct Capture {
    std::mutex mutex;
    bool is_under_way = false;
    std::vector<c10::Stream> joined;
  };

  static Capture& current_capture() {
    static auto* capture = new Capture();
    return *capture;
  }

  std::mutex mutex_;
  Stream handle_ = nullptr;
};

}  // namespace sdcwatch::pytorch
