#pragma once

// Supplies, fans, disks and DIMMs, as the node's management controller sees them.

#include "site/health/history.hpp"
#include "site/health/parse/ipmi.hpp"
#include "site/health/parse/redfish.hpp"
#include "web.hpp"

namespace sdcwatch::health {

struct IpmiAnswer {
  Results sensors{};
  std::optional<Results> events{};
};

inline IpmiAnswer ask_ipmi(const Words& ipmitool) {
  const auto ask = [&](const char* list) {
    Words words = ipmitool;
    words.insert(words.end(), {list, "elist"});
    cli::Ended ended = cli::execute({words, {}, 120});
    if (!ended.failure.empty())
      throw InputError(fmt::format("ipmitool {} has failed: {}", list, ended.failure));
    return std::move(ended.out);
  };
  IpmiAnswer answer;
  try {
    answer.sensors = parse_sensors(ask("sdr"));
    answer.events = parse_events(ask("sel"));
  } catch (const InputError& error) {
    answer.sensors.push_back(skipped("ipmi", error.what()));
  }
  return answer;
}

/// At the first look the event log is only noted: it goes back years, and the sensors show what
/// lasts.
inline Results judge_ipmi(IpmiAnswer answer, History& history) {
  Results results = std::move(answer.sensors);
  if (!answer.events) return results;
  const bool is_first = !history.exchange("bmc events read", 1);
  const std::set<std::string> known = std::exchange(history.bmc_events, {});
  for (const Result& event : *answer.events) {
    history.bmc_events.insert(event.occasion);
    if (is_first || known.contains(event.occasion)) continue;
    if (event.status == Status::kNoticed) history.add("dimm errors", 1);
    // A log that was cleared gives out its ids again.
    results.emplace_back(event).occasion += std::to_string(history.now());
  }
  const auto [status, text] = history.trend("dimm errors", 10, "corrected errors");
  results.push_back({"dimm", status, text, {}, "the event log"});
  return results;
}

inline Results read_redfish(const std::string& url, const std::string& login, bool is_insecure) {
  const std::string server = url.substr(0, url.find('/', url.find("://") + 3));
  const auto get = [&](Words paths) {
    for (std::string& path : paths) path.insert(0, server);
    return fetch(paths, login, is_insecure);
  };
  try {
    return Redfish(get).results;
  } catch (const InputError& error) {
    return {skipped("redfish", error.what())};
  }
}

}  // namespace sdcwatch::health
