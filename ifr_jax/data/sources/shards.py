"""The records in a TFDS dataset's files, in each of its formats. Damage raises an `OSError`."""

import contextlib
import functools
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ifr_jax.data.sources import tfrecord
from ifr_jax.data.sources.indexes import cache_key
from ifr_jax.errors import InputError, first_line
from ifr_jax.storage import files
from ifr_jax.storage.paths import is_remote


class Shard:
    """One file, here a TFRecord. A record's address is two numbers whose meaning depends on the format."""

    def __init__(self, file: files.File, cache_dir: Path | None) -> None:
        self.file, self._cache_dir, self._lock = file, cache_dir, threading.Lock()

    @functools.cached_property
    def stamp(self) -> str | None:
        return files.stamp(self.file.path)

    def scan(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields each record's address and payload."""
        return tfrecord.scan(self.file)

    def read(self, first: int, second: int, /) -> bytes:
        return tfrecord.read(self.file, first, second)

    def _local_path(self) -> str:
        """For the formats whose libraries open a file themselves."""
        if not is_remote(self.file.path):
            return self.file.path
        if self._cache_dir is None:
            raise InputError(f"{self.file.path} must be copied to a local disk to be read; set cache_dir.")
        with self._lock:
            return _cached_copy(self._cache_dir, self.file)


class _ArrayRecord(Shard):
    def scan(self) -> Iterator[tuple[int, int, bytes]]:
        with self._reader("") as reader:
            for row in range(reader.num_records()):
                yield row, 0, reader.read()

    def read(self, row: int, _: int, /) -> bytes:
        with self._reader("readahead_buffer_size:0,max_parallelism:0,index_storage_option:offloaded") as reader:
            return reader.read([row])[0]

    @contextlib.contextmanager
    def _reader(self, options: str) -> Iterator[Any]:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError as error:  # TFDS brings it only on Linux.
            raise InputError(f"Reading {self.file.path} needs a package: run `pip install array-record`.") from error

        path = self._local_path()
        with _as_os_error(), contextlib.closing(ArrayRecordReader(path, options)) as reader:
            yield reader


class _Parquet(Shard):
    def scan(self) -> Iterator[tuple[int, int, bytes]]:
        with self._reader() as reader:
            for group in range(reader.num_row_groups):
                for row, payload in enumerate(reader.read_row_group(group, use_threads=False)["data"].to_pylist()):
                    yield group, row, payload

    def read(self, group: int, row: int, /) -> bytes:
        with self._reader() as reader:
            return reader.read_row_group(group, use_threads=False)["data"][row].as_py()

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        path = self._local_path()
        with _as_os_error(), ParquetFile(path) as reader:
            yield reader


def _cached_copy(cache_dir: Path, source: files.File) -> str:
    """Returns the path of a copy of a file in a bucket, and fetches it unless it is there."""
    path = cache_dir / "shards" / cache_key(source)
    if not (path.exists() and path.stat().st_size == source.size):
        with files.stream(source.path) as remote, files.replacing(path) as file:
            shutil.copyfileobj(remote, file)
    return str(path)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError) as error:
        raise OSError(first_line(error)) from error


FORMATS = {"array_record": _ArrayRecord, "parquet": _Parquet, "tfrecord": Shard}
