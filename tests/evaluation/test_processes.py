"""Real processes: on several devices, on two hosts over loopback, and killed."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from ifr_jax.evaluation.workdir import read_runs
from tests.samples import ROOT, write_classes

pytestmark = pytest.mark.slow

CONFIG = """
from ml_collections import ConfigDict
from ifr_jax.methods import IFR
from tests.samples import OneLayer

def get_config():
    live = IFR(alpha=0.5, init_scale=1.0, init="xavier", num_steps=2, augmentations=("flip",))
    settings = {"datasets": "a,b", "protocol": "3way2shot", "num_episodes": 7, "methods": "ncc,live"}
    return ConfigDict({**settings, "backbone": OneLayer(), "variants": {"live": live}})
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "config.py").write_text(CONFIG)
    for seed, name in enumerate("ab"):
        write_classes(home / name, dict.fromkeys("uvwxyz", 7), seed)
    return home


@pytest.fixture(scope="module")
def start(home):
    started = []

    def start(workdir, *flags, cache=None, **environment):
        command = ["evaluate", "--config=config.py", f"--workdir={workdir}", *flags]
        environment |= {"IFR_JAX_CACHE": f"{cache or workdir}-cache", "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", "tests.killable", *command],
                cwd=home,
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()


def finish(process, status=0):
    printed, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return printed, errors


def joining(count=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [(f"--coordinator=127.0.0.1:{port}", f"--num-processes={count}", f"--process-id={i}") for i in range(count)]


def work_in(errors):
    """Returns what a process embedded and compiled, given its standard error."""
    return json.loads(errors.splitlines()[-1])


def outcome(workdir):
    """Returns all that a run leaves, apart from its hardware."""
    summary = json.loads((workdir / "summary.json").read_bytes())
    del summary["hardware"]
    files = [path.suffix for path in sorted(workdir.rglob("*"))]
    return summary, (workdir / "episodes.csv").read_bytes(), set(read_runs(workdir)[0].results), files


def hardware(workdir):
    found = json.loads((workdir / "summary.json").read_bytes())["hardware"]
    return found["num_processes"], found["num_devices"]


@pytest.fixture(scope="module")
def unbroken(home, start):
    (home / "unbroken.log").write_text(finish(start("unbroken"))[1], encoding="utf-8")
    *_, results, _ = found = outcome(home / "unbroken")
    assert len(results) == 28 and len({result.accuracy for result in results}) > 4
    return found


def test_three_hosts_with_two_devices_agree_with_one_and_embed_what_it_would(home, start, unbroken):
    hosts = [start("three", *flags, cache=f"three{i}", JAX_NUM_CPU_DEVICES="2") for i, flags in enumerate(joining(3))]
    printed, errors = zip(*map(finish, hosts), strict=True)
    assert ["live - ncc" in text for text in printed] == [True, False, False]
    assert hardware(home / "three") == (3, 6)
    assert outcome(home / "three") == unbroken
    alone, *shares = (sum(work_in(text)["embedded"]) for text in ((home / "unbroken.log").read_text(), *errors))
    assert alone <= sum(shares) <= 1.2 * alone and max(shares) < alone / 2


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(home, start, unbroken):
    stored = []
    for point in ("cache:3", "part:5", "episodes:1"):
        finish(start("killed", KILL_AT=point), -signal.SIGKILL)
        stored.append(len(read_runs(home / "killed")[0].results))
    assert stored == [0, 3, 28]
    assert not (home / "killed" / "episodes.csv").exists()
    _, errors = finish(start("killed"))
    assert "Continuing from 28 stored results" in errors and "damaged" not in errors
    assert outcome(home / "killed") == unbroken


def test_one_host_continues_when_one_of_two_was_killed(home, start, unbroken):
    first, second = joining()
    survivor, victim = start("lost", *first), start("lost", *second, KILL_AT="part:4")
    finish(victim, -signal.SIGKILL)
    survivor.terminate()  # As a scheduler would. Left alone, it fails when JAX misses the other's heartbeat.
    survivor.communicate(timeout=300)
    assert survivor.returncode != 0
    assert sum(result.episode % 2 for result in read_runs(home / "lost")[0].results) == 2
    finish(start("lost"))
    assert outcome(home / "lost") == unbroken


def test_hosts_that_do_not_share_a_workdir_both_stop_at_once(start):
    hosts = [start(f"apart{i}", *flags) for i, flags in enumerate(joining())]
    (_, first), (_, second) = (finish(host, status=2) for host in hosts)
    assert "Process 1 failed" in first and "Not every host sees workdir" in second
    assert "embedding" not in first + second


def test_the_accelerators_policy_gives_the_same_and_resumes_without_compiling(home, start, unbroken):
    settings = {"IFR_JAX_POLICY": "accelerator", "JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": "forced-jax"}
    finish(start("forced", KILL_AT="part:5", **settings), -signal.SIGKILL)
    assert 14 <= len(read_runs(home / "forced")[0].results) < 28
    assert work_in(finish(start("forced", **settings))[1]) == {"embedded": [], "compiled": []}
    assert hardware(home / "forced") == (1, 2)
    assert outcome(home / "forced") == unbroken


def test_a_damaged_image_on_one_host_stops_both(home, start):
    broken = write_classes(home / "broken", dict.fromkeys("uvw", 3))
    (broken / "u" / "1.png").write_bytes((broken / "u" / "1.png").read_bytes()[:60])
    hosts = [start("damaged", "--config.datasets=broken", *own, cache=f"damaged{i}") for i, own in enumerate(joining())]
    (_, first), (_, second) = (finish(host, status=2) for host in hosts)
    assert "Process 1 failed" in first and "Cannot read image" in second
