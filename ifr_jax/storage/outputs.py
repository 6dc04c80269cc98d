"""The one writer of the files that users ask for: tables, pages, pictures and exports.

A file appears whole or not at all. It replaces only a file that this program wrote, and that nobody has changed since.
Anything else is refused, unless `--overwrite` is given.

The proof is a receipt, which is the SHA-256 of the content. A folder of outputs keeps its receipts in the hidden file
`.ifr-written`, so they move with it. Those of single files are in the cache. A format that people do not edit, and that
names its maker, needs none.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

from ifr_jax.errors import InputError, first_few
from ifr_jax.storage import files
from ifr_jax.storage.cache_folder import RECEIPTS, own_folder, user_cache
from ifr_jax.storage.files import AnyPath

FOLDER_RECEIPTS = ".ifr-written"

_MAX_RECEIPTS = 10_000  # The oldest are forgotten, so that the list stays quick to read.

Recogniser = Callable[[AnyPath], bool]
"""Tells from a file's content whether this program wrote it."""


def _never(path: AnyPath) -> bool:
    return False


@dataclasses.dataclass(frozen=True)
class Writer:
    """Writes files on a disk or in a bucket. Every failure is an `InputError`.

    Attributes:
        overwrite: Whether the user allows it to replace any file.
        is_ours: Recognises a file of ours that has no receipt.
        receipts: The file that lists them, or None to keep none.
    """

    overwrite: bool = False
    is_ours: Recogniser = _never
    receipts: AnyPath | None = None
    _partials: dict[Path, list[Path]] = dataclasses.field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def in_folder(cls, folder: AnyPath, overwrite: bool = False, is_ours: Recogniser = _never) -> Self:
        """Returns the writer of a folder of outputs."""
        return cls(overwrite, is_ours, folder / FOLDER_RECEIPTS)

    @classmethod
    def of_single_files(cls, overwrite: bool = False) -> Self:
        """Returns the writer of pages and pictures, which lie among the user's own files."""
        with contextlib.suppress(OSError):  # Without a cache it still writes, but recognises nothing.
            return cls(overwrite, receipts=own_folder(user_cache() / RECEIPTS) / FOLDER_RECEIPTS)
        return cls(overwrite)

    def check(self, *paths: AnyPath) -> None:
        """Refuses paths that `write` would refuse. Call it before the work, so that all is written or nothing."""
        foreign = []
        for path in paths:
            with files.explaining_failure(path):
                kind = files.kind(path)
                if kind not in (None, "file"):
                    raise InputError(f"{path} is a folder or a device, where a file should go; choose another.")
                if kind == "file" and not (self.overwrite or self._wrote(path)):
                    foreign.append(path)
        if foreign:
            raise InputError(
                f"This would replace {first_few(foreign)}, which ifr did not write or which has been changed since; "
                "choose another place, or give --overwrite."
            )

    def write(self, path: AnyPath, content: bytes) -> None:
        """Writes a file, and makes its folder."""
        if not files.is_remote(path):
            with self.open(Path(path)) as file:
                file.write(content)
            return
        self.check(path)
        with _explaining_failure(path):
            self._keep_receipt(hashlib.sha256(content).hexdigest())
            files.write(path, content)

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        """Like `write`, for a local file that is too large to hold in memory."""
        self.check(path)
        real = Path(os.path.realpath(path))
        with _explaining_failure(path):
            self._remove_leftovers(real)
            with files.replacing(real) as file:
                yield file
                file.flush()
                self.check(path)  # Again, since the work may have taken hours.
                if self.receipts is not None:  # Before the file appears, or a kill would leave it without one.
                    self._keep_receipt(_digest(file.name))

    def remove(self, path: AnyPath) -> None:
        """Removes an output that is out of date. Any other file stays, even with `overwrite`."""
        with _explaining_failure(path):
            if files.kind(path) == "file" and self._wrote(path):
                files.remove(path)

    def _remove_leftovers(self, path: Path) -> None:
        """Removes what a killed command left of this file. Each folder is listed once, however many files go there."""
        if path.parent not in self._partials:
            self._partials[path.parent] = list(path.parent.glob(f".*{files.PARTIAL}"))
        for partial in self._partials[path.parent]:
            if partial.name.startswith(files.partial_prefix(path)):
                partial.unlink(missing_ok=True)

    def _wrote(self, path: AnyPath) -> bool:
        return self.is_ours(path) or (self.receipts is not None and _digest(path) in self._read_receipts())

    def _read_receipts(self) -> list[str]:
        if self.receipts is None or not files.is_file(self.receipts):
            return []
        return files.read(self.receipts).decode(errors="replace").split()

    def _keep_receipt(self, digest: str) -> None:
        if self.receipts is not None:
            others = [receipt for receipt in self._read_receipts()[-_MAX_RECEIPTS:] if receipt != digest]
            files.write(self.receipts, "\n".join([*others, digest, ""]).encode())


def _digest(path: files.Location) -> str:
    with files.stream(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


@contextlib.contextmanager
def _explaining_failure(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path} ({files.cause(error)}); check permissions and free space.") from error
