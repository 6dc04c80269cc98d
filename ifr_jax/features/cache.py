"""Features on disk: one SQLite file for each backbone and preprocessing."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import platformdirs

from ifr_jax.core.errors import InputError

VERSION = 1
"""Part of every file's name. Raise it when decoding, augmentation or the table's layout changes."""


def cache_folder(chosen: str | os.PathLike[str] | None) -> Path:
    """Returns the chosen folder, or else `$IFR_JAX_CACHE`, or else the user's cache folder."""
    folder = chosen or os.environ.get("IFR_JAX_CACHE") or platformdirs.user_cache_dir("ifr_jax")
    return Path(os.path.expanduser(folder))


class FeatureCache:
    """Bytes, by the kind of feature and the hash of an image's content. Threads and processes can share it."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._path = folder / "features" / f"v{VERSION}-{fingerprint}.sqlite"
        self._lock = threading.Lock()
        with self._guarded():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=600, check_same_thread=False)
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS features (kind TEXT, image BLOB, data BLOB, PRIMARY KEY (kind, image))"
            )

    def has(self, kind: str, image: bytes) -> bool:
        with self._guarded():
            query = "SELECT 1 FROM features WHERE kind = ? AND image = ?"
            return self._database.execute(query, (kind, image)).fetchone() is not None

    def read(self, kind: str, images: Sequence[bytes]) -> list[bytes]:
        """Returns entries that are known to be there."""
        with self._guarded(), self._database:
            self._database.execute("BEGIN")  # Locks the file once, not for each entry.
            query = "SELECT data FROM features WHERE kind = ? AND image = ?"
            return [self._database.execute(query, (kind, image)).fetchone()[0] for image in images]

    def write(self, entries: Iterable[tuple[str, bytes, bytes]]) -> None:
        """Stores (kind, image, data) entries: all of them or, if interrupted, none."""
        with self._guarded(), self._database:
            self._database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", entries)

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (OSError, sqlite3.OperationalError) as error:
            raise InputError(
                f"Cannot use the feature cache {self._path} ({error}); free some space, or set cache_dir."
            ) from error
        except sqlite3.DatabaseError as error:
            raise InputError(f"The feature cache {self._path} is damaged ({error}); delete it.") from error
