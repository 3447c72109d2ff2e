#pragma once

#include <memory>
#include <sdcwatch/monitor/stream.hpp>
#include <sdcwatch/ring/ring.hpp>
#include <sdcwatch/scan/summary.hpp>
#include <span>
#include <string>

namespace sdcwatch::detail {

/// A GPU scans this many tensors in one launch, unless their list was uploaded.
inline constexpr std::uint32_t kTensorsPerLaunch = 32;

/// If a GPU can spare less memory than this, sdcwatch takes none for verifying.
inline constexpr std::uint64_t kLeastSpareBytes = 16 << 20;

/// A tensor to scan, and what to record it as.
struct Request {
  Tensor tensor;
  Parts parts = Parts::kAll;
  Label label{};
  double factor = 1;
  /// If set, read in stream order: a gradient's as a float, any other as the tensor's type.
  const void* device_factor = nullptr;
  /// Over 1, only a `TileSample` is read. That gives no digest and no sketch.
  std::uint16_t stride = 1;
};

/// Requests that have been uploaded to a GPU, so that any number of them take one launch.
struct DeviceList {
  virtual ~DeviceList() = default;
};

/// What the monitor needs from a GPU. cuda/ implements it, so that this folder needs no CUDA.
/// Calls that take a stream neither wait nor allocate, and throw if the work was not queued.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual std::string uuid() const = 0;
  [[nodiscard]] virtual std::string pci_address() const = 0;
  [[nodiscard]] virtual std::string model() const = 0;
  [[nodiscard]] virtual RingView ring() const = 0;

  /// Whether the GPU can read the memory: false if it is pageable. Throws if it is another GPU's.
  [[nodiscard]] virtual bool reaches(const void* data) const = 0;
  [[nodiscard]] virtual bool is_capturing_graph(Stream stream) const = 0;

  /// `copies`, if set, is device memory that gets a summary of each request as well.
  virtual void scan(std::span<const Request> requests, Stream stream, Summary* copies) = 0;
  /// Set-up: it allocates and copies. The device owns the list.
  virtual const DeviceList* upload(std::span<const Request> requests) = 0;
  /// Scans a list. Each label gets the step and sequence of `first`, and its order as an offset.
  virtual void scan(const DeviceList& list, const Label& first, Stream stream) = 0;
  virtual void end_step(std::uint64_t step, Stream stream) = 0;
  /// The address of `ScanNotes::non_finite_step`, in device memory.
  [[nodiscard]] virtual const std::uint64_t* non_finite_step() const noexcept = 0;

  /// True once a CUDA graph ends the steps. Then only the GPU knows the step.
  [[nodiscard]] virtual bool counts_steps() const noexcept = 0;
  [[nodiscard]] virtual bool has_graphs() const noexcept = 0;
  [[nodiscard]] virtual bool was_reset() const = 0;
  /// The number of launches that have not finished, apart from graphs'. It makes no CUDA call.
  [[nodiscard]] virtual std::uint64_t unfinished() const noexcept = 0;
};

}  // namespace sdcwatch::detail
