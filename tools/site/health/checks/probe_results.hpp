#pragma once

// Judges the measurements of `sdcwatch-probe node`: memory, known answers, GEMMs, and copies
// between GPUs. The probe only measures, and all limits and comparisons are here.

#include <fmt/ranges.h>

#include "site/health/measurements.hpp"
#include "site/health/sources/probe.hpp"

namespace sdcwatch::health {

/// Runs all of these checks on construction, and leaves the outcome in `results`.
class ProbeChecks {
 public:
  /// `samples` say which GPUs and NVLinks the probe should have found. They are empty without NVML.
  ProbeChecks(const ProbeOutput& output, const std::vector<GpuSample>& samples) : output_(output) {
    for (const Json& device : output.of("device")) {
      gpus.push_back(text_at(device, {"gpu"}));
      models_[gpus.back()] =
          fmt::format("{} {}", text_at(device, {"model"}), number(device, "sms"));
    }
    for (const GpuSample& sample : samples) {
      for (const std::string& peer : sample.nvlink_peers) nvlinks_.insert({sample.uuid, peer});
      if (gpus.empty() || !sample.lost.empty() || models_.contains(sample.uuid)) continue;
      const bool is_split = sample[Metric::kMigOn] == 1;
      results.push_back(skipped("cuda",
                                is_split
                                    ? "MIG is on, so CUDA cannot test this GPU as a whole"
                                    : "CUDA does not show this GPU; is CUDA_VISIBLE_DEVICES set?",
                                is_split, sample.uuid));
    }
    if (gpus.empty()) {
      for (const char* check : {"memory", "arithmetic", "tensor_cores", "gemm", "peers"})
        results.push_back(skipped(check, "the probe found no GPU: " + output.failure));
      return;
    }
    for (const std::string& gpu : gpus) {
      if (const Json* line = result_line("memory", gpu)) check_memory(gpu, *line);
      for (const char* check : {"arithmetic", "tensor_cores"}) {
        if (const Json* line = result_line(check, gpu)) check_sms(check, gpu, *line);
      }
    }
    check_gemms();
    check_peers();
  }

  Strings gpus;  ///< The UUIDs of the GPUs that the probe found.
  Results results;

 private:
  using GpuPair = std::pair<std::string, std::string>;  ///< The source and the target of a copy.

  static double number(const Json& line, const char* key) {
    return number_at(line, {key}).value_or(0);
  }

  void skip_unfinished(const char* check, const std::string& gpu = {}) {
    const std::string why = output_.failure.empty() ? "an earlier test failed" : output_.failure;
    results.push_back(skipped(check, "the probe did not finish: " + why, false, gpu));
  }

  void add_proof(const char* check, const std::string& gpu, const std::string& site,
                 const std::string& detail) {
    results.push_back({check, Status::kFailed, detail, gpu, site, true});
  }

  /// Whether a test that the timeout interrupted has hung, and was not merely slow: most GPUs
  /// finished it in under a third of the time that this GPU had. `begun` is the line that started
  /// it.
  [[nodiscard]] bool has_hung(const char* check, const Json& begun) const {
    constexpr double kMinMs = 1000;
    const double allowed_ms = output_.timed_out_after_ms - number(begun, "ms");
    std::map<std::string, double> began;
    std::size_t quick = 0;
    for (const Json& line : output_.of(check)) {
      double& start = began[text_at(line, {"gpu"})];
      if (line.contains("begun")) start = number(line, "ms");
      if (line.contains("begun") || line.contains("unable") || line.contains("error")) continue;
      quick += 3 * (number(line, "ms") - start) + kMinMs < allowed_ms ? 1 : 0;
    }
    return 2 * quick > gpus.size();
  }

  /// The probe's line with the test's measurements. If there is none, this records a skip or a
  /// failure, and returns null.
  const Json* result_line(const char* check, const std::string& gpu) {
    const Json* last = nullptr;
    for (const Json& line : output_.lines) {
      if (text_at(line, {"test"}) == check && text_at(line, {"gpu"}) == gpu) last = &line;
    }
    const bool is_unfinished = last != nullptr && last->contains("begun");
    if (last == nullptr || (is_unfinished && !has_hung(check, *last))) {
      skip_unfinished(check, gpu);
    } else if (is_unfinished) {
      results.push_back({check, Status::kFailed, "the GPU hung, while the others finished", gpu});
    } else if (last->contains("unable")) {
      results.push_back(skipped(check, text_at(*last, {"unable"}), false, gpu));
    } else if (last->contains("error")) {
      results.push_back({check, Status::kFailed, text_at(*last, {"error"}), gpu});
    } else {
      return last;
    }
    return nullptr;
  }

