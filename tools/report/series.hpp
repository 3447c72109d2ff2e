#pragma once

// The charts of a job's report. The judge keeps no history, so they take a second pass over the
// logs.

#include <sdcwatch/evidence/folder.hpp>
#include <sdcwatch/judge/detail/input/global_record.hpp>

#include "common/text.hpp"

namespace sdcwatch::report {

/// The charts' data for steps `first` to `last` of an attempt, with lines for the `charted` ranks.
/// Its size does not grow with the job's.
cli::Json series_of(const detail::Attempt& logs, detail::Step first, detail::Step last,
                    const std::vector<int>& charted);

}  // namespace sdcwatch::report
