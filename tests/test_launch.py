"""The launchers, with stand-ins for the programs that they call."""

import os
import subprocess

import pytest

from tests.samples import ROOT

ARGUMENTS = ["--config=table1", "--config.data_dir=it's $(touch ran) `x` \\ ; & é\n*", "--workdir=gs://bucket/a b"]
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
        "--nodes=2 --gpus-per-node=4 --ntasks-per-node=4 --job-name=ifr --requeue",
    ),
    "tpu_pod.sh": (["--tpu=pod", "--zone=z", "--venv=."], ["--detect-cluster"], "options", "pod --zone=z --worker=all"),
}


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, body in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}", "USER": "me"}
    return lambda *command: subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("script", LAUNCHES)
def test_arguments_arrive_unchanged_and_a_dry_run_prints_the_same_command(shell, tmp_path, script, dry):
    options, added, file, text = LAUNCHES[script]
    done = shell(ROOT / "launch" / script, *["--dry-run"] * dry, *options, "--", *ARGUMENTS)
    if dry:
        assert os.listdir(tmp_path) == ["bin"]
        done = shell("sh", "-c", done.stdout)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "called").read_bytes().decode().split("\0") == ["evaluate", *added, *ARGUMENTS, ""]
    assert text in (tmp_path / file).read_text()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("local.sh", "give --workdir"),
        ("local.sh --config=table1 --workdir=x", "go after --"),
        ("slurm.sh --config=table1 --workdir=x", "go after --"),
        ("slurm.sh --nodes=two -- --workdir=x", "--nodes must be a whole number"),
        ("tpu_pod.sh --tpu=pod -- --workdir=x", "give --tpu and --zone"),
    ],
)
def test_a_mistake_gives_one_line(shell, command, message):
    script, *options = command.split()
    done = shell(ROOT / "launch" / script, *options)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert message in done.stderr.decode()
