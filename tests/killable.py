"""The `ifr` command, but killed by SIGKILL at the point that $KILL_AT names, as POINT:COUNT."""

import builtins
import itertools
import os
import signal
import sys

from ifr_jax.cli.main import main
from ifr_jax.evaluation import journal
from ifr_jax.features.cache import FeatureCache
from ifr_jax.storage import files

point, _, count = os.environ.get("KILL_AT", "").partition(":")
calls = itertools.count(1)


def reach(name):
    if name == point and next(calls) == int(count):
        os.kill(os.getpid(), signal.SIGKILL)


class HalfWriting:
    """A file that can be killed with half of its content on the disk."""

    def __init__(self, path, mode):
        self.file, self.name = builtins.open(path, mode), path.name  # noqa: SIM115

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.file.close()

    def __getattr__(self, name):
        return getattr(self.file, name)

    def write(self, content):
        self.file.write(content[: len(content) // 2])
        self.file.flush()
        reach("part" if ".json.gz" in self.name else self.name.split(".")[1])
        self.file.write(content[len(content) // 2 :])


def open_cache(cache, original=FeatureCache._open):
    original(cache)
    cache._database.execute("PRAGMA cache_size = 1")  # So that uncommitted pages reach the file.
    cache._database.set_trace_callback(lambda statement: statement.startswith("INSERT") and reach("cache"))


if __name__ == "__main__":
    files.open = lambda path, mode: (HalfWriting if mode == "wb" else builtins.open)(path, mode)
    FeatureCache._open, journal._MAX_SHARE_UNSTORED = open_cache, 0
    sys.exit(main())
