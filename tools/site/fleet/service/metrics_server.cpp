#include "metrics_server.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <list>
#include <memory>
#include <system_error>

#include "site/fleet/clock.hpp"

namespace sdcwatch::fleet {
namespace {

using Address = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Address parse_address(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  std::string host = text.substr(0, colon);
  const std::string port = colon == std::string::npos ? "" : text.substr(colon + 1);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const bool is_found = !port.empty() && std::strtoul(port.c_str(), nullptr, 10) <= 65535 &&
                        getaddrinfo(host.c_str(), port.c_str(), &hints, &found) == 0;
  return {is_found ? found : nullptr, freeaddrinfo};
}

/// None can hold the others up: its socket never blocks, and its time is short.
struct Client {
  explicit Client(int accepted) : socket(accepted) {}
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { close(socket); }

  int socket;
  Time deadline = now() + 10'000;
  std::string request;
  std::string unsent;
};

}  // namespace

bool MetricsServer::is_address(const std::string& text) { return parse_address(text) != nullptr; }

MetricsServer::MetricsServer(const std::string& address) {
  const Address where = parse_address(address);
  const int yes = 1;
  sockaddr_in6 bound{};  // The port has the same place in both families.
  socklen_t size = sizeof bound;
  if (where) socket_ = socket(where->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (socket_ < 0 || setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
      bind(socket_, where->ai_addr, where->ai_addrlen) != 0 || listen(socket_, 64) != 0 ||
      getsockname(socket_, reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    const int code = errno;
    if (socket_ >= 0) close(socket_);
    throw std::system_error(code, std::generic_category(),
                            "cannot serve metrics on " + address + " (service.listen)");
  }
  port_ = ntohs(bound.sin6_port);
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
}

MetricsServer::~MetricsServer() {
  thread_ = {};
  close(socket_);
}

void MetricsServer::publish(std::string page) {
  const std::lock_guard lock(mutex_);
  page_ = std::move(page);
}

std::string MetricsServer::answer_to(const std::string& request) {
  const bool is_found =
      request.starts_with("GET /metrics ") || request.starts_with("GET /metrics?");
  const std::lock_guard lock(mutex_);
  const std::string_view body = is_found ? std::string_view(page_) : "try GET /metrics\n";
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: "
      "{}\r\nConnection: close\r\n\r\n{}",
      is_found ? "200 OK" : "404 Not Found", body.size(), body);
}

void MetricsServer::serve(const std::stop_token& stop) {
  constexpr std::size_t kMaxClients = 64;
  constexpr std::size_t kMaxRequest = 16 << 10;
  const auto is_done = [&](Client& client) {
    if (client.unsent.empty()) {
      char bytes[4096];
      const ssize_t got = recv(client.socket, bytes, sizeof bytes, 0);
      if (got <= 0) return got == 0 || errno != EAGAIN;
      client.request.append(bytes, static_cast<std::size_t>(got));
      if (client.request.find("\r\n\r\n") == std::string::npos)
        return client.request.size() > kMaxRequest;
      client.unsent = answer_to(client.request);
    }
    const ssize_t sent =
        send(client.socket, client.unsent.data(), client.unsent.size(), MSG_NOSIGNAL);
    return sent < 0 ? errno != EAGAIN
                    : client.unsent.erase(0, static_cast<std::size_t>(sent)).empty();
  };
  std::list<Client> clients;
  while (!stop.stop_requested()) {
    std::vector<pollfd> waiting{{socket_, POLLIN, 0}};
    for (const Client& client : clients)
      waiting.push_back(
          {client.socket, static_cast<short>(client.unsent.empty() ? POLLIN : POLLOUT), 0});
    poll(waiting.data(), waiting.size(), 200);
    if (const int accepted = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
        accepted >= 0)
      clients.emplace_back(accepted);
    if (clients.size() > kMaxClients) clients.pop_front();
    clients.remove_if([&](Client& client) { return is_done(client) || now() > client.deadline; });
  }
}

}  // namespace sdcwatch::fleet
