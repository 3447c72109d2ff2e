#pragma once

// Serves one page of text, at /metrics.

#include <mutex>
#include <string>
#include <thread>

namespace sdcwatch::fleet {

class MetricsServer {
 public:
  /// Whether it has the form `127.0.0.1:9464` or `[::1]:9464`. No name is looked up.
  static bool is_address(const std::string& text);

  /// Port 0 takes any that is free.
  explicit MetricsServer(const std::string& address);
  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;
  ~MetricsServer();

  [[nodiscard]] int port() const noexcept { return port_; }
  void publish(std::string page);

 private:
  void serve(const std::stop_token& stop);
  std::string answer_to(const std::string& request);

  int socket_ = -1;
  int port_ = 0;
  std::mutex mutex_;
  std::string page_;
  std::jthread thread_;
};

}  // namespace sdcwatch::fleet
