# Sourced by the launchers.
set -euo pipefail

dry_run=false

# Prints the comment at the top of the launcher.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

fail() {
  echo "$0: error: $1; see \`$0 --help\`." >&2
  exit 2
}

positive() { [[ $2 =~ ^[1-9][0-9]{0,4}$ ]] || fail "$1 must be a whole number from 1, not '$2'"; }

# Handles an option that every launcher has, and refuses any other.
common_option() {
  case $1 in
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    *) fail "unknown option '$1' (those of ifr go after --)" ;;
  esac
}

# Reads the words after --, and sets `subcommand` and `arguments`.
read_command() {
  local word previous='' workdir=''
  subcommand=evaluate
  case ${1-} in
    evaluate | train) subcommand=$1 && shift ;;
    [!-]*) fail "only evaluate and train can be launched, not $(printf %q "$1")" ;;
  esac
  for word; do
    if [[ $previous == --workdir ]]; then workdir=$word; fi
    if [[ $word == --workdir=* ]]; then workdir=${word#*=}; fi
    previous=$word
  done
  [[ $workdir ]] || fail "give --workdir after --"
  [[ $subcommand != train || $workdir != *://* ]] ||
    fail "training cannot write to a bucket; give a --workdir on a filesystem that every host has mounted"
  arguments=("$@")
}

# Prints words so that any POSIX shell reads each back unchanged.
quoted() {
  local word line='' quote="'\\''"
  for word; do
    if [[ $word =~ ^[A-Za-z0-9_@%+=:,./-]+$ ]]; then line+=" $word"; else line+=" '${word//\'/$quote}'"; fi
  done
  printf '%s\n' "${line# }"
}

run() { if $dry_run; then quoted "$@"; else exec "$@"; fi; }
