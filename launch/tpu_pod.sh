#!/usr/bin/env bash
# Evaluates or trains on every host of a Cloud TPU pod.
#
#   launch/tpu_pod.sh [--dry-run] --tpu=NAME --zone=ZONE [--project=PROJECT] [--venv=PATH] \
#     -- [train] --config=NAME [--config.KEY=VALUE ...] --workdir=DIR
#   launch/tpu_pod.sh [--dry-run] --tpu=NAME --zone=ZONE [--project=PROJECT] --stop
#
# Each host needs ifr_jax[gcs,tpu] in a virtual environment at PATH, by default .venv in the home
# folder. DIR is a filesystem that every host has mounted or, for an evaluation, gs://BUCKET/DIR.
#
# The job outlives the connection, and Ctrl-C: the same command follows it again, and --stop ends it. Once it
# has ended or been preempted, the same command continues its work, on a pod of any size.
source "$(dirname "$0")/common.sh"

tpu='' zone='' venv=.venv stop=false options=(--worker=all)
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --tpu=*) tpu=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --venv=*) venv=${1#*=} && venv=${venv#\~/} ;;
    --project=*) options+=("$1") ;;
    --stop) stop=true ;;
    *) common_option "$1" ;;
  esac
  shift
done
[[ $tpu && $zone ]] || fail "give --tpu and --zone"

if $stop; then
  request=(stop)
else
  read_command "${@:2}"
  # gcloud repeats a command whose connection drops. The name lets a host tell that from a new launch.
  launch=$(date -u +%Y%m%dT%H%M%SZ)-$$-$RANDOM
  request=(run "$launch" "$venv/bin/ifr" "$subcommand" --detect-cluster "${arguments[@]}")
fi
run gcloud compute tpus tpu-vm ssh "$tpu" --zone="$zone" "${options[@]}" \
  --command="$(quoted bash -c "$(<"$(dirname "$0")/tpu_host.sh")" tpu_host.sh "${request[@]}")"
