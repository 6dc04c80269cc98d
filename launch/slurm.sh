#!/usr/bin/env bash
# Submits an evaluation or a training run to SLURM.
#
#   launch/slurm.sh [--dry-run] [--nodes=1] [--gpus-per-node=1] [--OPTION=VALUE ...] \
#     -- [train] --config=NAME [--config.KEY=VALUE ...] --workdir=DIR
#
#   --gpus-per-node=[TYPE:]N   GPUs on each node, or 0 for CPUs; --gres=gpu[:TYPE][:N] does the same
#   --ntasks-per-node=N        processes that share a node's GPUs equally; by default one for each GPU
#   --gpus-per-task=[TYPE:]N   GPUs for each process
#   --cpus-per-task=N          by default 8 for each GPU
#
# Other options, such as --time=4:00:00 or --partition=gpu, go to sbatch. Activate the environment first, and
# keep DIR on a filesystem that all nodes see. A job that is preempted is queued again, and continues.
source "$(dirname "$0")/common.sh"

readonly CPUS_PER_GPU=8
readonly GPU_REQUEST='^([A-Za-z0-9_.+-]+:)?(0|[1-9][0-9]{0,4})$'
readonly GPU_RESOURCE='^gpu(:[A-Za-z0-9_.+-]*[A-Za-z][A-Za-z0-9_.+-]*)?(:([1-9][0-9]{0,4}))?$'

nodes=1 gpus='' gpu_type='' tasks='' gpus_per_task='' total_gpus='' total_tasks='' gres_gpus=''
options=(--job-name=ifr --requeue --open-mode=append)

# Reads --OPTION=[TYPE:]N into the variable that $2 names, and into `gpu_type`.
read_gpus() {
  [[ ${1#*=} =~ $GPU_REQUEST ]] || fail "${1%%=*} must be N or TYPE:N, not $(printf %q "${1#*=}")"
  local type=${BASH_REMATCH[1]}
  printf -v "$2" %s "${BASH_REMATCH[2]}"
  [[ ! $type || ! $gpu_type || $type == "$gpu_type" ]] || fail "ask for one type of GPU"
  gpu_type=${type:-$gpu_type}
}

# Sets `gres_gpus`, if a list of resources asks for GPUs.
read_gres() {
  local resource rest=$1,
  gres_gpus=''
  while [[ $rest ]]; do
    resource=${rest%%,*} rest=${rest#*,}
    [[ $resource == gpu || $resource == gpu:* ]] || continue
    [[ ! $gres_gpus && $resource =~ $GPU_RESOURCE ]] || fail "--gres must ask for GPUs once, as gpu[:TYPE][:N]"
    gres_gpus=${BASH_REMATCH[3]:-1}
  done
}

while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --nodes=*) nodes=${1#*=} ;;
    --gpus-per-node=*) read_gpus "$1" gpus ;;
    --gpus-per-task=*) read_gpus "$1" gpus_per_task && positive --gpus-per-task "$gpus_per_task" ;;
    --gpus=*) read_gpus "$1" total_gpus ;;
    --gres=*) read_gres "${1#*=}" && options+=("$1") ;;
    --ntasks-per-node=* | --tasks-per-node=*) tasks=${1#*=} && positive --ntasks-per-node "$tasks" ;;
    --ntasks=*) total_tasks=${1#*=} && positive --ntasks "$total_tasks" && options+=("$1") ;;
    --ntasks-per-gpu*) fail "--ntasks-per-gpu is not supported; use --ntasks-per-node=N" ;;
    --cpus-per-gpu*) fail "--cpus-per-gpu is not supported; use --cpus-per-task=N" ;;
    --wrap*) fail "--wrap is not supported; the command goes after --" ;;
    --config* | --workdir* | --dry-run | --help) common_option "$1" ;;
    --*) options+=("$1") ;;
    *) common_option "$1" ;;
  esac
  shift
done
positive --nodes "$nodes"
read_command "${@:2}"

[[ ! $gpus || ! $gres_gpus || $gpus == "$gres_gpus" ]] || fail "--gres and --gpus-per-node ask for different numbers of GPUs"
gpus=${gpus:-${gres_gpus:-$((${tasks:-1} * ${gpus_per_task:-1}))}}
tasks=${tasks:-$((gpus ? gpus / ${gpus_per_task:-1} : 1))}
((tasks && (tasks <= gpus || gpus == 0))) || fail "a node's $gpus GPUs are too few for its tasks"
share=$((gpus / tasks))
((${gpus_per_task:-$share} == share)) || fail "--gpus-per-task times the tasks of a node must be its $gpus GPUs"
((${total_gpus:-nodes * gpus} == nodes * gpus)) || fail "instead of --gpus, give --nodes and --gpus-per-node"
((${total_tasks:-0} <= nodes * tasks)) || fail "instead of --ntasks, give --nodes and --ntasks-per-node"
if ((gpus % tasks)); then echo "$0: warning: each node leaves $((gpus % tasks)) of its $gpus GPUs idle." >&2; fi

# GPUs are requested for the node and never for the task, which would hide a node's GPUs from each other.
layout=(--nodes="$nodes")
if ((gpus)) && [[ ! $gres_gpus || $gpu_type ]]; then layout+=(--gpus-per-node="$gpu_type$gpus"); fi
layout+=(--ntasks-per-node="$tasks" --cpus-per-task=$((CPUS_PER_GPU * (share ? share : 1))))

# The feature cache needs file locks, so it goes on each node's own disk and not in a shared home folder. Programs are
# loaded from it, so each task takes a new folder if another user has made, or may write in, the usual one.
readonly WITH_OWN_CACHE='if [ -z "${IFR_JAX_CACHE-}" ]; then
  cache=${SLURM_TMPDIR:-/tmp}/ifr_jax-$USER
  mkdir -m 700 "$cache" 2>/dev/null
  own=$(find "$cache" -prune -type d -user "$(id -u)" ! -perm -020 ! -perm -002)
  IFR_JAX_CACHE=${own:-$(mktemp -d "$cache.XXXXXXXX")} || exit
  export IFR_JAX_CACHE
fi
exec "$@"'
# Some releases of srun do not inherit --cpus-per-task.
step='srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK"'
run sbatch "${layout[@]}" "${options[@]}" \
  --wrap="$step $(quoted sh -c "$WITH_OWN_CACHE" sh ifr "$subcommand" --detect-cluster "${arguments[@]}")"
