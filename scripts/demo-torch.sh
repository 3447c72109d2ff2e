#!/usr/bin/env bash
# Usage: demo-torch.sh OUT. Trains with one faulty rank. It fails unless that rank is named.
set -euo pipefail
out=$1
rank=2 step=120
rm -rf "$out"

command=(sdcwatch run --out "$out" -- torchrun --standalone --nproc-per-node 4
  examples/torch/demo.py --steps 200 --faulty-rank "$rank" --faulty-step "$step")
printf '\nTraining a small GPT on 4 ranks. At step %s the optimizer of rank %s gets the last bit\n' $step $rank
printf 'of one weight wrong. The script knows nothing of sdcwatch.\n\n$ %s\n' "${command[*]}"
OMP_NUM_THREADS=1 SDCWATCH_JOB_ID=demo "${command[@]}"
[[ $(sdcwatch analyze "$out") == *"proof at step $step: rank $rank on"* ]]
