#pragma once

#include <sdcwatch/detail/fmt.hpp>

#include "text.hpp"

namespace sdcwatch::cli {

/// Builds a page of gauges in Prometheus' text format.
class MetricsPage {
 public:
  using Labels = std::vector<std::pair<std::string_view, std::string_view>>;

  /// Each name starts with `prefix`.
  explicit MetricsPage(std::string_view prefix) : prefix_(prefix) {}

  /// Starts a gauge, to which the following calls of `sample` belong.
  void gauge(std::string_view name, std::string_view help) {
    name_ = fmt::format("{}{}", prefix_, name);
    page_ += fmt::format("# HELP {0} {1}\n# TYPE {0} gauge\n", name_, help);
  }

  void gauge(std::string_view name, std::string_view help, std::int64_t value) {
    gauge(name, help);
    sample({}, value);
  }

  template <class Number>
  void sample(const Labels& labels, Number value) {
    page_ += name_;
    char separator = '{';
    for (const auto& [label, text] : labels)
      page_ += fmt::format("{}{}={}", std::exchange(separator, ','), label, for_prometheus(text));
    page_ += fmt::format("{} {}\n", labels.empty() ? "" : "}", value);
  }

  [[nodiscard]] const std::string& page() const noexcept { return page_; }

 private:
  std::string_view prefix_;
  std::string name_;
  std::string page_;
};

}  // namespace sdcwatch::cli
