#pragma once

// Parses what NVIDIA's nccl-tests print, up to release 2.19.6. The columns change with versions and
// options, so they are found by their headings. Lines are known by their own words, whatever a
// launcher puts before them.

#include "common/failure_modes.hpp"
#include "input.hpp"
#include "site/health/measurements.hpp"

namespace sdcwatch::health {

/// Collects the lines of one run.
class NcclTestsRun {
 public:
  /// Whether a line with these words would open another run.
  [[nodiscard]] bool is_ended_by(const StringViews& words) const {
    if (is_opening(words)) return !is_empty();
    return is_closed_ && (is_rank_line(words) || after(words, "NCCL") == "failure" ||
                          after(words, "CUDA") == "failure");
  }

  static bool is_opening(const StringViews& words) {
    return has(words, "nThread") || after(words, "test") == "starting:";
  }

  void parse(std::string_view line, const StringViews& words) {
    for (const char* marker : {"Test NCCL failure", "Test CUDA failure", "Test timeout"}) {
      if (!contains(line, marker)) continue;
      if (sweep_.error.empty()) sweep_.error = line.substr(0, 300);
      return;
    }
    if (contains(line, " NCCL INFO ") || contains(line, " NCCL WARN ")) {
      is_on_one_node_ = is_on_one_node_ || contains(line, " nNodes 1 ");
      return parse_cells(without_debug_text(line));
    }
    const auto size = std::ranges::find_if(
        words, [](std::string_view word) { return word == "size" || word == "bytes"; });
    if (contains(line, "Collective test starting")) {
      program_ = words.back();
    } else if (is_rank_line(words)) {
      parse_rank(words);
    } else if (size != words.end() && has(words, "busbw")) {
      headings_.assign(size, words.end());
    } else if (contains(line, "Out of bounds values")) {
      is_closed_ = has(words, "OK") || has(words, "FAILED");
      has_failed_ = has_failed_ || has(words, "FAILED");
    } else {
      parse_cells(line);
    }
  }

  [[nodiscard]] bool is_empty() const {
    return ranks_.empty() && headings_.empty() && sweep_.error.empty();
  }

  /// The run's outcome. Its `flaw` is set unless the run is whole, and shows what it seems to show.
  [[nodiscard]] SweepResult finish() const {
    SweepResult sweep = sweep_;
    sweep.ranks = static_cast<int>(ranks_.size());
    // The program counts wrong values itself, so rows that disagree with its last line are garbled.
    const bool is_garbled =
        is_garbled_ || !row_.empty() || (is_closed_ && !has_failed_ && !sweep.wrong_sizes.empty());
    if (is_closed_ && !has_failed_) sweep.wrong_sizes.clear();
    if (has_failed_ && sweep.wrong_sizes.empty()) sweep.wrong_sizes.insert(last_size_);
    if (sweep.nodes.empty() || has_rank_twice_) {
      sweep.flaw = has_rank_twice_
                       ? "its processes ran apart, each with a rank 0; build nccl-tests with MPI=1"
                       : "it lacks the lines that say which rank is on which host";
    } else if (!sweep.error.empty() || !sweep.wrong_sizes.empty()) {
      return sweep;
    } else if (!is_closed_ || sweep.microseconds.empty()) {
      sweep.flaw = "it hung, or its output is cut short";
    } else if (is_garbled) {
      sweep.flaw = "a row of its table is garbled";
    } else if (ranks_.size() == groups_.size()) {
      sweep.flaw = "no rank had a partner, so no data was sent";
    } else if (sweep.nodes.size() > 1 &&
               (is_on_one_node_ || std::ranges::all_of(groups_, [](const auto& group) {
                  return group.second.size() == 1;
                }))) {
      sweep.flaw = "its traffic did not cross the network";
    }
    return sweep;
  }

 private:
  static bool has(const StringViews& words, std::string_view word) {
    return std::ranges::count(words, word) != 0;
  }

  static std::string_view after(const StringViews& words, std::string_view word) {
    const auto found = std::ranges::find(words, word);
    return words.end() - found > 1 ? found[1] : "";
  }

  static bool is_rank_line(const StringViews& words) {
    return has(words, "Rank") && has(words, "device") && !after(words, "on").empty();
  }
  static bool is_count(std::string_view cell) {
    return parse_number(cell) && cell.find_first_not_of("0123456789") == std::string::npos;
  }
  static bool is_measurement(std::string_view cell) { return cell == "N/A" || parse_number(cell); }

  void parse_rank(const StringViews& words) {
    has_rank_twice_ = !ranks_.emplace(after(words, "Rank")).second || has_rank_twice_;
    sweep_.nodes.emplace(after(words, "on"));
    groups_[std::string(after(words, "Group"))].emplace(after(words, "on"));
  }

  /// A row is printed in pieces, and NCCL's `HOST:PID:THREAD [GPU] NCCL INFO` may land right behind
  /// any of them. Returns what stands before that.
  [[nodiscard]] std::string_view without_debug_text(std::string_view line) const {
    line = line.substr(0, line.find(" NCCL "));
    line = line.substr(0, line.rfind(" ["));
    std::size_t host = line.rfind(' ') + 1;
    const std::string_view name = line.substr(host, line.find(':', host) - host);
    std::size_t longest = 0;
    for (const std::string& node : sweep_.nodes)
      longest = name.ends_with(node) ? std::max(longest, node.size()) : longest;
    if (longest != 0) host += name.size() - longest;
    return line.substr(0, host);
  }

