#!/usr/bin/env bash
# Submits an evaluation to SLURM, with one task for each GPU.
#
#   launch/slurm.sh [--dry-run] [--nodes=1] [--gpus-per-node=1] [--OPTION=VALUE ...] \
#     -- --config=NAME [--config.KEY=VALUE ...] --workdir=DIR
#
# Other options, such as --time=4:00:00 or --partition=gpu, go to sbatch. Activate the environment first, and
# keep DIR on a filesystem that all nodes see. A job that is preempted is queued again, and continues.
source "$(dirname "$0")/common.sh"

nodes=1 gpus=1 options=(--job-name=ifr --requeue --open-mode=append --cpus-per-task=8)
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --nodes=*) nodes=${1#*=} ;;
    --gpus-per-node=*) gpus=${1#*=} ;;
    --config* | --workdir* | --dry-run | --help) common_option "$1" ;;
    --*) options+=("$1") ;;
    *) common_option "$1" ;;
  esac
  shift
done
positive --nodes "$nodes"
positive --gpus-per-node "$gpus"
needs_workdir "${@:2}"

# The feature cache needs file locks, so it goes on each node's own disk and not in a shared home folder.
cache='export IFR_JAX_CACHE="${IFR_JAX_CACHE:-${SLURM_TMPDIR:-/tmp}/ifr_jax-$USER}"'
# Some releases of srun do not inherit --cpus-per-task.
tasks='srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK"'
run sbatch --nodes="$nodes" --gpus-per-node="$gpus" --ntasks-per-node="$gpus" "${options[@]}" \
  --wrap="$cache; $tasks $(quoted ifr evaluate --detect-cluster "${@:2}")"
