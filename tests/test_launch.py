"""The launchers, with stand-ins for the programs that they call."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.samples import ROOT

ARGUMENTS = ["--config=table1", "--config.data_dir=it's $(touch ran) `x` \\ ; & é\n*", "--workdir=gs://bucket/a b"]
TRAINING = ["train", *ARGUMENTS[:-1], "--workdir", "/shared/a b"]
STAND_INS = {
    "ifr": 'printf "%s\\0" "$@" > called; echo "$CUDA_VISIBLE_DEVICES$IFR_JAX_CACHE" > environment',
    "sbatch": 'echo "$@" > options; for last; do :; done; SLURM_CPUS_PER_TASK=8 sh -c "${last#--wrap=}"',
    "srun": 'shift 2; "$@"',
    "gcloud": 'echo "$@" > options; for last; do :; done; sh -c "${last#--command=}"',
}
LAUNCHES = {
    "local.sh": (["--gpus=1,2"], [], "environment", "1,2"),
    "slurm.sh": (
        ["--nodes=2", "--gpus-per-node=4", "--time=9"],
        ["--detect-cluster"],
        "options",
        "--nodes=2 --gpus-per-node=4 --ntasks-per-node=4 --cpus-per-task=8 --job-name=ifr --requeue",
    ),
    "tpu_pod.sh": (["--tpu=pod", "--zone=z", "--venv=."], ["--detect-cluster"], "options", "pod --zone=z --worker=all"),
}
# Runs until the file `finish` holds its status.
LONG_JOB = """
echo $$ >> started; echo progress >&2
while [ ! -s finish ]; do sleep 0.05; done
echo table; exit "$(cat finish)"
"""
# Hangs up on the command once the job runs, does what `meanwhile` says, and repeats the command.
# Under `nohup`, the command would inherit an ignored hang-up.
DROPPING_GCLOUD = """
for last; do :; done
setsid env --default-signal=HUP sh -c "${last#--command=}" > /dev/null 2>&1 &
while [ ! -s started ]; do sleep 0.05; done
kill -HUP -$!; wait
. ./meanwhile
sh -c "${last#--command=}"
"""
POD = [ROOT / "launch/tpu_pod.sh", "--tpu=pod", "--zone=z", "--venv=."]
WAIT_SECONDS = 60

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="A pod's hosts have flock, setsid and GNU tail.")
SCRIPTS = ["local.sh", "slurm.sh", pytest.param("tpu_pod.sh", marks=needs_linux)]


def stand_in(folder, name, body):
    (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / "bin" / name).chmod(0o755)


@pytest.fixture
def surroundings(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, body in STAND_INS.items():
        stand_in(tmp_path, name, body)
    environment = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}", "USER": "me", "HOME": str(tmp_path)}
    environment["SLURM_TMPDIR"] = str(tmp_path)
    return {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def shell(surroundings):
    return lambda *command: subprocess.run(command, **surroundings, timeout=WAIT_SECONDS)


@pytest.mark.parametrize("words", [ARGUMENTS, ["evaluate", *ARGUMENTS], TRAINING], ids=["default", "evaluate", "train"])
@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("script", SCRIPTS)
def test_arguments_arrive_unchanged_and_a_dry_run_prints_the_same_command(shell, tmp_path, script, dry, words):
    options, added, file, text = LAUNCHES[script]
    subcommand, *arguments = ["evaluate", *words] if words is ARGUMENTS else words
    done = shell(ROOT / "launch" / script, *["--dry-run"] * dry, *options, "--", *words)
    if dry:
        assert os.listdir(tmp_path) == ["bin"]
        done = shell("sh", "-c", done.stdout)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "called").read_bytes().decode().split("\0") == [subcommand, *added, *arguments, ""]
    assert text in (tmp_path / file).read_text()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("local.sh", "give --workdir"),
        ("local.sh --config=table1 --workdir=x", "go after --"),
        ("slurm.sh --config=table1 --workdir=x", "go after --"),
        ("slurm.sh --nodes=two -- --workdir=x", "--nodes must be a whole number"),
        ("local.sh -- fit --workdir=x", "only evaluate and train"),
        ("local.sh -- train", "give --workdir"),
        ("local.sh -- train --workdir=gs://bucket/x", "cannot write to a bucket"),
        ("slurm.sh -- train --workdir s3://bucket/x", "cannot write to a bucket"),
        ("tpu_pod.sh --tpu=pod --zone=z -- train --workdir=gs://bucket/x", "cannot write to a bucket"),
        ("slurm.sh --gpus-per-node=h100 -- --workdir=x", "N or TYPE:N"),
        ("slurm.sh --gpus-per-node=h100:2,a100:2 -- --workdir=x", "N or TYPE:N"),
        ("slurm.sh --gpus-per-node=h100:2 --gpus-per-task=a100:1 -- --workdir=x", "one type"),
        ("slurm.sh --gpus-per-task=0 -- --workdir=x", "whole number from 1"),
        ("slurm.sh --ntasks-per-node=1+1 -- --workdir=x", "whole number from 1"),
        ("slurm.sh --gres=gpu:h100:1,gpu:a100:1 -- --workdir=x", "GPUs once"),
        ("slurm.sh --gres=gpu:2 --gpus-per-node=4 -- --workdir=x", "different numbers"),
        ("slurm.sh --gpus-per-node=2 --ntasks-per-node=3 -- --workdir=x", "too few"),
        ("slurm.sh --gpus-per-node=2 --gpus-per-task=4 -- --workdir=x", "too few"),
        ("slurm.sh --gpus-per-node=4 --gpus-per-task=3 -- --workdir=x", "must be its 4 GPUs"),
        ("slurm.sh --gpus=8 -- --workdir=x", "instead of --gpus"),
        ("slurm.sh --ntasks=8 -- --workdir=x", "instead of --ntasks"),
        ("slurm.sh --ntasks-per-gpu=1 -- --workdir=x", "--ntasks-per-gpu is not supported"),
        ("slurm.sh --cpus-per-gpu=4 -- --workdir=x", "use --cpus-per-task"),
        ("tpu_pod.sh --tpu=pod -- --workdir=x", "give --tpu and --zone"),
    ],
)
def test_a_mistake_gives_one_line(shell, command, message):
    script, *options = command.split()
    done = shell(ROOT / "launch" / script, *options)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert message in done.stderr.decode()


@pytest.mark.parametrize(
    ("options", "gpus", "tasks", "cpus"),
    [
        ("", ["--gpus-per-node=1"], 1, 8),
        ("--gpus-per-node=h100:4", ["--gpus-per-node=h100:4"], 4, 8),
        ("--gpus-per-node=4 --ntasks-per-node=1", ["--gpus-per-node=4"], 1, 32),
        ("--gpus-per-node=4 --gpus-per-task=2 --cpus-per-task=3", ["--gpus-per-node=4"], 2, 3),
        ("--gpus-per-task=a100:1 --ntasks-per-node=4", ["--gpus-per-node=a100:4"], 4, 8),
        ("--gpus-per-task=2", ["--gpus-per-node=2"], 1, 16),
        ("--ntasks-per-node=2", ["--gpus-per-node=2"], 2, 8),
        ("--gres=gpu:4", ["--gres=gpu:4"], 4, 8),
        ("--gres=gpu:2080ti", ["--gres=gpu:2080ti"], 1, 8),
        ("--gres=tmp:9G,gpu:1g.10gb:2", ["--gres=tmp:9G,gpu:1g.10gb:2"], 2, 8),
        ("--gres=tmp:9G --gpus-per-node=2", ["--gpus-per-node=2", "--gres=tmp:9G"], 2, 8),
        ("--nodes=2 --gpus-per-node=4 --gpus=8 --ntasks=8", ["--gpus-per-node=4"], 4, 8),
        ("--gpus-per-node=0", [], 1, 8),
        ("--gpus-per-node=0 --ntasks-per-node=3", [], 3, 8),
    ],
)
def test_slurm_is_asked_for_gpus_by_the_node(shell, tmp_path, options, gpus, tasks, cpus):
    done = shell(ROOT / "launch/slurm.sh", *options.split(), "--", "--workdir=x")
    assert done.returncode == 0, done.stderr
    asked = (tmp_path / "options").read_text().partition("--wrap")[0].split()
    last = dict(word.partition("=")[::2] for word in asked)
    assert [word for word in asked if word.startswith(("--gpu", "--gres"))] == gpus
    assert (last["--ntasks-per-node"], last["--cpus-per-task"]) == (str(tasks), str(cpus))
    assert (tmp_path / "environment").read_text() == f"{tmp_path}/ifr_jax-me\n"


@pytest.mark.parametrize("planted", ["nothing", "an open folder", "a link", "another user's folder"])
def test_slurm_takes_a_cache_that_only_the_user_can_have_filled(shell, tmp_path, planted):
    usual = tmp_path / "ifr_jax-me"
    if planted == "a link":
        usual.symlink_to(tmp_path / "bin")
    elif planted != "nothing":
        usual.mkdir()
        usual.chmod(0o777 if planted == "an open folder" else 0o700)
    if planted == "another user's folder":
        stand_in(tmp_path, "id", f"echo {os.getuid() + 1}")
    assert shell(ROOT / "launch/slurm.sh", "--", "--workdir=x").returncode == 0
    cache = tmp_path / (tmp_path / "environment").read_text().strip()
    assert (cache == usual) == (planted == "nothing") and cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("option", ["--gpu-bind=closest", "--tres-per-task=cpu=4", "--ntasks=2", "--exclusive"])
def test_other_options_reach_sbatch(shell, tmp_path, option):
    done = shell(ROOT / "launch/slurm.sh", "--gpus-per-node=4", option, "--", "--workdir=x")
    assert (done.returncode, done.stderr) == (0, b"")
    assert option in (tmp_path / "options").read_text().split()


def test_idle_gpus_are_warned_of(shell):
    done = shell(ROOT / "launch/slurm.sh", "--gpus-per-node=8", "--ntasks-per-node=3", "--", "--workdir=x")
    assert done.returncode == 0
    assert b"leaves 2 of its 8 GPUs idle" in done.stderr


class Pod:
    """A pod of one host, whose jobs run until they are told to finish."""

    def __init__(self, folder, surroundings):
        self.folder, self.surroundings, self.launchers = folder, surroundings, []
        stand_in(folder, "ifr", LONG_JOB)
        (folder / "started").touch()

    def launch(self, *words):
        command = [*POD, *(words or ["--", *ARGUMENTS])]
        self.launchers.append(subprocess.Popen(command, **self.surroundings, text=True, start_new_session=True))
        return self.launchers[-1]

    def launch_and_wait_for_the_job(self):
        launcher = self.launch()
        assert launcher.stderr.readline() == "progress\n"
        return launcher

    def jobs(self):
        return [int(line) for line in (self.folder / "started").read_text().split()]

    def finish(self, status):
        (self.folder / "finish").write_text(str(status))


def outcome(launcher):
    printed, _ = launcher.communicate(timeout=WAIT_SECONDS)
    return launcher.returncode, printed


@pytest.fixture
def pod(tmp_path, surroundings):
    yield (pod := Pod(tmp_path, surroundings))
    pod.finish(0)
    for launcher in pod.launchers:
        with launcher, contextlib.suppress(ProcessLookupError):
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)


@needs_linux
@pytest.mark.parametrize(
    "meanwhile",
    ["(sleep 1; echo 3 > finish) &", "echo 3 > finish; flock .ifr_jax/launches/*/latest/alive true"],
    ids=["still running", "finished"],
)
def test_a_job_survives_a_dropped_connection_and_is_not_repeated(pod, tmp_path, meanwhile):
    stand_in(tmp_path, "gcloud", DROPPING_GCLOUD)
    (tmp_path / "meanwhile").write_text(meanwhile)
    assert outcome(pod.launch()) == (3, "table\n")
    assert len(pod.jobs()) == 1


@needs_linux
def test_a_repeated_command_does_not_restart_a_killed_job(pod, tmp_path):
    stand_in(tmp_path, "gcloud", DROPPING_GCLOUD)
    (tmp_path / "meanwhile").write_text("kill -KILL -$(cat .ifr_jax/launches/*/latest/pid)")
    assert outcome(pod.launch()) == (1, "")
    assert len(pod.jobs()) == 1


@needs_linux
def test_launching_again_follows_the_running_job_and_refuses_another(pod):
    os.killpg(pod.launch_and_wait_for_the_job().pid, signal.SIGKILL)
    other = pod.launch("--", "--workdir=other")
    assert "another job is running" in other.stderr.readline()
    assert outcome(other) == (2, "")

    again = pod.launch()
    assert "running already" in again.stderr.readline()
    pod.finish(0)
    assert outcome(again) == (0, "table\n")
    assert len(pod.jobs()) == 1


@needs_linux
def test_launches_at_the_same_moment_start_one_job(pod):
    launchers = [pod.launch() for _ in range(4)]
    assert sum(launcher.stderr.readline() == "progress\n" for launcher in launchers) == 1
    pod.finish(0)
    assert {outcome(launcher) for launcher in launchers} == {(0, "table\n")}
    assert len(pod.jobs()) == 1


@needs_linux
@pytest.mark.parametrize(("end", "status"), [("finished", 0), ("255", 1), ("stopped", 143), ("preempted", 1)])
def test_a_launch_after_the_end_of_a_job_starts_anew(pod, end, status):
    first = pod.launch_and_wait_for_the_job()
    if end == "stopped":
        assert outcome(pod.launch("--stop")) == (0, "")
    elif end == "preempted":
        os.killpg(os.getpgid(*pod.jobs()), signal.SIGKILL)
    else:
        pod.finish(0 if end == "finished" else 255)
    assert outcome(first)[0] == status

    pod.finish(7)
    assert outcome(pod.launch()) == (7, "table\n")
    assert len(pod.jobs()) == 2
    assert outcome(pod.launch("--stop")) == (0, "")
