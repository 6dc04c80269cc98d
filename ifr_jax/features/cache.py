"""The cache of features on disk: one SQLite file for each backbone and preprocessing, keyed by images' hashes.

Features are stored in blocks of rows, and found by an index in memory, so that an image costs no call of its own.
"""

import contextlib
import logging
import sqlite3
import tempfile
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ifr_jax.core.method import Needs
from ifr_jax.core.outputs import MAPS, Readout
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import HASH_BYTES, Source, as_keys, stamp_keys
from ifr_jax.features.embedder import View, views_of
from ifr_jax.runtime.compilation import cache_folder
from ifr_jax.runtime.kernels import runs_of
from ifr_jax.storage.cache_folder import FEATURES, evict, own_folder, size_limit

VERSION = 4
"""Part of every file's name. Raise it when decoding, augmentation or the table's layout changes. Older files go."""

_REMEDY = "set cache_dir or IFR_JAX_CACHE"
_LOCK_SECONDS = 600  # How long to wait for another process.
_OWNER_ONLY = 0o600
_BLOCK_BYTES = 2**18  # A block is read whole, for any one of its rows.
_PAGE_BYTES = 2**15  # SQLite asks the system for each page.
_STAMPS_AT_ONCE = 4096
_TABLES = """
    CREATE TABLE IF NOT EXISTS blocks
        (id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT, keys BLOB, checksum INTEGER, data BLOB);
    CREATE INDEX IF NOT EXISTS keys_by_kind ON blocks (kind, id, keys);
    CREATE TABLE IF NOT EXISTS notes (kind TEXT, key BLOB, checksum INTEGER, data BLOB, PRIMARY KEY (kind, key));"""
_DELETE_OLDEST = """
    WITH earlier AS (SELECT id, sum(length(data)) OVER (ORDER BY id) - length(data) AS bytes FROM blocks)
    DELETE FROM blocks WHERE id IN (SELECT id FROM earlier WHERE bytes < ?)"""
STAMPED = "hash"
"""The kind of row that leads from the hash of a file's stamp to that of its content."""

Result = TypeVar("Result")
Images = Sequence[int] | np.ndarray

_log = logging.getLogger(__name__)


class Column(NamedTuple):
    """One kind of feature: a readout of the images as they are, or of one augmented view of them."""

    readout: Readout
    view: View | None = None


class Request(NamedTuple):
    """A column of the images with these numbers."""

    readout: Readout
    images: np.ndarray
    view: View | None = None


def requests_for(needs: Needs, seed: int, support: np.ndarray, others: np.ndarray) -> list[Request]:
    """Returns what a method with these needs reads of a support's images, and of its queries or unlabelled images."""
    plain = Request(needs.representation, np.concatenate([support, others]))
    return [plain, *(Request(MAPS, support, view) for view in views_of(needs, seed))]


class Block(NamedTuple):
    """Rows [N, width] of one kind, and the hash [N, 16] that each is found by."""

    kind: str
    keys: np.ndarray
    rows: np.ndarray


class CacheError(InputError):
    """The cache cannot be used, though the input is sound."""


class _DamageError(CacheError):
    pass


class _Index:
    """Where the rows of one kind are, by the first half of their keys.

    It keeps a few sorted runs, each over twice as long as the next, so that adding a block is as quick as finding one.
    """

    def __init__(self) -> None:
        self.last_block, self._runs = 0, list[np.ndarray]()

    def add(self, blocks: Sequence[tuple[int, bytes]]) -> None:
        """Takes the number and the keys of each new block, in order."""
        numbers, keys = zip(*blocks, strict=True)
        sizes = np.array(list(map(len, keys))) // HASH_BYTES
        rows = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        run = np.stack([_first_halves(as_keys(b"".join(keys))), np.repeat(numbers, sizes), rows])
        while self._runs and self._runs[-1].shape[1] <= 2 * run.shape[1]:
            run = np.hstack([self._runs.pop(), run])
        self._runs.append(run.take(np.argsort(run[0], kind="stable"), axis=1))
        self.last_block = numbers[-1]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the block and the row [2, N] of each key's newest entry. Block 0 means that there is none."""
        sought, places = _first_halves(keys), np.zeros((2, len(keys)), np.int64)
        for run in self._runs:
            nearest = run[:, np.searchsorted(run[0], sought, side="right") - 1]
            places = np.where(nearest[0] == sought, nearest[1:], places)
        return places


