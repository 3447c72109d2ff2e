#pragma once

#include <sdcwatch/scan/detail/host_scan.hpp>
#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch {

struct ScanOptions {
  Parts parts = Parts::kAll;
  /// 0 means one per core. The result is the same, bit for bit, for any number.
  unsigned threads = 1;
};

/// Summarises a tensor in host memory, in one pass. Integers get a digest alone.
[[nodiscard]] inline Summary scan(const Tensor& tensor, const ScanOptions& options = {}) {
  return Summary(detail::scan_on_host(tensor, options.parts, options.threads));
}

}  // namespace sdcwatch
