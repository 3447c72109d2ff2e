#pragma once

#include <sdcwatch/evidence/folder.hpp>
#include <sdcwatch/judge/detail/input/global_record.hpp>

#include "common/text.hpp"

namespace sdcwatch::report {

/// Reads an attempt's logs for the charts. The result's size does not grow with the job's.
cli::Json series_of(const detail::Attempt& logs, detail::Step first, detail::Step last,
                    const std::vector<int>& charted);

}  // namespace sdcwatch::report
