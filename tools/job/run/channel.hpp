#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/text.hpp"

namespace sdcwatch::cli {

/// One end of a socket between two processes, which carries lines of JSON.
class Channel {
 public:
  explicit Channel(int socket) noexcept : socket_(socket) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { close(socket_); }

  /// A peer that has gone shows in `is_closed`, after the next `receive`.
  void send(const Json& message) const {
    const std::string line = serialise(message) + '\n';
    for (std::string_view rest = line; !rest.empty();) {
      const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
      if (sent < 0 && errno != EINTR) return;
      rest.remove_prefix(static_cast<std::size_t>(std::max<ssize_t>(sent, 0)));
    }
  }

  /// The next message, or null if none arrives in time.
  Json receive(double seconds) {
    while (!is_closed_ && buffer_.find('\n') == std::string::npos) {
      pollfd wanted{socket_, POLLIN, 0};
      if (poll(&wanted, 1, static_cast<int>(1000 * seconds)) <= 0) return {};
      char bytes[4096];
      const ssize_t got = read(socket_, bytes, sizeof(bytes));
      is_closed_ = got <= 0;
      if (got > 0) buffer_.append(bytes, static_cast<std::size_t>(got));
    }
    const std::size_t end = buffer_.find('\n');
    if (end == std::string::npos) return {};
    Json message = Json::parse(buffer_.substr(0, end));
    buffer_.erase(0, end + 1);
    return message;
  }

  [[nodiscard]] bool is_closed() const noexcept { return is_closed_; }

 private:
  int socket_;
  std::string buffer_;
  bool is_closed_ = false;
};

}  // namespace sdcwatch::cli
