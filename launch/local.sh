#!/usr/bin/env bash
# Evaluates or trains on every device of this machine.
#
#   launch/local.sh [--dry-run] [--gpus=0,1] -- [train] --config=NAME [--config.KEY=VALUE ...] --workdir=DIR
#
# --gpus chooses among NVIDIA GPUs. After an interruption, the same command continues.
source "$(dirname "$0")/common.sh"

environment=()
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --gpus=*) environment=(env "CUDA_VISIBLE_DEVICES=${1#*=}") ;;
    *) common_option "$1" ;;
  esac
  shift
done
read_command "${@:2}"

run ${environment[@]+"${environment[@]}"} ifr "$subcommand" "${arguments[@]}"
