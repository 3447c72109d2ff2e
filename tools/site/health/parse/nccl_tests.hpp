#pragma once

// Parses the tables that NVIDIA's nccl-tests print. The columns change with versions and options,
// so they are found by their headings.

#include "input.hpp"
#include "site/health/measurements.hpp"

namespace sdcwatch::health {

class NcclTestsParser {
 public:
  /// Fills `sweeps`, with one for each run in `text`. Throws `InputError` if there is no table, or
  /// the hosts are not named.
  explicit NcclTestsParser(std::string_view text) {
    for (std::string_view line : lines_of(text)) {
      // Removes the prefix that `mpirun --tag-output` or `srun --label` adds.
      if (const std::size_t colon = line.find(':');
          colon != std::string_view::npos &&
          (line.substr(0, colon).ends_with("<stdout>") || parse_number(line.substr(0, colon)))) {
        line = trimmed(line.substr(colon + 1));
      }
      line.starts_with('#') ? parse_comment(line.substr(1)) : parse_row(line);
    }
    std::erase_if(sweeps, [](const SweepResult& sweep) {
      return sweep.microseconds.empty() && sweep.error.empty();
    });
    if (sweeps.empty()) throw InputError("it holds no table of nccl-tests");
    if (std::ranges::any_of(sweeps, [](const SweepResult& sweep) { return sweep.nodes.empty(); }))
      throw InputError("it lacks the lines that say which rank is on which host");
  }

  std::vector<SweepResult> sweeps{SweepResult{}};

 private:
  void parse_comment(std::string_view line) {
    const StringViews words = split(line, " \t");
    if (words.empty()) return;
    const bool begins =
        words[0] == "nThread" || words[0] == "Rank" || contains(line, "Collective test starting");
    if (begins && !sweeps.back().microseconds.empty()) sweeps.emplace_back();
    SweepResult& sweep = sweeps.back();
    if (contains(line, "Collective test starting")) program_ = words.back();
    if (words[0] == "size" || words[0] == "bytes") headings_ = words;
    if (contains(line, "Out of bounds values") && contains(line, "FAILED") &&
        sweep.wrong_sizes.empty() && !sweep.microseconds.empty())
      sweep.wrong_sizes.insert(sweep.microseconds.rbegin()->first);
    const auto on = std::ranges::find(words, "on");
    if (words[0] != "Rank" || words.end() - on < 2) return;
    sweep.nodes.emplace(on[1]);
    ++sweep.ranks;
  }

  void parse_row(std::string_view line) {
    SweepResult& sweep = sweeps.back();
    if (contains(line, "Test NCCL failure") || contains(line, "Test CUDA failure") ||
        contains(line, "Test timeout")) {
      if (sweep.error.empty()) sweep.error = line.substr(0, 300);
      return;
    }
    const StringViews cells = split(line, " \t");
    const std::optional<double> bytes = cells.empty() ? std::nullopt : parse_number(cells[0]);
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
      const std::optional<double> value = parse_number(cell);
      if ((heading == "time" || heading == "cputime") && value)
        time = std::min(time.value_or(*value), *value);
      if ((heading != "#wrong" && heading != "error") || cell == "N/A") continue;
      is_checked = true;
      // The column `error` is the largest difference, which rounding also causes. For such tables,
      // the closing line "Out of bounds values" decides.
      if (heading == "#wrong" && value > 0) sweep.wrong_sizes.insert(size);
    }
    if (!time) return;
    const std::string kind = fmt::format("{} {}", program_, cells[2]);
    // Only the first dtype is timed.
    if (!sweep.microseconds.empty() && sweep.kind != kind) return;
    sweep.kind = kind;
    sweep.is_checked = sweep.is_checked && is_checked;
    double& best = sweep.microseconds.try_emplace(size, *time).first->second;
    best = std::min(best, *time);
  }

  StringViews headings_;
  std::string program_;
};

}  // namespace sdcwatch::health
