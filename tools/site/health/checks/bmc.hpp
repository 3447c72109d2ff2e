#pragma once

// Checks power supplies, fans, disks and DIMMs through the node's management controller (BMC), by
// IPMI or by Redfish.

#include "common/http_client.hpp"
#include "common/process.hpp"
#include "history.hpp"
#include "site/health/parse/ipmi.hpp"
#include "site/health/parse/redfish.hpp"

namespace sdcwatch::health {

struct IpmiOutput {
  Results sensors{};
  std::optional<Results> events{};  ///< Absent if the event log could not be read.
};

/// Runs the command `ipmitool` for the sensors and the event log. A failure becomes a skip. This
/// may take minutes and does not touch the history, so that it can run on another thread.
inline IpmiOutput read_ipmi(const Strings& ipmitool) {
  const auto ask = [&](const char* list) {
    Strings words = ipmitool;
    words.insert(words.end(), {list, "elist"});
    cli::CommandResult ended = cli::execute({words, {}, 120});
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

/// Adds an event for each part that the BMC showed at the last reading through `protocol`, and now
/// does not. A supply that is pulled has no bad state: it only stops being readable, or present.
inline void add_vanished_parts(const char* protocol, Results& results, History& history) {
  const auto is_unread = [&](const Result& result) { return result.check == protocol; };
  if (results.empty() || history.is_booting() || std::ranges::any_of(results, is_unread)) return;
  std::map<std::string, std::string> parts;
  for (const Result& result : results) {
    parts[result.site] = result.check;
    if (contains(lower_case(result.detail), "presen"))
      parts[result.site + '\n'] = result.check;  // It says "present".
  }
  std::map<std::string, std::string> vanished;
  for (const auto& [site, check] : std::exchange(history.parts[protocol], parts)) {
    if (!parts.contains(site)) vanished.emplace(trimmed(site), check);
  }
  for (const auto& [site, check] : vanished) {
    results.push_back(
        {.check = check,
         .status = Status::kNoticed,
         .detail = "it was there at the last reading, and is now absent or unreadable",
         .site = site,
         .event_key = std::to_string(history.now())});
  }
}

/// Returns the sensors' results, and the events that are new since the last call. The first call
/// reports no events: the log goes back years, and the sensors show any fault that has lasted.
inline Results check_ipmi(IpmiOutput answer, History& history) {
  Results results = std::move(answer.sensors);
  add_vanished_parts("ipmi", results, history);
  if (!answer.events) return results;
  // Raise this when more kinds of event come to count, or the log's old ones would look new.
  constexpr double kTableVersion = 2;
  const bool is_first = history.exchange("bmc events read", kTableVersion) != kTableVersion;
  const std::set<std::string> known = std::exchange(history.bmc_events, {});
  for (const Result& event : *answer.events) {
    history.bmc_events.insert(event.event_key);
    if (is_first || known.contains(event.event_key)) continue;
    if (event.status == Status::kNoticed && event.check == "dimm") history.add("dimm errors", 1);
    // The time is part of the key, because a log that was cleared uses its ids again.
    results.emplace_back(event).event_key += std::to_string(history.now());
  }
  const auto [status, text] = history.trend("dimm errors", 10, "corrected errors");
  results.push_back({"dimm", status, text, {}, "the event log"});
  return results;
}

/// Checks the Redfish service on the server of `url`. `login` is `USER:PASSWORD`, or empty. If the
/// server cannot be reached, the result is one skip.
inline Results check_redfish(const std::string& url, const std::string& login, bool is_insecure) {
  const std::string server = url.substr(0, url.find('/', url.find("://") + 3));
  // A slow BMC holds up the whole pass, so it gets five minutes, and a second for each request.
  auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
  try {
    cli::HttpClient client({login, is_insecure});
    const auto get = [&](const std::string& path) {
      deadline += std::chrono::seconds(1);
      if (std::chrono::steady_clock::now() > deadline)
        throw cli::HttpError("the BMC answers too slowly");
      cli::HttpResponse response = client.get(server + path);
      // Each request carries the password, so a redirect is followed only within the server.
      for (int hops = 0; hops < 3 && response.location.starts_with(server + '/'); ++hops)
        response = client.get(response.location);
      const int status = response.status;
      if (status == 401) throw cli::HttpError("the server has refused the login");
      if (status != 200) throw InputError(fmt::format("the server gave status {}", status));
      return response.body;
    };
    return RedfishWalker(get).results;
  } catch (const cli::HttpError& error) {
    return {skipped("redfish", error.what())};
  }
}

}  // namespace sdcwatch::health
