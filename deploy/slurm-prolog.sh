#!/bin/sh
# For Prolog= in slurm.conf. It always ends with 0: Slurm would drain the node past the fleet's storm
# guards, and hold the job. The fleet acts on the report instead.
PATH=/usr/local/bin:/usr/bin:/bin
[ ! -r /etc/sdcwatch/node.env ] || . /etc/sdcwatch/node.env

# The checks load every GPU, so they run only for a job that has them all. Another job may hold a GPU
# without having started a process on it. Under MIG the list has more lines than any job has devices.
listed=$(nvidia-smi -L 2>/dev/null | grep -c .)
held=$(echo "${SLURM_JOB_GPUS:-}" | tr , '\n' | grep -c .)
[ "$held" -ge "$listed" ] && [ "$held" -ge "${GPUS:-1}" ] || exit 0

# Slurm gives up on a job whose prolog outlasts BatchStartTimeout, by default 10 seconds. The quick
# level needs it to be 30: raise it in slurm.conf, and set BATCH_START_TIMEOUT to the same in node.env.
limit=${BATCH_START_TIMEOUT:-10}
unset CUDA_VISIBLE_DEVICES
timeout -k 1 $((limit - 2)) "${SDCWATCH:-sdcwatch}" health bootstrap --timeout $((limit - 5)) \
  --out "${HEALTH_OUT:-/shared/sdcwatch/nodes}" ${GPUS:+--gpus "$GPUS"} | logger -t sdcwatch
exit 0
