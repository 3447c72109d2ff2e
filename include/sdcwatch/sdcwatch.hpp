#pragma once

// All that a training process needs on the host:
//
//   sdcwatch::Monitor monitor({.out = "evidence"});
//   monitor.record("fc1.grad", gradient, sdcwatch::Role::kGradient);
//   monitor.record("fc1.weight", weight, sdcwatch::Role::kReplica);
//   monitor.step();
//
// GPUs are in <sdcwatch/cuda/monitor.cuh> and <sdcwatch/nccl/nccl.hpp>, and the judge is in
// <sdcwatch/judge/analyze.hpp>.

#include <sdcwatch/error.hpp>
#include <sdcwatch/monitor/monitor.hpp>
#include <sdcwatch/scan/scan.hpp>
#include <sdcwatch/verify/verifier.hpp>
#include <sdcwatch/version.hpp>
