"""The cache of features on disk: one SQLite file for each backbone and preprocessing, keyed by images' hashes."""

import contextlib
import hashlib
import logging
import sqlite3
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ifr_jax.core.method import Needs
from ifr_jax.core.outputs import MAPS, Readout
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import HASH_BYTES, Source
from ifr_jax.features.embedder import View, views_of
from ifr_jax.runtime.compilation import cache_folder
from ifr_jax.runtime.devices import chunks, in_threads, num_readers
from ifr_jax.storage.cache_folder import FEATURES, evict, own_folder, size_limit

VERSION = 4
"""Part of every file's name. Raise it when decoding, augmentation or the table's layout changes. Older files go."""

_REMEDY = "set cache_dir or IFR_JAX_CACHE"
_LOCK_SECONDS = 600  # How long to wait for another process.
_OWNER_ONLY = 0o600
_KEYS_AT_ONCE = 4096  # The file is locked once for so many, and not for each.
_STAMPS_AT_ONCE = 256
_DELETE_OLDEST = """
    WITH earlier AS (SELECT rowid AS id, sum(length(data)) OVER (ORDER BY rowid) - length(data) AS bytes FROM features)
    DELETE FROM features WHERE rowid IN (SELECT id FROM earlier WHERE bytes < ?)"""
_HASH = "hash"  # The kind of entry that leads from the hash of a file's stamp to that of its content.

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


class CacheError(InputError):
    """The cache cannot be used, though the input is sound."""


class _DamageError(CacheError):
    pass


class FeatureCache:
    """Bytes, by the kind of feature and the hash of an image's content. Threads and processes can share it."""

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

    def holds(self, kind: str, keys: Sequence[bytes]) -> list[bool]:
        """Tells for each key whether it has an entry."""
        return [row is not None for row in self._select("1", kind, keys)]

    def read(self, kind: str, keys: Sequence[bytes]) -> list[bytes | None]:
        """Returns each key's entry, or None if it has none."""
        rows = self._select("checksum, data", kind, keys)
        # SQLite checks its own structure but not values, and reads a page that was cut short as zeros.
        if not all(isinstance(data, bytes) and checksum == zlib.crc32(data) for checksum, data in filter(None, rows)):
            raise self.damage("an entry has changed")
        return [row and row[1] for row in rows]

    def write(self, entries: Iterable[tuple[str, bytes, bytes]]) -> None:
        """Stores (kind, image, data) entries: all of them or, if interrupted, none."""
        rows = [(kind, image, zlib.crc32(data), data) for kind, image, data in entries]
        with self._guarded(), self._database:
            self._database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)

    def damage(self, cause: object) -> CacheError:
        """Returns the error on which `repairing` empties the cache."""
        return _DamageError(f"The feature cache {self._path} is damaged ({cause}); check the disk, or {_REMEDY}.")

    def close(self) -> None:
        """Ends the work, and brings the cache within its limit. Other files go first, and then the oldest rows."""
        with contextlib.suppress(CacheError), self._guarded(), contextlib.closing(self._database), self._database:
            if excess := evict(self._folder, self._path):
                self._database.execute(_DELETE_OLDEST, (excess,))

    def _select(self, columns: str, kind: str, keys: Sequence[bytes]) -> list[Any]:
        query, rows = f"SELECT {columns} FROM features WHERE kind = ? AND image = ?", []
        for some in chunks(keys, _KEYS_AT_ONCE):
            with self._guarded(), self._database:
                self._database.execute("BEGIN")
                rows += [self._database.execute(query, (kind, key)).fetchone() for key in some]
        return rows

    def _open(self) -> None:
        with self._guarded():
            for version in range(1, VERSION):
                for outdated in own_folder(self._path.parent).glob(f"v{version}-{'?' * 32}.sqlite"):
                    outdated.unlink(missing_ok=True)
            self._path.touch(_OWNER_ONLY)
            self._database = sqlite3.connect(self._path, timeout=_LOCK_SECONDS, check_same_thread=False)
            self._inode = self._path.stat().st_ino
            if not self._path.stat().st_size:
                self._database.execute("PRAGMA auto_vacuum = FULL")  # So that deleting rows shrinks the file.
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS features "
                "(kind TEXT, image BLOB, checksum INTEGER, data BLOB, PRIMARY KEY (kind, image))"
            )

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
        self.is_known, self._is_sought, self._is_stamped = np.zeros((3, num_images), bool)
        self.contents, self._stamps = np.zeros((2, num_images, HASH_BYTES), np.uint8)

    def of(self, images: Images) -> list[bytes]:
        """Returns the hash of each image's content."""
        return _as_keys(self.contents[images])

    def recall(self, images: np.ndarray) -> Iterator[int]:
        """Finds in the cache the hashes of the files that have not changed. Yields counts, for a progress bar."""

        def recall_some(some: list[int]) -> int:
            stamps = {image: stamp for image in some if (stamp := self._source(image).pixel_stamp())}
            keys = [hashlib.sha256(ascii(stamp).encode()).digest()[:HASH_BYTES] for stamp in stamps.values()]
            for image, key, content in zip(stamps, keys, self._cache.read(_HASH, keys), strict=True):
                self._stamps[image], self._is_stamped[image] = np.frombuffer(key, np.uint8), True
                if content is not None:
                    self.set(image, content)
            self._is_sought[some] = True
            return len(some)

        unsought = images[~self._is_sought[images]].tolist()
        return in_threads(recall_some, chunks(unsought, _STAMPS_AT_ONCE), num_readers())

    def set(self, image: int, content_hash: bytes) -> None:
        self.contents[image], self.is_known[image] = np.frombuffer(content_hash, np.uint8), True

    def entries(self, images: Images) -> list[tuple[str, bytes, bytes]]:
        """Returns the entries to write to the cache, so that a later `recall` finds these images' hashes."""
        stamped = np.asarray(images, int)[self._is_stamped[images]]
        pairs = zip(_as_keys(self._stamps[stamped]), self.of(stamped), strict=True)
        return [(_HASH, stamp, content) for stamp, content in pairs]


def _as_keys(rows: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in rows]
