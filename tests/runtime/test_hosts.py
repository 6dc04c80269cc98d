"""What a process settles as it joins a run: its GPUs, how long it waits for the others, and its cache."""

import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import platformdirs
import pytest

from ifr_jax.errors import InputError
from ifr_jax.runtime import hosts
from ifr_jax.runtime.compilation import cache_folder, cache_programs
from tests.samples import ROOT

ALL = []
TIMEOUT = "--xla_cpu_collective_timeout_seconds"
LATE_HOST = """
import sys, time
from ifr_jax.runtime import hosts

coordinator, process_id, seconds = sys.argv[1], int(sys.argv[2]), sys.argv[3]
hosts.XLA_FLAGS = [flag.replace(str(hosts._MEETING_SECONDS), seconds) for flag in hosts.XLA_FLAGS]
hosts.connect(coordinator, 2, process_id, detect=False)
time.sleep(8 * process_id)
try:
    print("met", hosts.gather(process_id))
except Exception as error:
    print(error)
"""


def slurm(tasks, visible=None, **others):
    """Returns the environment of each task on the first node."""
    common = {f"SLURM_{name.upper()}": value for name, value in others.items()} | {"SLURM_STEP_TASKS_PER_NODE": tasks}
    return seeing(visible, [common | {"SLURM_LOCALID": str(rank)} for rank in range(int(tasks[0]))])


def open_mpi(size, visible=None, **others):
    common = others | {"OMPI_COMM_WORLD_LOCAL_SIZE": str(size)}
    return seeing(visible, [common | {"OMPI_COMM_WORLD_LOCAL_RANK": str(rank)} for rank in range(size)])


def seeing(visible, environments):
    return [environment | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}) for environment in environments]


LAYOUTS = {
    "no scheduler": ([{"CUDA_VISIBLE_DEVICES": "0,1"}], [None]),
    "a batch script without srun": ([{"SLURM_LOCALID": "0", "SLURM_GPUS_ON_NODE": "4"}], [None]),
    "a task for each GPU": (slurm("4(x2)", "0,1,2,3", gpus_on_node="4"), [[0], [1], [2], [3]]),
    "a task for each node": (slurm("1(x2)", "0,1,2,3", gpus_on_node="4"), [ALL]),
    "two GPUs to a task": (slurm("2", "0,1,2,3", gpus_on_node="4"), [[0, 1], [2, 3]]),
    "part of a node": (slurm("2", "2,5"), [[0], [1]]),
    "GPUs by name": (slurm("2", "GPU-1f,GPU-2e"), [[0], [1]]),
    "only a count of GPUs": (slurm("2", gpus_on_node="4"), [[0, 1], [2, 3]]),
    "a GPU left over": (slurm("3", "0,1,2,3"), [[0], [1], [2]]),
    "a node with fewer tasks": (slurm("1,2(x3)", "0,1"), [[0]]),
    "--gpus-per-task=1": (slurm("4", "0", gpus_per_task="1"), [ALL] * 4),
    "--gpus-per-task=2": (slurm("2", "0,1", gpus_per_task="2"), [ALL] * 2),
    "--gpus-per-task=h100:2": (slurm("2", "0,1", gpus_per_task="h100:2"), [ALL] * 2),
    "--gpus-per-task=2 --gpu-bind=none": (slurm("2", "0,1,2,3", gpus_per_task="2"), [[0, 1], [2, 3]]),
    "--tres-per-task": (slurm("2", "0,1", tres_per_task="cpu=8,gres/gpu:h100=2"), [ALL] * 2),
    "--tres-per-task with colons": (slurm("2", "0,1", tres_per_task="gres:gpu:2"), [ALL] * 2),
    "--tres-per-task without GPUs": (slurm("2", "0,1", tres_per_task="cpu=2"), [[0], [1]]),
    "--gpu-bind=single:1": (slurm("4", "0"), [[0]] * 4),
    "--gpu-bind=per_task:2": (slurm("2", "0,1", gpus_on_node="4"), [ALL] * 2),
    "--gpu-bind=closest": (slurm("4", "0,1", gpus_on_node="4"), [[0], [1], [0], [1]]),
    "a rank for each node": (open_mpi(1), [ALL]),
    "ranks and unlisted GPUs": (open_mpi(2), [[0], [1]]),
    "two GPUs to a rank": (open_mpi(2, "4,5,6,7"), [[0, 1], [2, 3]]),
    "ranks that a wrapper has bound": (open_mpi(2, "3"), [[0], [0]]),
    "AMD's GPUs": (open_mpi(2, ROCR_VISIBLE_DEVICES="0,1,2,3"), [[0, 1], [2, 3]]),
    "mpirun in a SLURM job": (open_mpi(2, **slurm("1", "0,1", gpus_per_task="2")[0]), [[0], [1]]),
    "the user's choice": (open_mpi(1, "0,1,2,3", JAX_LOCAL_DEVICE_IDS="1,3"), [[1, 3]]),
}


