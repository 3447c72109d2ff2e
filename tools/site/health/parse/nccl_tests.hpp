#pragma once

// The table that NVIDIA's nccl-tests print. Its columns change with versions and options, so they
// are found by their headings.

#include "input.hpp"
#include "site/health/sweep.hpp"

namespace sdcwatch::health {

class NcclTests {
 public:
  explicit NcclTests(std::string_view text) {
    for (std::string_view line : lines_of(text)) {
      // mpirun --tag-output and srun --label put a mark in front.
      if (const std::size_t colon = line.find(':');
          colon != std::string_view::npos &&
          (line.substr(0, colon).ends_with("<stdout>") || number_in(line.substr(0, colon)))) {
        line = trimmed(line.substr(colon + 1));
      }
      line.starts_with('#') ? take_comment(line.substr(1)) : take_row(line);
    }
    std::erase_if(sweeps, [](const Sweep& sweep) {
      return sweep.microseconds.empty() && sweep.error.empty();
    });
    if (sweeps.empty()) throw InputError("it holds no table of nccl-tests");
    if (std::ranges::any_of(sweeps, [](const Sweep& sweep) { return sweep.nodes.empty(); }))
      throw InputError("it lacks the lines that say which rank is on which host");
  }

  std::vector<Sweep> sweeps{Sweep{}};

 private:
  void take_comment(std::string_view line) {
    const Pieces words = split(line, " \t");
    if (words.empty()) return;
    const bool begins =
        words[0] == "nThread" || words[0] == "Rank" || has(line, "Collective test starting");
    if (begins && !sweeps.back().microseconds.empty()) sweeps.emplace_back();
    Sweep& sweep = sweeps.back();
    if (has(line, "Collective test starting")) program_ = words.back();
    if (words[0] == "size" || words[0] == "bytes") headings_ = words;
    if (has(line, "Out of bounds values") && has(line, "FAILED") && sweep.wrong_sizes.empty() &&
        !sweep.microseconds.empty())
      sweep.wrong_sizes.insert(sweep.microseconds.rbegin()->first);
    const auto on = std::ranges::find(words, "on");
    if (words[0] != "Rank" || words.end() - on < 2) return;
    sweep.nodes.emplace(on[1]);
    ++sweep.ranks;
  }

  void take_row(std::string_view line) {
    Sweep& sweep = sweeps.back();
    if (has(line, "Test NCCL failure") || has(line, "Test CUDA failure") ||
        has(line, "Test timeout")) {
      if (sweep.error.empty()) sweep.error = line.substr(0, 300);
      return;
    }
    const Pieces cells = split(line, " \t");
    const std::optional<double> bytes = cells.empty() ? std::nullopt : number_in(cells[0]);
    // Older releases leave the cell of an unused reduction blank, so cells count from the right.
    if (!bytes || *bytes == 0 || cells.size() < 6 || cells.size() + 2 < headings_.size()) return;
    const auto size = static_cast<std::uint64_t>(*bytes);
    const bool has_stamp = !headings_.empty() && headings_.back() == "timestamp";
    const std::size_t columns =
        has_stamp ? std::min(cells.size(), headings_.size()) : headings_.size();
    if (cells.size() > headings_.size() && !has_stamp) return;
    const std::size_t blanks = has_stamp ? 0 : headings_.size() - cells.size();
    std::optional<double> time;
    bool is_checked = false;
    for (std::size_t i = blanks; i < columns; ++i) {
      const std::string_view heading = headings_[i];
      const std::string_view cell = cells[i - blanks];
      const std::optional<double> value = number_in(cell);
      if ((heading == "time" || heading == "cputime") && value)
        time = std::min(time.value_or(*value), *value);
      if ((heading != "#wrong" && heading != "error") || cell == "N/A") continue;
      is_checked = true;
      // An `error` is the largest difference, which rounding makes too. The last line judges it.
      if (heading == "#wrong" && value > 0) sweep.wrong_sizes.insert(size);
    }
    if (!time) return;
    const std::string kind = fmt::format("{} {}", program_, cells[2]);
    if (!sweep.microseconds.empty() && sweep.kind != kind) return;  // Only its first type is timed.
    sweep.kind = kind;
    sweep.is_checked = sweep.is_checked && is_checked;
    double& best = sweep.microseconds.try_emplace(size, *time).first->second;
    best = std::min(best, *time);
  }

  Pieces headings_;
  std::string program_;
};

}  // namespace sdcwatch::health
