#pragma once

// The scan of a tensor in host memory: one pass that yields its digest, moments, sketch and
// histogram. cuda/scanner.cuh does the same on a GPU, and docs/cpp.md has the definitions.

#include <sdcwatch/scan/detail/host_scan.hpp>
#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch {

struct ScanOptions {
  Parts parts = Parts::kAll;
  /// How many threads to use, or 0 for one per core. The result has the same bits for any number.
  unsigned threads = 1;
};

/// Summarises a tensor in host memory, in one pass. A tensor of integers gets only a digest.
[[nodiscard]] inline Summary scan(const Tensor& tensor, const ScanOptions& options = {}) {
  return Summary(detail::scan_on_host(tensor, options.parts, options.threads));
}

}  // namespace sdcwatch
