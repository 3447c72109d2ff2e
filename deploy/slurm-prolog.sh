#!/bin/sh
# For Prolog= in slurm.conf. It always ends with 0: Slurm would drain the node past the fleet's storm
# guards, and hold the job. The fleet acts on the report instead.
PATH=/usr/local/bin:/usr/bin:/bin
[ ! -r /etc/sdcwatch/node.env ] || . /etc/sdcwatch/node.env

# The checks load every GPU, so they run only if all are idle.
[ -z "$(nvidia-smi --query-compute-apps=pid --format=csv,noheader 2>/dev/null)" ] || exit 0
unset CUDA_VISIBLE_DEVICES
timeout -k 2 30 "${SDCWATCH:-sdcwatch}" health bootstrap --out "${HEALTH_OUT:-/shared/sdcwatch/nodes}" ${GPUS:+--gpus "$GPUS"} |
  logger -t sdcwatch
exit 0
