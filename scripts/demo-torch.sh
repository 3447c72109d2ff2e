#!/usr/bin/env bash
# Usage: demo-torch.sh OUT. Trains with one faulty rank. It fails unless that rank is named.
set -euo pipefail
out=$1
rank=2 step=200 steps=400
rm -rf "$out"

command=(sdcwatch run --out "$out" -- torchrun --standalone --nproc-per-node 4
  examples/torch/demo.py --steps "$steps" --faulty-rank "$rank" --faulty-step "$step")
printf '\nTraining a small GPT on 4 ranks. From step %s on, one product in ten on rank %s has\n' $step $rank
printf 'one last bit wrong. The loss does not show it, and the script does not watch itself.\n\n$ %s\n' "${command[*]}"
OMP_NUM_THREADS=1 SDCWATCH_JOB_ID=demo "${command[@]}"
printf '\n$ sdcwatch report %s -o %s\n' "$out" "$out.html"
sdcwatch report "$out" -o "$out.html"
[[ $(sdcwatch analyze "$out") =~ proof\ at\ step\ [0-9]+:\ rank\ $rank\ on ]]