  void check_memory(const std::string& gpu, const Json& line) {
    if (number(line, "wrong") == 0)
      return results.push_back({"memory", Status::kPassed,
                                fmt::format("{:.0f} MiB", number(line, "bytes") / 0x1p20), gpu});
    add_proof("memory", gpu, fmt::format("byte {:.0f}", number(line, "first")),
              fmt::format("{:.0f} words came back wrong, in the bits {}", number(line, "wrong"),
                          text_at(line, {"bits"})));
  }

  /// Reports the SMs that gave wrong answers. A pass needs the test to have run on every SM.
  void check_sms(const char* check, const std::string& gpu, const Json& line) {
    constexpr std::size_t kMaxNamed = 4;
    const Json& wrong = at(line, {"wrong"});
    const auto more =
        wrong.size() > kMaxNamed ? fmt::format("; {} units failed", wrong.size()) : "";
    for (std::size_t i = 0; i < std::min(wrong.size(), kMaxNamed); ++i) {
      const Json& sm = wrong.at(i);
      add_proof(check, gpu, fmt::format("SM {:.0f}", number(sm, "sm")),
                fmt::format("{:.0f} wrong answers in {}{}", number(sm, "answers"),
                            text_at(sm, {"unit"}), more));
    }
    if (!wrong.empty()) return;
    const std::string coverage = fmt::format("the test ran on {:.0f} of {:.0f} SMs",
                                             number(line, "reached"), number(line, "sms"));
    results.push_back(
        {check, number(line, "reached") < number(line, "sms") ? Status::kSkipped : Status::kPassed,
         coverage, gpu});
  }

  /// Compares each GPU's products between runs, and then between GPUs of one model, on which cuBLAS
  /// gives the same bits. A GPU that disagrees with the majority has failed.
  void check_gemms() {
    std::map<std::string, std::map<std::string, Strings>> by_model;
    for (const std::string& gpu : gpus) {
      const Json* line = result_line("gemm", gpu);
      if (line == nullptr) continue;
      if (number(*line, "differing") == 0) {
        by_model[models_[gpu]][text_at(*line, {"digest"})].push_back(gpu);
      } else {
        add_proof("gemm", gpu, "",
                  fmt::format("{:.0f} words differ between runs of one product",
                              number(*line, "differing")));
      }
    }
    for (const auto& [model, by_digest] : by_model) {
      std::size_t all = 0;
      std::size_t majority = 0;
      for (const auto& [digest, agreeing] : by_digest) {
        all += agreeing.size();
        majority = std::max(majority, agreeing.size());
      }
      if (2 * majority <= all) {
        add_proof("gemm", "", "",
                  fmt::format("{} GPUs of one model give {} results, and none has a majority", all,
                              by_digest.size()));
        continue;
      }
      for (const auto& [digest, agreeing] : by_digest) {
        for (const std::string& gpu : agreeing) {
          if (agreeing.size() < majority) {
            add_proof("gemm", gpu, "",
                      fmt::format("the products differ from those of {} GPUs of the same model",
                                  majority));
          } else {
            results.push_back({"gemm", Status::kPassed,
                               majority > 1 ? "" : "the runs agree; no other GPU has this model",
                               gpu});
          }
        }
      }
    }
  }

