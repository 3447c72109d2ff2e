#pragma once

// What a job can ask of Slurm about itself, with its owner's rights.

#include <set>
#include <string>

namespace sdcwatch::cli {

/// The nodes of this process's allocation. Empty outside one.
std::set<std::string> allocated_nodes();

/// Puts this job back in the queue, with `nodes` added to those that it excludes. Slurm then ends
/// this process. Throws `Error` with the reason if that cannot be done.
void requeue_without(const std::set<std::string>& nodes);

}  // namespace sdcwatch::cli
