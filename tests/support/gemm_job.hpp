#pragma once

// A job of GEMMs in one thread, with a real monitor and verifier for each rank.

#include <sdcwatch/faults/faults.hpp>

#include "job.hpp"

namespace test {

/// d = a · b + beta · d, in rows. With `ragged`, the last rows are summed backwards.
inline void multiply(const sdcwatch::Gemm& gemm, const void* a, const void* b, void* d,
                     bool ragged = false) {
  const std::size_t depth = gemm.a.columns;
  const std::size_t columns = gemm.d.columns;
  for (std::size_t row = 0; row < gemm.d.rows; ++row) {
    Values sums(columns);
    for (std::size_t i = 0; i < depth; ++i) {
      const std::size_t k = ragged && row >= gemm.d.rows / 8 * 8 ? depth - 1 - i : i;
      const float left = static_cast<const float*>(a)[row * depth + k];
      for (std::size_t j = 0; j < columns; ++j)
        sums[j] += left * static_cast<const float*>(b)[k * columns + j];
    }
    float* out = static_cast<float*>(d) + row * columns;
    for (std::size_t j = 0; j < columns; ++j) out[j] = gemm.beta != 0 ? sums[j] + out[j] : sums[j];
  }
}

struct GemmJob {
  static constexpr std::size_t kRows = 19, kDepth = 32, kColumns = 24;
  static constexpr int kFaulty = 2;

  /// Where a kernel is running.
  struct Kernel {
    int rank;
    int step;
    int site;
    int run;  ///< 0 for the job's own.
  };

  int ranks = 4;
  int steps = 200;
  int sites = 6;
  double beta = 0;
  bool ragged = false;
  sdcwatch::Config config{};
  std::optional<sdcwatch::faults::Fault> fault{};  ///< Of rank `kFaulty`.
  int faulty_from = 0;
  std::function<void(Values&)> prepare{};  ///< Changes each factor.
  std::function<void(Kernel, std::span<float> result, Values& left)> after_kernel{};
  std::function<void(Ranks&, Kernel)> after_site{};
  std::function<bool(int step)> stops_after{};

  /// Gives the digest of all that the job has computed.
  std::uint64_t run(const std::filesystem::path& out) const {
    Ranks monitors(out, ranks, config);
    std::vector<std::unique_ptr<sdcwatch::Verifier>> verifiers(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      verifiers[rank] = std::make_unique<sdcwatch::Verifier>(monitors[rank]);
    sdcwatch::faults::Defect defect(fault.value_or(sdcwatch::faults::Fault{.rate = 0}));
    std::uint64_t digest = 0;
    Values a(kRows * kDepth), b(kDepth * kColumns), d(kRows * kColumns);
    const sdcwatch::Gemm gemm{.a = {a.data(), sdcwatch::Dtype::kFloat32, kRows, kDepth},
                              .b = {b.data(), sdcwatch::Dtype::kFloat32, kDepth, kColumns},
                              .d = {d.data(), sdcwatch::Dtype::kFloat32, kRows, kColumns},
                              .beta = beta,
                              .accumulation = sdcwatch::Accumulation::kFloat32};
    for (int step = 0; step < steps; ++step) {
      for (int i = 0; i < ranks * sites; ++i) {
        Kernel at{i / sites, step, i % sites, 0};
        fill(a, at, 0);
        fill(b, at, 1);
        fill(d, at, 2);
        verifiers[at.rank]->gemm(
            "multiply", gemm, [&](const void* left, const void* right, void* result) {
              multiply(gemm, left, right, result, ragged);
              if (at.rank == kFaulty && step >= faulty_from)
                defect.next(sdcwatch::faults::kFloat32, d.size(), kColumns).apply(result);
              if (after_kernel) after_kernel(at, {static_cast<float*>(result), d.size()}, a);
              ++at.run;
            });
        for (const Values* values : {&a, &b, &d})
          digest = splitmix(digest ^ sdcwatch::scan(*values).digest());
        if (after_site) after_site(monitors, at);
      }
      monitors.step();
      if (stops_after && stops_after(step)) break;
    }
    return digest;
  }

  [[nodiscard]] sdcwatch::Verdict verdict() const {
    const TempFolder folder;
    run(folder.path);
    return judge(folder.path);
  }

  void fill(Values& values, Kernel at, int operand) const {
    static const Values pool = normal_values(1 << 14, 1);
    const std::uint64_t seed =
        splitmix(splitmix(at.step) + 1000ULL * at.rank + 10ULL * at.site + operand);
    std::copy_n(&pool[seed % (pool.size() - values.size())], values.size(), values.begin());
    if (prepare) prepare(values);
  }
};

}  // namespace test