def _first_halves(keys: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(keys).view("<i8")[:, 0]


class FeatureCache:
    """Rows of bytes, by their kind and a hash; and small notes, by any key. Threads and processes can share it."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        size_limit()  # A bad one is refused before the work, and not after it.
        self._folder, self._path = folder, folder / FEATURES / f"v{VERSION}-{fingerprint}.sqlite"
        self._lock = threading.Lock()
        self.repairing(self._open)

    def repairing(self, work: Callable[[], Result]) -> Result:
        """Does work that uses the cache. If the file proves damaged, empties it and does the work again."""
        try:
            return work()
        except _DamageError:
            _log.warning("The feature cache %s is damaged; its features will be computed again.", self._path)
        with self._guarded(), contextlib.suppress(FileNotFoundError):
            # Once it is closed, a file that another process has put in its place could be given the same number.
            is_replaced = self._path.stat().st_ino != self._inode
            self._database.close()  # Windows removes no file that is open.
            if not is_replaced:
                self._path.unlink()
        self._database.close()
        self._open()
        return work()

    def holds(self, kind: str, keys: np.ndarray) -> np.ndarray:
        """Tells for each key whether it has a row."""
        return self._find(kind, keys)[0] > 0

    def rows(self, kind: str, keys: np.ndarray) -> np.ndarray | None:
        """Returns the bytes [N, width] of one key or more, or None if any has no row."""
        blocks, places = self._find(kind, keys)
        order, rows = np.argsort(blocks, kind="stable"), None
        with self._guarded(), self._database:
            self._database.execute("BEGIN")  # The file is then locked once, and not for each block.
            for own in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
                query = "SELECT checksum, keys, data FROM blocks WHERE id = ?"
                if not (found := self._database.execute(query, blocks[own[:1]].tolist()).fetchone()):
                    self._indexes.clear()  # Another command may have evicted it.
                    return None
                stored_keys, data = self._checked(*found)
                stored = np.frombuffer(data, np.uint8).reshape(len(stored_keys) // HASH_BYTES, -1)
                if not np.array_equal(as_keys(stored_keys).take(places[own], axis=0, mode="clip"), keys[own]):
                    raise self.damage("its index has changed")
                rows = np.empty((len(keys), stored.shape[1]), np.uint8) if rows is None else rows
                rows[own] = stored[places[own]]
        return rows

    def add(self, blocks: Iterable[Block]) -> None:
        """Stores all the blocks or, if interrupted, none."""

        def entries(kind: str, keys: np.ndarray, rows: np.ndarray) -> Iterator[tuple[str, int, Any, Any]]:
            size = max(1, _BLOCK_BYTES // (rows[:1].nbytes + HASH_BYTES))
            for start in range(0, len(keys), size):
                parts = [np.ascontiguousarray(part[start : start + size]).data for part in (keys, rows)]
                yield kind, _checksum(*parts), parts[0], parts[1]

        ready = [entry for block in blocks for entry in entries(*block)]
        with self._guarded(), self._database:
            self._database.executemany("INSERT INTO blocks (kind, checksum, keys, data) VALUES (?, ?, ?, ?)", ready)

    def read(self, kind: str, keys: Sequence[bytes]) -> list[bytes | None]:
        """Returns each key's note, or None if it has none."""
        query = "SELECT checksum, key, data FROM notes WHERE kind = ? AND key = ?"
        with self._guarded(), self._database:
            self._database.execute("BEGIN")
            found = [self._database.execute(query, (kind, key)).fetchone() for key in keys]
        return [note and self._checked(*note)[1] for note in found]

    def write(self, notes: Iterable[tuple[str, bytes, bytes]]) -> None:
        """Stores notes (kind, key, data), in place of any earlier ones."""
        rows = [(kind, key, _checksum(key, data), data) for kind, key, data in notes]
        with self._guarded(), self._database:
            self._database.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?, ?, ?)", rows)

    def damage(self, cause: object) -> CacheError:
        """Returns the error on which `repairing` empties the cache."""
        return _DamageError(f"The feature cache {self._path} is damaged ({cause}); check the disk, or {_REMEDY}.")

    def close(self) -> None:
        """Ends the work, and brings the cache within its limit. Other files go first, and then the oldest rows."""
        with contextlib.suppress(CacheError), self._guarded(), contextlib.closing(self._database), self._database:
            if excess := evict(self._folder, self._path):
                self._database.execute(_DELETE_OLDEST, (excess,))

    def _find(self, kind: str, keys: np.ndarray) -> np.ndarray:
        query = "SELECT id, keys FROM blocks WHERE kind = ? AND id > ? ORDER BY id"
        with self._guarded():
            index = self._indexes[kind]
            if blocks := self._database.execute(query, (kind, index.last_block)).fetchall():
                if not all(isinstance(own, bytes) and own and len(own) % HASH_BYTES == 0 for _, own in blocks):
                    raise self.damage("its index has changed")
                index.add(blocks)
            return index.find(keys)

    def _checked(self, checksum: int, keys: bytes, data: bytes) -> tuple[bytes, bytes]:
        # SQLite checks its own structure but not values, and reads a page that was cut short as zeros.
        if not (isinstance(keys, bytes) and isinstance(data, bytes) and checksum == _checksum(keys, data)):
            raise self.damage("an entry has changed")
        return keys, data

    def _open(self) -> None:
        with self._guarded():
            for version in range(1, VERSION):
                for outdated in own_folder(self._path.parent).glob(f"v{version}-{'?' * 32}.sqlite"):
                    outdated.unlink(missing_ok=True)
            self._path.touch(_OWNER_ONLY)
            self._database = sqlite3.connect(self._path, timeout=_LOCK_SECONDS, check_same_thread=False)
            self._inode, self._indexes = self._path.stat().st_ino, defaultdict[str, _Index](_Index)
            if not self._path.stat().st_size:  # Deleting rows is to shrink the file.
                self._database.executescript(f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = FULL")
            self._database.executescript(_TABLES)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (OSError, sqlite3.OperationalError) as error:
            if getattr(error, "sqlite_errorname", None) == "SQLITE_READONLY_DBMOVED":  # Another command evicted it.
                raise self.damage(error) from error
            raise CacheError(
                f"Cannot use the feature cache {self._path} ({error}); free some space, or {_REMEDY}."
            ) from error
        except sqlite3.DatabaseError as error:
            raise self.damage(error) from error


def _checksum(keys: Any, data: Any) -> int:
    return zlib.crc32(data, zlib.crc32(keys))


def with_any_cache(fingerprint: str, work: Callable[[FeatureCache], Result]) -> Result:
    """Does work with the user's cache or, if that cannot be used, with one that lasts only as long as the work."""

    def work_in(folder: Path) -> Result:
        with contextlib.closing(FeatureCache(folder, fingerprint)) as cache:
            return work(cache)

    try:
        return work_in(cache_folder())
    except CacheError as error:
        _log.warning("Features are not kept for next time. %s", error)
    with tempfile.TemporaryDirectory() as scratch:
        return work_in(Path(scratch))


class Hashes:
    """The hashes of a collection's images. The cache remembers them, so that an unchanged file is not read again.

    Attributes:
        contents: A row of bytes for each image, which is its hash if `is_known` says so.
    """

    def __init__(self, source: Callable[[int], Source], num_images: int, cache: FeatureCache) -> None:
        self._source, self._cache = source, cache
        self.is_known, self._is_sought = np.zeros((2, num_images), bool)
        self.contents, self._stamps = np.zeros((2, num_images, HASH_BYTES), np.uint8)

    def of(self, images: Images) -> list[bytes]:
        """Returns the hash of each image's content."""
        return self.contents[images].view(f"V{HASH_BYTES}").ravel().tolist()

    def recall(self, images: np.ndarray) -> Iterator[int]:
        """Finds in the cache the hashes of the files that have not changed. Yields counts, for a progress bar."""
        for some in runs_of(images[~self._is_sought[images]], _STAMPS_AT_ONCE):
            self._stamps[some] = stamp_keys(self._source, some)
            stamped = some[self._stamps[some].any(axis=1)]
            held = stamped[self._cache.holds(STAMPED, self._stamps[stamped])]
            if len(held) and (contents := self._cache.rows(STAMPED, self._stamps[held])) is not None:
                self.set(held, contents)
            self._is_sought[some] = True
            yield len(some)

    def set(self, images: np.ndarray, contents: np.ndarray) -> None:
        self.contents[images], self.is_known[images] = contents, True

    def block(self, images: np.ndarray) -> Block:
        """Returns what to add to the cache, so that a later `recall` finds these images' hashes."""
        stamped = images[self._stamps[images].any(axis=1)]
        return Block(STAMPED, self._stamps[stamped], self.contents[stamped])
