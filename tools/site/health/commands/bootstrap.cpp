// `sdcwatch health bootstrap`: tests an idle node's GPUs, before it takes work and after a repair.
// It runs the probe, and samples NVML while the probe loads the GPUs.

#include <future>

#include "commands.hpp"
#include "common/terminal.hpp"
#include "site/health/checks/gpu_state.hpp"
#include "site/health/checks/probe_results.hpp"
#include "site/health/sources/nvml.hpp"

namespace sdcwatch::health {
namespace {

using Peaks = std::map<std::string, std::map<Metric, double>>;  ///< By UUID.

/// Updates `peaks` with each GPU's PCIe generation, width and utilisation, and returns `gpus` with
/// those metrics at their peaks. An idle GPU may lower its link to save power, so the link is
/// judged by its best under the probe's load.
std::vector<GpuSample> at_peaks(std::vector<GpuSample> gpus, Peaks& peaks) {
  for (GpuSample& gpu : gpus) {
    std::map<Metric, double>& own = peaks[gpu.uuid];
    for (const Metric metric :
         {Metric::kPcieGeneration, Metric::kPcieWidth, Metric::kUtilisation}) {
      if (const auto value = gpu[metric]) own[metric] = std::max(own[metric], *value);
    }
    for (const auto& [metric, peak] : own) gpu.values[metric] = peak;
  }
  return gpus;
}

/// Runs `sdcwatch replay` on one GPU. Most defective GPUs pass synthetic tests, so each also
/// repeats captured steps that once exposed a defect.
Result replay_captures(const Options& options, const std::string& gpu) {
  Strings words{"/proc/self/exe", "replay", "--json", "--device=" + gpu};
  if (!options.factory.empty()) words.push_back("--factory=" + options.factory);
  for (const std::string& reference : options.references)
    words.push_back("--reference=" + reference);
  words.insert(words.end(), {"--", options.captures});
  const cli::CommandResult ended =
      cli::execute({words, {}, options.timeout_seconds.value_or(86400)});
  if (!ended.out.starts_with('{')) return skipped("captures", ended.failure, false, gpu);
  const Json printed = parse_json(ended.out);
  for (const Json& result : printed.at("results")) {
    const std::string verdict = text_at(result, {"verdict"});
    if (verdict != text_at(printed, {"verdict"})) continue;
    if (verdict == "not_comparable")
      return skipped("captures", text_at(result, {"detail"}), false, gpu);
    if (verdict == "hardware")
      return {"captures",
              Status::kFailed,
              text_at(result, {"detail"}),
              gpu,
              text_at(result, {"capture"}),
              true};
  }
  return {"captures", Status::kPassed,
          fmt::format("{} captures were replayed", printed.at("results").size()), gpu};
}

/// The first GPU that has a process on it, or "" if NVML shows none.
std::string gpu_in_use() {
  try {
    for (const GpuSample& gpu : Nvml().sample()) {
      if (!gpu.processes.empty()) return gpu.uuid;
    }
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the checks of state report it.
  }
  return {};
}

/// Whether the GPU that `--require` names was tested. The others passing says nothing of a card
/// that has dropped out.
Result check_required(const std::string& gpu, const Strings& tested,
                      const std::vector<GpuSample>& samples) {
  if (std::ranges::count(tested, gpu) != 0)
    return {"gpu_count", Status::kPassed, "the required GPU is there", gpu};
  const bool is_missing = (!tested.empty() || !samples.empty()) &&
                          std::ranges::count(samples, gpu, &GpuSample::uuid) == 0;
  if (!is_missing) return skipped("gpu_count", "the required GPU was not tested", false, gpu);
  return {"gpu_count", Status::kFailed,
          fmt::format("{} is missing; if it was replaced, retire it", gpu)};
}

}  // namespace

void bootstrap(const Options& options, Report& report) {
  constexpr double kQuickSeconds = 25;
  const cli::Progress progress("testing the GPUs");
  report.level = options.level;
  // The probe takes all GPUs and nearly all of their memory, which would slow or end another's job.
  if (const std::string gpu = gpu_in_use();
      !gpu.empty() && std::ranges::count(options.ignored, "idle") == 0)
    return report.results.push_back(
        skipped("idle", "a process is using this GPU, so nothing was tested", false, gpu));
  const bool is_quick = options.level == "quick";
  Strings command{find_probe(options.probe), "node", options.level,
                  std::to_string(options.mib.value_or(0))};
  command.insert(command.end(), options.ignored.begin(), options.ignored.end());
  auto probing = std::async(std::launch::async, [&] {
    return ProbeOutput(command, options.timeout_seconds.value_or(is_quick ? kQuickSeconds : 1800));
  });

  std::vector<GpuSample> samples;
  try {
    Nvml nvml;
    Peaks peaks;
    while (probing.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready)
      at_peaks(nvml.sample(), peaks);
    samples = at_peaks(nvml.sample(true), peaks);  // After the load, which may provoke errors.
    append(report.results,
           GpuStateChecks(samples, {options.gpus, options.nvlinks}, nullptr).results);
  } catch (const InputError& error) {
    report.results.push_back(skipped("nvml", error.what()));
  }
  const ProbeOutput output = probing.get();
  const ProbeChecks active(output, samples);
  append(report.results, active.results);
  report.gpus = active.gpus;
  if (!options.required_gpu.empty())
    report.results.push_back(check_required(options.required_gpu, active.gpus, samples));
  for (const Json& device : output.of("device"))
    report.models[text_at(device, {"gpu"})] = text_at(device, {"model"});
  if (options.captures.empty() || report.gpus.empty()) {
    report.results.push_back(skipped(
        "captures",
        options.captures.empty() ? "--captures names no folder" : "there is no GPU to replay on",
        options.captures.empty()));
    return;
  }
  for (const std::string& gpu : report.gpus)
    report.results.push_back(replay_captures(options, gpu));
}

}  // namespace sdcwatch::health