  /// Checks that each copy between two GPUs arrived intact, and over NVLink where there should be
  /// one.
  void check_peers() {
    constexpr double kMinTimedBytes = 16 << 20;
    const std::vector<Json> lines = output_.of("peers");
    if (gpus.size() == 1) return results.push_back(skipped("peers", "there is one GPU", true));
    if (lines.size() < gpus.size() * (gpus.size() - 1)) return skip_unfinished("peers");
    const auto is_unable = [](const Json& line) { return line.contains("unable"); };
    const auto unable = std::ranges::find_if(lines, is_unable);
    const bool all_ran = unable == lines.end();
    if (!all_ran) results.push_back(skipped("peers", text_at(*unable, {"unable"})));
    std::set<GpuPair> wrong;
    std::set<GpuPair> unlinked;
    std::set<GpuPair> without_nvlink;
    std::map<GpuPair, double> speeds;
    std::map<std::string, std::size_t> links;
    for (const Json& line : lines) {
      const GpuPair pair{text_at(line, {"gpu"}), text_at(line, {"to"})};
      links[pair.first] += nvlinks_.contains(pair) ? 1 : 0;
      if (!nvlinks_.contains(pair)) without_nvlink.insert(pair);
      if (is_unable(line)) continue;
      if (number(line, "wrong") != 0) wrong.insert(pair);
      if (line.contains("error") || (nvlinks_.contains(pair) && number(line, "is_direct") == 0))
        unlinked.insert(pair);
      if (nvlinks_.contains(pair) && number(line, "bytes") >= kMinTimedBytes)
        speeds[pair] = number(line, "gb_per_s");
    }
    // If most GPUs reach all others, or all but one, the board is a full mesh, and a pair without
    // NVLink is a fault.
    const auto is_meshed = [&](const auto& entry) {
      return entry.second + 2 >= gpus.size() && entry.second > 1;
    };
    if (2 * std::ranges::count_if(links, is_meshed) > std::ssize(gpus))
      unlinked.merge(without_nvlink);
    blame("peers", Status::kFailed, wrong, "copies arrived wrong", true);
    blame("peers", Status::kFailed, unlinked, "there is no path over NVLink", false);
    if (all_ran && wrong.empty() && unlinked.empty())
      results.push_back(
          {"peers", Status::kPassed, fmt::format("{} paths between GPUs", lines.size())});
    check_speeds(speeds);
  }

  /// Flags the NVLink paths that are much slower than the median.
  void check_speeds(const std::map<GpuPair, double>& speeds) {
    constexpr double kMinShare = 0.7;
    if (speeds.size() < 3)
      return results.push_back(skipped(
          "peer_speed", "the check needs three GPUs on NVLink, and copies of 16 MiB", true));
    std::vector<double> sorted;
    sorted.reserve(speeds.size());
    for (const auto& [pair, speed] : speeds) sorted.push_back(speed);
    std::ranges::sort(sorted);
    const double median = sorted[sorted.size() / 2];
    std::set<GpuPair> slow;
    std::map<std::string, int> slow_paths;
    for (const auto& [pair, speed] : speeds) {
      if (speed >= kMinShare * median) continue;
      slow.insert(pair);
      ++slow_paths[pair.first];
    }
    // On some boards every GPU has fewer links to some of its peers.
    const bool is_by_design =
        slow_paths.size() == gpus.size() && std::ranges::all_of(slow_paths, [&](const auto& entry) {
          return entry.second == slow_paths.begin()->second;
        });
    const std::string text =
        fmt::format("the slowest copy ran at {:.0f} GB/s, and most at {:.0f}", sorted[0], median);
    if (slow.empty() || is_by_design)
      return results.push_back({"peer_speed", Status::kPassed, text});
    blame("peer_speed", Status::kDegraded, slow, text, false);
  }

  /// Reports a fault on `pairs`. It is charged to a GPU if exactly one is in every pair, and
  /// otherwise to the node.
  void blame(const char* check, Status status, const std::set<GpuPair>& pairs,
             const std::string& what, bool is_proof) {
    if (pairs.empty()) return;
    Strings common = gpus;
    for (const GpuPair& pair : pairs)
      std::erase_if(
          common, [&](const std::string& gpu) { return gpu != pair.first && gpu != pair.second; });
    results.push_back(
        {check, status, fmt::format("{}, on {} paths between GPUs", what, pairs.size()),
         common.size() == 1 ? common[0] : "",
         common.size() == 1 ? ""
                            : fmt::format("{} to {}", pairs.begin()->first, pairs.begin()->second),
         is_proof});
  }

  const ProbeOutput& output_;
  std::map<std::string, std::string> models_;
  std::set<GpuPair> nvlinks_;
};

}  // namespace sdcwatch::health