  /// Starts a row, or continues one that is unfinished.
  void parse_cells(std::string_view line) {
    const StringViews words = split(line, " \t:");
    auto first = words.begin();
    while (words.end() - first >= 3 &&
           !(is_count(first[0]) && is_count(first[1]) && is_type(first[2])))
      ++first;
    if (headings_.empty()) return;
    if (words.end() - first >= 3) {
      is_garbled_ = is_garbled_ || !row_.empty();
      row_.assign(first, words.end());
    } else if (!row_.empty()) {
      // Whatever ends in a colon is a launcher's label.
      const StringViews cells =
          split(line.substr(line.find(':') < line.find('.') ? line.find(':') + 1 : 0), " \t:");
      if (cells.size() < 4 || !std::all_of(cells.begin(), cells.begin() + 4, is_measurement))
        return;
      row_.insert(row_.end(), cells.begin(), cells.end());
    } else {
      return;
    }
    finish_row();
  }

  static bool is_type(std::string_view word) {
    return word == "half" || word == "double" || word == "char" || word.starts_with("float") ||
           word.starts_with("bfloat") || word.starts_with("int") || word.starts_with("uint") ||
           word.starts_with("f8");
  }

  /// Takes `row_` into the sweep, if it has all of its cells.
  void finish_row() {
    const bool has_stamp = headings_.back() == "timestamp";
    const std::size_t columns = headings_.size() - (has_stamp ? 1 : 0);
    // Releases without the column `#wrong` leave an unused reduction or root blank, so cells count
    // from the right.
    if (row_.size() + (std::ranges::count(headings_, "#wrong") == 0 ? 2 : 0) < columns) return;
    const Strings cells = std::exchange(row_, {});
    const std::size_t blanks = columns - std::min(columns, cells.size());
    std::optional<double> time;
    bool is_sound = has_stamp || cells.size() <= columns;
    bool is_checked = false;
    bool is_wrong = false;
    for (std::size_t i = blanks; i < columns; ++i) {
      const std::string& heading = headings_[i];
      const std::string& cell = cells[i - blanks];
      const double value = parse_number(cell).value_or(0);
      const bool is_time = heading == "time" || heading == "cputime";
      if (is_time) time = std::min(time.value_or(value), value);
      // The column `error` is the largest difference, which rounding also causes. For such tables,
      // the closing line "Out of bounds values" decides.
      is_checked =
          is_checked || (cli::is_among(heading, {"#wrong", "error", "res"}) && cell != "N/A");
      is_wrong = is_wrong || (heading == "#wrong" && value > 0);
      if (is_time || heading == "#wrong") is_sound = is_sound && is_measurement(cell);
      if (heading == "#wrong")
        is_sound = is_sound && (cell == "N/A" || is_count(cell) || contains(cell, "e+"));
    }
    is_garbled_ = is_garbled_ || !is_sound;
    const auto size = static_cast<std::uint64_t>(parse_number(cells[0]).value_or(0));
    if (!is_sound || !time || size == 0) return;
    last_size_ = size;
    if (is_wrong) sweep_.wrong_sizes.insert(size);
    const std::string kind = fmt::format("{} {}", program_, cells[2]);
    if (!sweep_.microseconds.empty() && sweep_.kind != kind)
      return;  // Only the first dtype is timed.
    sweep_.kind = kind;
    sweep_.is_checked = sweep_.is_checked && is_checked;
    double& best = sweep_.microseconds.try_emplace(size, *time).first->second;
    best = std::min(best, *time);
  }

  SweepResult sweep_;
  std::string program_;
  Strings headings_;
  Strings row_;  ///< The cells so far of a row that other output has interrupted.
  std::set<std::string> ranks_;
  std::map<std::string, std::set<std::string>> groups_;  ///< The hosts of each communicator.
  std::uint64_t last_size_ = 0;
  bool is_closed_ = false;  ///< The line "Out of bounds values" was there.
  bool has_failed_ = false;
  bool is_garbled_ = false;
  bool has_rank_twice_ = false;
  bool is_on_one_node_ = false;  ///< NCCL says so, as it does of hosts that NVLink joins.
};

/// Returns a sweep for each run in `text`. Throws `InputError` if there is none.
inline std::vector<SweepResult> parse_nccl_tests(std::string_view text) {
  std::vector<NcclTestsRun> runs(1);
  // pdsh and srun mix the lines of runs that are side by side, and label each. A label that has
  // opened no run is another rank of the latest one.
  std::map<std::string_view, std::size_t> run_of_label;
  for (const std::string_view line : lines_of(text)) {
    const StringViews words = split(line, " \t");
    const bool has_label = words[0].ends_with(':') || words[0].ends_with(']');
    const std::string_view label = has_label ? words[0] : "";
    const auto known = run_of_label.find(label);
    std::size_t run = known != run_of_label.end() ? known->second : runs.size() - 1;
    const bool opens = NcclTestsRun::is_opening(words);
    if (runs[run].is_ended_by(words) || (opens && has_label && known == run_of_label.end())) {
      run = runs.size();
      runs.emplace_back();
    }
    if (has_label && (opens || known != run_of_label.end())) run_of_label[label] = run;
    runs[run].parse(line, words);
  }
  std::vector<SweepResult> sweeps;
  for (const NcclTestsRun& run : runs) {
    if (!run.is_empty()) sweeps.push_back(run.finish());
  }
  if (sweeps.empty()) throw InputError("it holds no table of nccl-tests");
  return sweeps;
}

}  // namespace sdcwatch::health
