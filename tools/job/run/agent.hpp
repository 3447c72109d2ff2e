#pragma once

// Note [Supervisor and agent]
//
// `sdcwatch run` is two processes. The *supervisor* starts the job and forwards its signals. The
// *agent* does all that touches the evidence, so no crash of the judge, and no stalled disk,
// reaches the job. A job may have one such pair on every node. The agent under which rank 0 runs
// *leads*: it judges, and publishes the job's status. With `--restarts` the others follow that
// status.
//
//     supervisor                              agent
//     {"prepare"}               ->            waits until the job is not running elsewhere
//                               <-            {"status"} of its earlier launches, or null
//     {"launch": status}        ->            judges, or follows the status
//                               <-            {"stop": seconds}, if the job must end by then
//     {"exited"}, {"hurry"}     ->
//                               <-            {"status", "nodes"}: ended, restarting or given up
//     {"give_up": status}       ->            publishes it, for the other nodes
//     {"finish"}                ->            cleans up, waits for the uploads, and exits

#include "channel.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {

/// What stays the same over all launches of one `sdcwatch run`.
struct RunSetup {
  Evidence evidence;
  std::string run_id;             ///< Names the folder of its markers.
  std::string given_id;           ///< The job's id, if it is known before the job starts.
  bool may_match_program = true;  ///< Whether a status of the same `program` is this job's too.
  std::string program;            ///< As in `JobStatus`.
  int restarts = 0;
  std::string listen;
  bool as_json = false;
};

/// The agent's process.
[[noreturn]] void run_agent(const RunSetup& setup, int socket);

}  // namespace sdcwatch::cli
