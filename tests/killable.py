"""The `ifr` command, but killed by SIGKILL at the point that $KILL_AT names, as POINT:COUNT.

Its last line on standard error counts the images that it embedded and names the programs that it compiled.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import sys

from jax._src import compiler

from ifr_jax.cli.main import main
from ifr_jax.evaluation import resuming
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.embedder import Embedder
from ifr_jax.runtime import devices
from ifr_jax.storage import files

point, _, count = os.environ.get("KILL_AT", "").partition(":")
calls, work = itertools.count(1), {"embedded": [], "compiled": []}


def reach(name):
    if name == point and next(calls) == int(count):
        os.kill(os.getpid(), signal.SIGKILL)


class HalfWriting:
    """A file that can be killed with half of its content on the disk."""

    def __init__(self, file, path):
        self.file, self.point = file, "part" if path.name.endswith(".json.gz") else path.stem

    def __getattr__(self, name):
        return getattr(self.file, name)

    def write(self, content):
        self.file.write(content[: len(content) // 2])
        self.file.flush()
        reach(self.point)
        self.file.write(content[len(content) // 2 :])


@contextlib.contextmanager
def replacing(path, original=files.replacing):
    with original(path) as file:
        yield HalfWriting(file, path)


def open_cache(cache, original=FeatureCache._open):
    original(cache)
    cache._database.execute("PRAGMA cache_size = 1")  # So that uncommitted pages reach the file.
    cache._database.set_trace_callback(lambda sql: sql.startswith("INSERT") and reach("cache"))


def embed(embedder, pixels, *rest, original=Embedder.__call__):
    work["embedded"].append(len(pixels))
    return original(embedder, pixels, *rest)


def note_miss(name, key):
    work["compiled"].append(name)


if __name__ == "__main__":
    files.replacing, devices.CPU = replacing, dataclasses.replace(devices.CPU, light_episodes_per_batch=1)
    FeatureCache._open, resuming._MAX_SHARE_UNSTORED = open_cache, 0
    Embedder.__call__, compiler.log_persistent_cache_miss = embed, note_miss
    status = main()
    print("\n" + json.dumps(work), file=sys.stderr)
    sys.exit(status)
