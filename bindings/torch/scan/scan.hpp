#pragma once

// `sdcwatch.scan` and the torch op, for tensors of any layout.

#include <ATen/Parallel.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/scan/detail/host_scan.hpp>

#include "../core/gpu.hpp"
#include "../core/tensors.hpp"
#include "unpack.hpp"

namespace sdcwatch::pytorch {

/// Shares the pieces of all the tensors among torch's own threads.
inline void scan_on_cpu(std::span<const detail::Request> requests, Summary* results) {
  std::vector<std::pair<std::size_t, Tensor>> pieces;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const Tensor& tensor = requests[i].tensor;
    const std::uint64_t most = detail::piece_count(tensor.dtype);
    for (std::uint64_t first = 0; first == 0 || first < tensor.count; first += most)
      pieces.emplace_back(i, tensor.shard(first, std::min(most, tensor.count - first)));
    bytes += tensor.size_bytes();
  }
  std::vector<Summary> done(pieces.size());
  std::atomic<std::size_t> next = 0;
  const std::int64_t threads = bytes < (1 << 20) || pieces.size() < 2 ? 1 : at::get_num_threads();
  at::parallel_for(0, threads, 1, [&](std::int64_t /*begin*/, std::int64_t /*end*/) {
    for (std::size_t i = next++; i < pieces.size(); i = next++)
      done[i] = Summary(detail::scan_on_host(pieces[i].second, requests[pieces[i].first].parts));
  });
  const detail::DefaultFloatModes modes;
  std::fill_n(results, requests.size(), Summary());
  for (std::size_t i = 0; i < pieces.size(); ++i) results[pieces[i].first].merge(done[i]);
}

/// The summary of the dense tensor, without making that: zeros add nothing to any sum.
inline Summary scan_sparse(const at::Tensor& sparse, Parts parts) {
  const at::Tensor entries = sparse.cpu().to_sparse().coalesce();
  const at::Tensor values = entries._values().resolve_conj().resolve_neg().contiguous();
  const at::Tensor indices = entries._indices();
  const auto index = indices.accessor<std::int64_t, 2>();
  const Tensor stored = view_of(values);
  detail::ScanResult result{detail::parts_for(stored.dtype, parts), {}, {}};
  for (std::int64_t entry = 0; entry < values.size(0); ++entry) {
    const std::uint64_t size = stored.count / static_cast<std::uint64_t>(values.size(0));
    std::int64_t place = 0;
    for (std::int64_t d = 0; d < entries.sparse_dim(); ++d)
      place = place * entries.size(d) + index[d][entry];
    Tensor block = stored.shard(static_cast<std::uint64_t>(entry) * size, size);
    block.offset = static_cast<std::uint64_t>(place) * size;
    result.merge(detail::scan_on_host(block, parts));
  }
  result.totals.count = static_cast<std::uint64_t>(sparse.numel()) * (sparse.is_complex() ? 2 : 1);
  if (detail::has(result.parts, Parts::kMoments))
    result.totals.zero_count += result.totals.count - stored.count;
  return Summary(result);
}

/// Room for summaries on a device.
inline at::Tensor new_summaries(std::size_t count, c10::Device device) {
  return at::empty({static_cast<std::int64_t>(count), sizeof(Summary)},
                   at::TensorOptions(device).dtype(at::kByte));
}

inline Summary* summaries_in(const at::Tensor& bytes) {
  return static_cast<Summary*>(bytes.mutable_data_ptr());
}

/// Rounding depends on the order, and the watcher's scans take that of memory.
enum class Order { kLogical, kMemory };

/// Takes tensors of one device, and leaves their summaries there, in the order of its current
/// stream. Only a sparse tensor makes it wait.
inline at::Tensor scan_tensors(at::TensorList tensors, Parts parts, Order order = Order::kLogical) {
  TORCH_CHECK_VALUE(!tensors.empty(), "sdcwatch::scan needs at least one tensor");
  const c10::Device device = tensors[0].device();
  const c10::AutoGradMode no_grad(false);
  at::Tensor results = new_summaries(tensors.size(), device);
  std::vector<at::Tensor> in_order;
  std::vector<detail::Request> requests;
  std::vector<std::int64_t> sparse;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.device() == device,
                      "sdcwatch::scan takes tensors of one device, but got ", device, " and ",
                      tensor.device());
    if (tensor.is_sparse() || at::sparse_csr::is_sparse_compressed(tensor)) {
      sparse.push_back(static_cast<std::int64_t>(requests.size()));
      requests.emplace_back();
      continue;
    }
    TORCH_CHECK_TYPE(is_readable(tensor),
                     "sdcwatch.scan reads dense or sparse tensors whose elements are on the CPU or "
                     "a CUDA GPU, but got a ",
                     tensor.is_nested() ? "nested " : "", tensor.toString(), " on ", device,
                     " that has none to read");
    in_order.push_back(order == Order::kMemory ? without_holes(tensor)
                                               : tensor.resolve_conj().resolve_neg().contiguous());
    requests.push_back({view_of(in_order.back()), parts});
  }
  if (device.is_cuda()) {
    scan_on_gpu(device.index(), requests, summaries_in(results), current_stream(device));
  } else {
    scan_on_cpu(requests, summaries_in(results));
  }
  for (const std::int64_t i : sparse) {
    const at::Tensor row = new_summaries(1, at::kCPU);
    *summaries_in(row) = scan_sparse(tensors[static_cast<std::size_t>(i)], parts);
    results.narrow(0, i, 1).copy_(row);
  }
  return results;
}

using Unpacked = std::tuple<at::Tensor, at::Tensor>;

inline Unpacked unpack_all(const at::Tensor& summaries) {
  const std::int64_t count = summaries.size(0);
  at::Tensor reals = at::empty({count, kReals}, summaries.options().dtype(at::kDouble));
  at::Tensor counts = at::empty({count, kCounts}, summaries.options().dtype(at::kLong));
  auto* real = reals.mutable_data_ptr<double>();
  auto* counted = counts.mutable_data_ptr<std::int64_t>();
  if (summaries.is_cuda()) {
    unpack_on_gpu(summaries.get_device(), summaries_in(summaries),
                  static_cast<std::uint64_t>(count), real, counted,
                  current_stream(summaries.device()));
  } else {
    for (std::int64_t i = 0; i < count; ++i)
      unpack(summaries_in(summaries)[i], real + i * kReals, counted + i * kCounts);
  }
  return {std::move(reals), std::move(counts)};
}

/// The Python package adds the shapes that tracing needs.
inline void define_scan_op(torch::Library& library) {
  const auto many = [](at::TensorList tensors) {
    return unpack_all(scan_tensors(tensors, Parts::kAll));
  };
  const auto one = [many](const at::Tensor& tensor) {
    auto [reals, counts] = many(tensor);
    return Unpacked(reals.resize_({kReals}), counts.resize_({kCounts}));
  };
  constexpr auto kAnyBackend = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("scan(Tensor tensor) -> (Tensor reals, Tensor counts)");
  library.def("scan.list(Tensor[] tensors) -> (Tensor reals, Tensor counts)");
  library.impl("scan", kAnyBackend, one);
  library.impl("scan.list", kAnyBackend, many);
  for (const char* name : {"scan", "scan.list"})  // The results have no gradient.
    library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace sdcwatch::pytorch