@pytest.mark.parametrize(("environments", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_process_takes_its_share_of_the_gpus(environments, expected):
    assert [hosts.local_device_ids(environment) for environment in environments] == expected


@pytest.fixture
def initialize(monkeypatch):
    """Stands in for JAX's, so that no cluster is looked for, in an environment that is put back afterwards."""
    monkeypatch.setattr(jax.distributed, "initialize", stand_in := mock.create_autospec(jax.distributed.initialize))
    before = jax.config.jax_enable_preemption_service
    with mock.patch.dict(os.environ):
        yield stand_in
    jax.config.update("jax_enable_preemption_service", before)


def test_jax_is_given_the_gpus_and_the_flags(initialize):
    os.environ.update(slurm("2", "0,1,2,3")[1], XLA_FLAGS=f"{TIMEOUT}=5")
    hosts.connect(None, None, None, detect=True)
    assert initialize.call_args.kwargs["local_device_ids"] == [2, 3]
    assert os.environ["XLA_FLAGS"].split() == [*hosts.XLA_FLAGS, f"{TIMEOUT}=5"]


@pytest.mark.parametrize(("name", "value"), [("JAX_LOCAL_DEVICE_IDS", "0-3"), ("XLA_FLAGS", "no such file")])
def test_a_bad_variable_is_named(initialize, name, value):
    os.environ[name] = value
    with pytest.raises(InputError, match=f"{name} must"):
        hosts.connect("127.0.0.1:7777", 2, 0, detect=False)
    initialize.assert_not_called()


def test_flags_in_a_file_are_kept(tmp_path):
    (tmp_path / "flags").write_text(f"{TIMEOUT}=5\n")
    assert hosts.xla_flags(str(tmp_path / "flags")).split() == [*hosts.XLA_FLAGS, f"{TIMEOUT}=5"]


def test_the_docs_give_python_users_the_same_flags():
    assert " ".join(hosts.XLA_FLAGS) in (ROOT / "docs/clusters.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "users", "expected"),
    [
        (hosts._MEETING_SECONDS, "", "met [0, 1]"),
        (4, "", "Timed out waiting 4000ms"),
        (hosts._MEETING_SECONDS, f"{TIMEOUT}=4", "Timed out waiting 4000ms"),
    ],
    ids=["as it is", "shortened", "shortened by the user"],
)
def test_the_flag_governs_the_wait_for_a_late_host(ours, users, expected):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"XLA_FLAGS": users, "JAX_PLATFORMS": "cpu"}
    commands = [[sys.executable, "-c", LATE_HOST, coordinator, str(i), str(ours)] for i in (0, 1)]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        early, _ = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert expected in early


@pytest.mark.parametrize("source", ["default", "variable", "argument"])
def test_machines_that_share_a_folder_share_programs_but_not_features(monkeypatch, tmp_path, source):
    def folders_on(machine):
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
        with mock.patch.object(jax.config, "update") as update:
            cache_programs(chosen)
        settings = dict(call.args for call in update.call_args_list)
        return cache_folder(chosen), settings["jax_compilation_cache_dir"]

    shared = tmp_path / source
    chosen = str(shared) if source == "argument" else None
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name: str(tmp_path / "default"))
    monkeypatch.setenv("IFR_JAX_CACHE", "" if source == "default" else str(tmp_path / "variable"))
    programs = str(shared / "compiled")
    assert folders_on("node0") == folders_on("node1") == (shared, programs)

    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert folders_on("node0") == (shared / "hosts/node0", programs)
    assert folders_on("node1") == (shared / "hosts/node1", programs)
