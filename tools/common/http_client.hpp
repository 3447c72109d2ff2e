#pragma once

// The program's HTTP and HTTPS client. It is built on libcurl, which is loaded on first use.

#include <memory>
#include <sdcwatch/error.hpp>
#include <string>
#include <vector>

namespace sdcwatch::cli {

/// A request that got no complete response. The message holds no part of the URL or of the login,
/// since either may be a secret.
class HttpError : public Error {
 public:
  using Error::Error;
};

struct HttpOptions {
  std::string login{};               ///< `USER:PASSWORD` for basic authentication, or empty.
  bool is_insecure = false;          ///< Accepts any TLS certificate.
  double timeout_seconds = 20;       ///< For each request, from connecting to the last byte.
  std::size_t max_bytes = 16 << 20;  ///< For each response's body.
};

struct HttpResponse {
  int status = 0;
  std::string body;
  std::string location;  ///< The absolute URL to which a redirect points, or empty.
};

/// Sends requests one after another, and reuses the connection between them. Not thread-safe.
///
/// A response with any status is returned, and redirects are not followed. Everything else throws
/// `HttpError`: libcurl is missing, the server is unreachable, a limit is exceeded, or
/// `is_interrupted` is set. Like the curl program, it honours the proxy variables,
/// `CURL_CA_BUNDLE`, `SSL_CERT_FILE` and `SSL_CERT_DIR`.
class HttpClient {
 public:
  /// Whether libcurl can be loaded on this machine.
  static bool is_available();

  explicit HttpClient(const HttpOptions& options = {});

  HttpResponse get(const std::string& url);
  /// Each of `headers` has the form `Name: value`.
  HttpResponse post(const std::string& url, const std::vector<std::string>& headers,
                    const std::string& body);

 private:
  HttpResponse perform(const std::string& url);

  std::unique_ptr<void, void (*)(void*)> handle_;
  std::size_t max_bytes_;
};

}  // namespace sdcwatch::cli
