// HttpClient on libcurl's "easy" interface.

#include "http_client.hpp"

// CURLOPT_PROTOCOLS is deprecated, but libraries before 7.85 do not know its successor.
#define CURL_DISABLE_DEPRECATION
#include <curl/curl.h>
// The header wraps these two functions in macros, which would also rewrite members of their names.
#undef curl_easy_setopt
#undef curl_easy_getinfo

#include <cstring>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/version.hpp>

#include "process.hpp"
#include "shared_library.hpp"

namespace sdcwatch::cli {
namespace {

struct Libcurl : SharedLibrary<HttpError> {
  // Debian's git brings only the GnuTLS build, which has a name of its own.
  Libcurl()
      : SharedLibrary({"libcurl.so.4", "libcurl-gnutls.so.4"},
                      "HTTP requests need libcurl.so.4; install libcurl4, or libcurl") {
    curl_global_init(CURL_GLOBAL_DEFAULT);
  }

  SDCWATCH_LIBRARY_FUNCTION(curl_global_init);
  SDCWATCH_LIBRARY_FUNCTION(curl_easy_init);
  SDCWATCH_LIBRARY_FUNCTION(curl_easy_setopt);
  SDCWATCH_LIBRARY_FUNCTION(curl_easy_perform);
  SDCWATCH_LIBRARY_FUNCTION(curl_easy_getinfo);
  SDCWATCH_LIBRARY_FUNCTION(curl_easy_strerror);
  SDCWATCH_LIBRARY_FUNCTION(curl_easy_cleanup);
  SDCWATCH_LIBRARY_FUNCTION(curl_slist_append);
  SDCWATCH_LIBRARY_FUNCTION(curl_slist_free_all);
};

const Libcurl& libcurl() {
  static const Libcurl loaded;
  return loaded;
}

/// A response's body as it arrives.
struct Download {
  std::size_t max_bytes;
  std::string body{};

  /// libcurl's write callback. Taking fewer bytes than were offered ends the transfer.
  static std::size_t append(char* bytes, std::size_t /*one*/, std::size_t size, void* self) {
    Download& download = *static_cast<Download*>(self);
    if (download.body.size() + size > download.max_bytes) return 0;
    download.body.append(bytes, size);
    return size;
  }
};

/// libcurl's progress callback, which it calls about once a second even while nothing arrives.
int abort_if_interrupted(void* /*unused*/, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return is_interrupted ? 1 : 0;
}

template <class T>
void set_option(CURL* handle, CURLoption option, T value) {
  if (const CURLcode code = libcurl().curl_easy_setopt(handle, option, value); code != CURLE_OK)
    throw HttpError(
        fmt::format("libcurl refuses an option: {}", libcurl().curl_easy_strerror(code)));
}

/// The curl program reads these variables, and the library does not.
void use_certificates_from_environment(CURL* handle) {
  const auto use = [&](const char* variable, CURLoption option) {
    const char* path = std::getenv(variable);
    return path != nullptr && *path != '\0' &&
           libcurl().curl_easy_setopt(handle, option, path) == CURLE_OK;
  };
  if (use("CURL_CA_BUNDLE", CURLOPT_CAINFO)) return;
  use("SSL_CERT_FILE", CURLOPT_CAINFO);
  use("SSL_CERT_DIR", CURLOPT_CAPATH);
}

}  // namespace

bool HttpClient::is_available() {
  try {
    libcurl();
    return true;
  } catch (const HttpError&) {
    return false;
  }
}

HttpClient::HttpClient(const HttpOptions& options)
    : handle_(libcurl().curl_easy_init(), libcurl().curl_easy_cleanup),
      max_bytes_(options.max_bytes) {
  CURL* handle = handle_.get();
  set_option(handle, CURLOPT_PROTOCOLS, long{CURLPROTO_HTTP | CURLPROTO_HTTPS});
  set_option(handle, CURLOPT_USERAGENT, fmt::format("sdcwatch/{}", kVersion).c_str());
  set_option(handle, CURLOPT_TIMEOUT_MS, static_cast<long>(options.timeout_seconds * 1000));
  set_option(handle, CURLOPT_WRITEFUNCTION, &Download::append);
  set_option(handle, CURLOPT_XFERINFOFUNCTION, &abort_if_interrupted);
  set_option(handle, CURLOPT_NOPROGRESS, 0L);
  if (!options.login.empty()) set_option(handle, CURLOPT_USERPWD, options.login.c_str());
  if (options.is_insecure) {
    set_option(handle, CURLOPT_SSL_VERIFYPEER, 0L);
    set_option(handle, CURLOPT_SSL_VERIFYHOST, 0L);
  }
  use_certificates_from_environment(handle);
}

HttpResponse HttpClient::get(const std::string& url) {
  set_option(handle_.get(), CURLOPT_HTTPHEADER, nullptr);
  set_option(handle_.get(), CURLOPT_HTTPGET, 1L);
  return perform(url);
}

HttpResponse HttpClient::post(const std::string& url, const std::vector<std::string>& headers,
                              const std::string& body) {
  curl_slist* list = nullptr;
  for (const std::string& header : headers)
    list = libcurl().curl_slist_append(list, header.c_str());
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> owner(list,
                                                                 libcurl().curl_slist_free_all);
  set_option(handle_.get(), CURLOPT_HTTPHEADER, list);
  set_option(handle_.get(), CURLOPT_POSTFIELDSIZE, static_cast<long>(body.size()));
  set_option(handle_.get(), CURLOPT_POSTFIELDS, body.c_str());
  return perform(url);
}

HttpResponse HttpClient::perform(const std::string& url) {
  Download download{max_bytes_};
  set_option(handle_.get(), CURLOPT_URL, url.c_str());
  set_option(handle_.get(), CURLOPT_WRITEDATA, &download);
  const CURLcode code = libcurl().curl_easy_perform(handle_.get());
  const auto number = [&](CURLINFO info) {
    long value = 0;
    libcurl().curl_easy_getinfo(handle_.get(), info, &value);
    return static_cast<int>(value);
  };
  // libcurl's detailed messages quote the URL, so only its fixed ones are used.
  switch (code) {
    case CURLE_OK: {
      const char* location = nullptr;
      libcurl().curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &location);
      return {number(CURLINFO_RESPONSE_CODE), std::move(download.body),
              location != nullptr ? location : ""};
    }
    case CURLE_WRITE_ERROR:
      throw HttpError(fmt::format("the response is larger than {} bytes", max_bytes_));
    case CURLE_ABORTED_BY_CALLBACK:
      throw HttpError("the request was interrupted");
    case CURLE_COULDNT_CONNECT:
      throw HttpError(fmt::format("cannot connect to the server: {}",
                                  std::strerror(number(CURLINFO_OS_ERRNO))));
    default:
      throw HttpError(libcurl().curl_easy_strerror(code));
  }
}

}  // namespace sdcwatch::cli
