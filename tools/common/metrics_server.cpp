// MetricsServer on cpp-httplib. The library's header is large, so only this file includes it.

#include "metrics_server.hpp"

#define CPPHTTPLIB_LISTEN_BACKLOG 128
#include <httplib.h>

#include <future>
#include <list>
#include <optional>
#include <set>
#include <system_error>

namespace sdcwatch::cli {
namespace {

/// The host and the port of a numeric address, or nothing if `text` is not one.
std::optional<std::pair<std::string, int>> parse_address(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  std::string host = text.substr(0, colon);
  const std::string port = colon == std::string::npos ? "" : text.substr(colon + 1);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  const unsigned long number = std::strtoul(port.c_str(), nullptr, 10);
  if (port.empty() || number > 65535 ||
      getaddrinfo(host.c_str(), port.c_str(), &hints, &found) != 0)
    return std::nullopt;
  freeaddrinfo(found);
  return std::pair(host, static_cast<int>(number));
}

/// Gives each connection a thread. In the library's own pool, a scrape would wait in line behind
/// idle connections. The library closes a connection that is silent for 5 seconds.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  /// Returning false closes the connection, which keeps file descriptors free for the service.
  bool enqueue(std::function<void()> serve) override {
    constexpr std::size_t kMaxConnections = 256;
    connections_.remove_if([](const std::future<void>& connection) {
      return connection.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    if (connections_.size() == kMaxConnections) return false;
    try {
      connections_.push_back(std::async(std::launch::async, std::move(serve)));
    } catch (const std::system_error&) {  // The process may start no more threads.
      return false;
    }
    return true;
  }

  void shutdown() override { connections_.clear(); }

 private:
  std::list<std::future<void>> connections_;  ///< Destroying one waits for its thread.
};

/// The library limits each read, so a client that trickles could keep its connection for ever. This
/// server limits the whole request too, and can hang up on all clients.
class ImpatientServer final : public httplib::Server {
 public:
  /// Ends the open connections, and those that were accepted but are not served yet.
  void hang_up() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
  }

 private:
  bool process_and_close_socket(int socket) override {
    constexpr time_t kRequestMs = 15'000;
    std::unique_lock lock(mutex_);
    if (!is_closed_) {
      sockets_.insert(socket);
      lock.unlock();
      httplib::detail::process_client_socket(
          socket, read_timeout_sec_, 0, write_timeout_sec_, 0, kRequestMs,
          std::chrono::steady_clock::now(), [this](httplib::Stream& stream) {
            bool has_closed = false;
            return process_request(stream, "", 0, "", 0, true, has_closed, nullptr);
          });
      lock.lock();
      sockets_.erase(socket);
    }
    shutdown(socket, SHUT_RDWR);
    return close(socket) == 0;
  }

  std::mutex mutex_;
  std::set<int> sockets_;
  bool is_closed_ = false;
};

}  // namespace

bool MetricsServer::is_address(const std::string& text) { return parse_address(text).has_value(); }

MetricsServer::MetricsServer(const std::string& address)
    : server_(std::make_unique<ImpatientServer>()) {
  server_->new_task_queue = [] { return new ThreadPerConnection; };
  server_->set_payload_max_length(0);
  // The default, SO_REUSEPORT, would let two instances share a port and answer in turn.
  server_->set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  server_->Get("/metrics", [this](const httplib::Request&, httplib::Response& response) {
    const std::lock_guard lock(mutex_);
    response.set_content(page_, "text/plain; version=0.0.4; charset=utf-8");
  });
  server_->set_error_handler([](const httplib::Request&, httplib::Response& response) {
    response.set_content("try GET /metrics\n", "text/plain");
  });
  const auto parsed = parse_address(address);
  if (!parsed) throw std::invalid_argument(address + " is not an IP address and a port");
  const auto& [host, port] = *parsed;
  port_ = port == 0                           ? server_->bind_to_any_port(host)
          : server_->bind_to_port(host, port) ? port
                                              : -1;
  if (port_ < 0) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot serve metrics on " + address + " (service.listen)");
  }
  listener_ = std::jthread([this] { server_->listen_after_bind(); });
  server_->wait_until_ready();  // Before that, `stop` would do nothing.
}

MetricsServer::~MetricsServer() {
  server_->stop();
  static_cast<ImpatientServer&>(*server_).hang_up();
}

void MetricsServer::publish(std::string page) {
  const std::lock_guard lock(mutex_);
  page_ = std::move(page);
}

}  // namespace sdcwatch::cli
