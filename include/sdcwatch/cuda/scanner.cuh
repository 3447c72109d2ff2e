#pragma once

// The scan of tensors in GPU memory, without a monitor or a log. docs/cpp.md is the manual.

#include <sdcwatch/cuda/detail/launcher.cuh>
#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch::cuda {

/// A list of tensors at fixed addresses, which `Scanner::prepare` has uploaded so that one launch
/// can scan them all. It must outlive its scans, and any CUDA graph that has captured one.
class TensorList {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return table_.count; }

 private:
  friend class Scanner;
  explicit TensorList(detail::ItemTable table) noexcept : table_(std::move(table)) {}

  detail::ItemTable table_;
};

/// Scans tensors on one GPU. Thread-safe, and usable with any of that GPU's streams.
///
/// `scan_async` is one launch: it allocates nothing, waits for nothing, and can be captured in a
/// CUDA graph. Digests, counts and histograms equal the CPU's. The other results are the same from
/// run to run on one GPU model. The scanner must outlive its scans and their graphs. Failures throw
/// `Error`.
class Scanner {
 public:
  explicit Scanner(int device = detail::current_device())
      : launcher_(detail::SetUp(device), device) {}

  /// Queues a scan in `stream`. `result` must be in memory that the GPU can write.
  void scan_async(const Tensor& tensor, Summary* result, cudaStream_t stream,
                  Parts parts = Parts::kAll) {
    detail::ScanLaunch launch = into(result);
    const detail::Request request{tensor, parts};
    launcher_.scan(launch, {&request, 1}, stream);
  }

  /// Uploads a list of tensors of any sizes and types. It allocates and waits for a copy, so call
  /// it during set-up.
  [[nodiscard]] TensorList prepare(std::span<const Tensor> tensors,
                                   Parts parts = Parts::kAll) const {
    std::vector<detail::Request> requests;
    for (const Tensor& tensor : tensors) requests.push_back({tensor, parts});
    return TensorList(launcher_.upload(requests));
  }

  /// Queues a scan of all tensors in `list`. `results` must have room for `list.size()` summaries.
  void scan_async(const TensorList& list, Summary* results, cudaStream_t stream) {
    if (list.size() == 0) return;
    detail::ScanLaunch launch = into(results);
    launcher_.scan(launch, list.table_, stream);
  }

 private:
  static detail::ScanLaunch into(Summary* results) {
    if (results == nullptr)
      throw ConfigError("scan_async needs a place for its result, but got null");
    detail::ScanLaunch launch{};
    launch.results = results;
    return launch;
  }

  detail::Launcher launcher_;
};

}  // namespace sdcwatch::cuda
