#pragma once

#include <c10/core/Stream.h>

#include <mutex>
#include <sdcwatch/error.hpp>

#include "../core/gpu.hpp"

namespace sdcwatch::pytorch {

/// Where one process group's outputs are scanned while the job's streams go on. Torch's own pool
/// would not do: NCCL's streams come from it, and a scan behind another group's pending receive
/// could deadlock the job. Thread-safe.
class SideStream {
 public:
  /// Made at first use, and kept for good. Torch's id for a stream that it did not make is its
  /// handle.
  c10::Stream on(c10::Device device) {
    const std::lock_guard lock(mutex_);
    if (handle_ == nullptr) handle_ = new_stream(device.index());
    const c10::Stream stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle_));
    if (stream.native_handle() != handle_) throw Error("this torch takes no outside stream");
    return stream;
  }

 private:
  std::mutex mutex_;
  Stream handle_ = nullptr;
};

}  // namespace sdcwatch::pytorch
