#pragma once

// A job's status for a terminal, and for Prometheus.

#include "job_status.hpp"

namespace sdcwatch::cli {

std::string as_text(const JobStatus& status);
std::string describe(const std::set<BadDevice>& devices);

/// The gauges `sdcwatch_job_*`, which docs/status.md lists.
std::string metrics_of(const std::vector<JobStatus>& jobs);

}  // namespace sdcwatch::cli
