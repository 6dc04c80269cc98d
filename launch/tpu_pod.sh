#!/usr/bin/env bash
# Evaluates on every host of a Cloud TPU pod.
#
#   launch/tpu_pod.sh [--dry-run] --tpu=NAME --zone=ZONE [--project=PROJECT] [--venv=PATH] \
#     -- --config=NAME [--config.KEY=VALUE ...] --workdir=gs://BUCKET/DIR
#
# Each host needs ifr_jax[gcs] and jax[tpu] in a virtual environment at PATH, by default .venv in the home
# folder. After a preemption, the same command continues, on a pod of any size.
source "$(dirname "$0")/common.sh"

tpu='' zone='' venv=.venv options=(--worker=all)
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --tpu=*) tpu=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --venv=*) venv=${1#*=} && venv=${venv#\~/} ;;
    --project=*) options+=("$1") ;;
    *) common_option "$1" ;;
  esac
  shift
done
[[ $tpu && $zone ]] || fail "give --tpu and --zone"
needs_workdir "${@:2}"

run gcloud compute tpus tpu-vm ssh "$tpu" --zone="$zone" "${options[@]}" \
  --command="$(quoted "$venv/bin/ifr" evaluate --detect-cluster "${@:2}")"
