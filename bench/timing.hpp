#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <vector>

namespace bench {

template <class Body>
double seconds(Body&& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// Keeps the compiler from dropping the work that made `value`.
template <class T>
void keep(const T& value) {
  asm volatile("" : : "r"(&value) : "memory");
}

inline int fail(const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

struct Comparison {
  double subject_seconds;
  double baseline_seconds;
  double speed_ratio;  ///< The median over pairs, which holds when the machine's speed drifts.
};

/// Runs the two in turn. Each returns the seconds that it took.
template <class Subject, class Baseline>
Comparison compare(int pairs, Subject&& subject, Baseline&& baseline) {
  std::vector<double> ours;
  std::vector<double> theirs;
  std::vector<double> ratios;
  subject();
  baseline();
  for (int pair = 0; pair < pairs; ++pair) {
    theirs.push_back(baseline());
    ours.push_back(subject());
    ratios.push_back(theirs.back() / ours.back());
  }
  return {median(ours), median(theirs), median(ratios)};
}

}  // namespace bench
