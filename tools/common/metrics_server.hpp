#pragma once

// The HTTP server from which Prometheus scrapes metrics.

#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace httplib {
class Server;
}

namespace sdcwatch::cli {

/// Serves the page that was last published at /metrics, on threads of its own, until it is
/// destroyed. No client can delay `publish`, and a slow or idle client delays no other.
class MetricsServer {
 public:
  /// Whether `text` has the form `127.0.0.1:9464` or `[::1]:9464`. Host names are not accepted.
  static bool is_address(const std::string& text);

  /// Port 0 takes any free port. Throws `std::system_error` if it cannot listen there.
  explicit MetricsServer(const std::string& address);
  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;
  ~MetricsServer();

  [[nodiscard]] int port() const noexcept { return port_; }
  void publish(std::string page);

 private:
  std::unique_ptr<httplib::Server> server_;
  int port_ = 0;
  std::mutex mutex_;  ///< Guards `page_`.
  std::string page_;
  std::jthread listener_;
};

}  // namespace sdcwatch::cli
