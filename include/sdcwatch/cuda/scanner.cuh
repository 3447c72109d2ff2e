#pragma once

#include <sdcwatch/cuda/detail/launcher.cuh>
#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch::cuda {

/// Tensors at fixed addresses, from `Scanner::prepare`. It must outlive its scans and their graphs.
class TensorList {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return table_.count; }

 private:
  friend class Scanner;
  explicit TensorList(detail::ItemTable table) noexcept : table_(std::move(table)) {}

  detail::ItemTable table_;
};

/// Scans tensors on one GPU, from any thread and on any of its streams.
///
/// `scan_async` is one launch, which allocates nothing, waits for nothing and can be captured in a
/// graph. Digests, counts and histograms equal the CPU's. The rest is the same from run to run on
/// one kind of GPU. The scanner must outlive its scans and their graphs. Failures throw `Error`.
class Scanner {
 public:
  explicit Scanner(int device = detail::current_device())
      : launcher_(detail::SetUp(device), device) {}

  /// `result` is in memory that the GPU can write.
  void scan_async(const Tensor& tensor, Summary* result, cudaStream_t stream,
                  Parts parts = Parts::kAll) {
    detail::ScanLaunch launch = into(result);
    const detail::Request request{tensor, parts};
    launcher_.scan(launch, {&request, 1}, stream);
  }

  /// Set-up: it allocates, and waits for a copy. The tensors may have any sizes and types.
  [[nodiscard]] TensorList prepare(std::span<const Tensor> tensors,
                                   Parts parts = Parts::kAll) const {
    std::vector<detail::Request> requests;
    for (const Tensor& tensor : tensors) requests.push_back({tensor, parts});
    return TensorList(launcher_.upload(requests));
  }

  /// `results` has room for `list.size()` summaries.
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
