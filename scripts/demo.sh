#!/usr/bin/env bash
# Usage: demo.sh BIN OUT. Trains twice and judges both runs. It fails if a verdict is not the right one.
set -euo pipefail
bin=$1 out=$2
rank=2 step=200 steps=400
rm -rf "$out/healthy" "$out/faulty"

printf '\nTraining a character-level language model on 4 healthy ranks\n'
"$bin/train_cpu" --out "$out/healthy"
printf '\n$ sdcwatch analyze %s\n' "$out/healthy"
"$bin/sdcwatch" analyze "$out/healthy"

printf '\nAgain, but from step %s on, one product in ten on rank %s has one last bit wrong.\n' $step $rank
printf 'The loss is the same, and all ranks agree on the wrong weights.\n'
"$bin/train_cpu" --out "$out/faulty" --steps $steps --faulty-rank $rank --faulty-step $step
printf '\n$ sdcwatch analyze %s\n' "$out/faulty"
verdict=$("$bin/sdcwatch" analyze "$out/faulty") || true
echo "$verdict"
printf '\n$ sdcwatch report %s -o %s\n' "$out/faulty" "$out/report.html"
"$bin/sdcwatch" report "$out/faulty" -o "$out/report.html"
[[ $verdict =~ proof\ at\ step\ [0-9]+:\ rank\ $rank\ on ]]
