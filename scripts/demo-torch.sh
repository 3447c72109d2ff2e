#!/usr/bin/env bash
# Usage: demo-torch.sh OUT. A job meets a bad card, and heals itself. It fails unless the job ends
# with the weights of one that never met the card.
set -euo pipefail
out=$1
rm -rf "$out" && mkdir -p "$out"
# At the default budget, so small a model would have to train for longer to keep a checkpoint.
export SDCWATCH_BUDGET=0.05
export OMP_NUM_THREADS=1 SDCWATCH_JOB_ID=demo CUDA_VISIBLE_DEVICES=card0,card1,card2,card3,spare
job=(torchrun --standalone --nproc-per-node 4 examples/torch/demo.py --steps 350)
command=(sdcwatch run --restarts 1 --out "$out/evidence" -- "${job[@]}"
  --checkpoints "$out/checkpoints" --faulty-card card2 --faulty-step 250)

printf '\nA small GPT trains on 4 ranks, which pretend to have the cards %s.\n' $CUDA_VISIBLE_DEVICES
printf 'From step 250 on, one product in ten on card2 has its last bit wrong. The loss does not show it.\n'
printf '\n$ %s\n' "${command[*]}"
# The filter leaves out torchrun's own account of the stop.
"${command[@]}" 2>&1 | tee "$out/log" |
  grep --line-buffered -E '^(sdcwatch|step|proof|verdict|last clean|checked|overhead|1 finding|rank 0|  (site|seen|charged):)'

printf '\nThe same job, unwatched and on sound cards:\n'
"${job[@]}" --checkpoints "$out/reference" 2>&1 | grep '^rank 0' | tee "$out/reference.log"
printf '\n$ sdcwatch report %s -o %s\n' "$out/evidence" "$out.html"
sdcwatch report "$out/evidence" -o "$out.html"
grep -q 'restart 1 of 1.*without card2' "$out/log" && grep -qFf "$out/reference.log" "$out/log"
printf '\nThe two jobs have ended with the same weights, bit for bit.\n'
