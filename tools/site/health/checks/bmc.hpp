#pragma once

// Supplies, fans, disks and DIMMs, as the node's management controller sees them.

#include "common/http_client.hpp"
#include "common/process.hpp"
#include "history.hpp"
#include "site/health/parse/ipmi.hpp"
#include "site/health/parse/redfish.hpp"

namespace sdcwatch::health {

struct IpmiOutput {
  Results sensors{};
  std::optional<Results> events{};
};

inline IpmiOutput read_ipmi(const Strings& ipmitool) {
  const auto ask = [&](const char* list) {
    Strings words = ipmitool;
    words.insert(words.end(), {list, "elist"});
    cli::Ended ended = cli::execute({words, {}, 120});
    if (!ended.failure.empty())
      throw InputError(fmt::format("ipmitool {} has failed: {}", list, ended.failure));
    return std::move(ended.out);
  };
  IpmiOutput answer;
  try {
    answer.sensors = parse_sensors(ask("sdr"));
    answer.events = parse_event_log(ask("sel"));
  } catch (const InputError& error) {
    answer.sensors.push_back(skipped("ipmi", error.what()));
  }
  return answer;
}

/// At the first look the event log is only noted: it goes back years, and the sensors show what
/// lasts.
inline Results check_ipmi(IpmiOutput answer, History& history) {
  Results results = std::move(answer.sensors);
  if (!answer.events) return results;
  const bool is_first = !history.exchange("bmc events read", 1);
  const std::set<std::string> known = std::exchange(history.bmc_events, {});
  for (const Result& event : *answer.events) {
    history.bmc_events.insert(event.event_key);
    if (is_first || known.contains(event.event_key)) continue;
    if (event.status == Status::kNoticed) history.add("dimm errors", 1);
    // A log that was cleared gives out its ids again.
    results.emplace_back(event).event_key += std::to_string(history.now());
  }
  const auto [status, text] = history.trend("dimm errors", 10, "corrected errors");
  results.push_back({"dimm", status, text, {}, "the event log"});
  return results;
}

inline Results check_redfish(const std::string& url, const std::string& login, bool is_insecure) {
  const std::string server = url.substr(0, url.find('/', url.find("://") + 3));
  // A slow BMC holds up the whole pass, so it gets five minutes, and a second for each request.
  auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
  try {
    cli::HttpClient client({login, is_insecure});
    const auto get = [&](const std::string& path) {
      if (std::chrono::steady_clock::now() > (deadline += std::chrono::seconds(1)))
        throw cli::HttpError("the BMC answers too slowly");
      const auto [status, body] = client.get(server + path);
      if (status == 401) throw cli::HttpError("the server has refused the login");
      if (status != 200) throw InputError(fmt::format("the server gave status {}", status));
      return body;
    };
    return RedfishWalker(get).results;
  } catch (const cli::HttpError& error) {
    return {skipped("redfish", error.what())};
  }
}

}  // namespace sdcwatch::health
