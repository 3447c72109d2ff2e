"""The share of each job's work that verifying reaches, by the verdict. It needs a GPU or cudasim.

python bench/reach.py JOB [SHRINK]

A quarter of the calls are verified, so that the rule of each result is learnt.
 With a SHRINK, as for cudasim, the cost model and the memory for
checks are shrunk along with the job.
"""

import json
import subprocess
import sys
import tempfile

import timing
import torch
import workloads

import sdcwatch

STEPS = 8  # The census is of the sixth.


def main() -> None:
    name, shrink = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1
    workloads.allow_integer_histograms()
    sdcwatch._C.scale_cost_model(1 / shrink**2, 1 / shrink**3)
    job = workloads.Job(workloads.RECIPES[name](shrink), "alone", shrink)
    with tempfile.TemporaryDirectory() as out:
        memory = (1 << 30) // shrink**2
        with sdcwatch.watch(job.model, job.optimizer, out=out, verify=0.25, verify_bytes=memory):
            for _ in range(STEPS):
                job.step()
                torch.cuda.synchronize()
        command = [timing.PROGRAM, "analyze", out, "--json"]
        verdict = json.loads(subprocess.run(command, capture_output=True).stdout)
    kernels = verdict["kernels"]
    largest = ", ".join(
        f"{each['name']} {each['share']:.1%} ({each['reason']})"
        for each in kernels["unverified"][:4]
    )
    reach = verdict["coverage"]["recompute"]["reachable"]
    print(f"| {name} | {reach:.1%} | {kernels['exact']:.1%} | {verdict['verdict']} | {largest} |")


if __name__ == "__main__":
    main()
