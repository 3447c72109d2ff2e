#!/usr/bin/env bash
# Usage: demo.sh BIN OUT. Trains twice and judges both runs. It fails if a verdict is not the right one.
set -euo pipefail
bin=$1 out=$2
rank=2 step=120
rm -rf "$out/healthy" "$out/faulty"

printf '\nTraining a character-level language model on 4 healthy ranks\n'
"$bin/train_cpu" --out "$out/healthy"
printf '\n$ sdcwatch analyze %s\n' "$out/healthy"
"$bin/sdcwatch" analyze "$out/healthy"

printf '\nAgain, but at step %s the optimizer of rank %s gets the last bit of one weight wrong\n' $step $rank
"$bin/train_cpu" --out "$out/faulty" --faulty-rank $rank --faulty-step $step
printf '\n$ sdcwatch analyze %s\n' "$out/faulty"
verdict=$("$bin/sdcwatch" analyze "$out/faulty") || true
echo "$verdict"
[[ $verdict == *"proof at step $step: rank $rank on"* ]]
