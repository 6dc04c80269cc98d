# Keeps at most one job running on a host, apart from any connection. tpu_pod.sh sends this text to each host.
#
#   run LAUNCH COMMAND...   starts the job unless it has been started, prints its output, and exits with its status
#   stop                    ends the running job
#
# A job holds a lock on its file `alive`. Unlike a process id, that cannot outlast a kill or a reboot.
set -euo pipefail

readonly STOP_SECONDS=30 POLL_SECONDS=0.2 SSH_FAILURE=255
readonly launches=$HOME/.ifr_jax/launches/$HOSTNAME
readonly latest=$launches/latest

say() { echo "$HOSTNAME: $1" >&2; }

running() { [[ -e $latest/alive ]] && ! flock --nonblock --shared "$latest/alive" true; }

start() {
  mkdir "$job"
  printf "%s\0" "$@" >"$job/command"
  touch "$job/stdout" "$job/stderr"
  ln -sfn "$job" "$latest"
  {
    flock 9
    # The trap lets the shell outlive a stopped command, and record its status.
    nohup setsid bash -c 'trap : TERM; "${@:2}"; echo $? >"$1"' ifr "$job/status" "$@" \
      </dev/null >>"$job/stdout" 2>>"$job/stderr" 8>&- &
    echo $! >"$job/pid"
  } 9>"$job/alive"
}

attach() {
  if ! printf "%s\0" "$@" | cmp -s - "$latest/command"; then
    say "another job is running; wait for it, or end it with tpu_pod.sh --stop."
    exit 2
  fi
  ln -s "$(readlink "$latest")" "$job"
  say "this job is running already; following it."
}

follow() {
  local status
  flock --shared "$job/alive" true >/dev/null 2>&1 &
  local tail=(tail --lines=+1 --follow --sleep-interval="$POLL_SECONDS" --pid=$!)
  "${tail[@]}" "$job/stderr" >&2 &
  "${tail[@]}" "$job/stdout"
  wait $!
  if [[ ! -s $job/status ]]; then
    say "the job was killed; launch it again to continue."
    exit 1
  fi
  status=$(<"$job/status")
  exit $((status == SSH_FAILURE ? 1 : status)) # gcloud would take that one for a dropped connection.
}

stop() {
  running || return 0
  local group
  group=-$(<"$latest/pid")
  kill -TERM -- "$group"
  flock --shared --wait "$STOP_SECONDS" "$latest/alive" true || kill -KILL -- "$group"
  say "stopped the job."
}

(umask 077 && mkdir -p "$launches") # It holds the commands and their output.
exec 8>"$launches/deciding"
flock 8 # One connection at a time decides whether to start a job.
if [[ $1 == stop ]]; then
  stop
  exit
fi
job=$launches/$2
if [[ ! -e $job ]]; then
  if running; then attach "${@:3}"; else start "${@:3}"; fi
fi
exec 8>&-
follow
