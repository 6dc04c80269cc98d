"""Copies a user's images into class folders, for `--sort-into` and `--copy-to`. Nothing is moved or replaced."""

import collections
import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from ifr_jax.classifier.labels import MAX_NAME_BYTES
from ifr_jax.data.sources.folders import is_hidden
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.files import Location


class ImageCopier:
    """Copies files into a folder or its subfolders.

    A file whose bytes were in any subfolder at the start is left out, since the user may have moved it there. One
    that was directly in the folder is only left out from being copied there again.

    Attributes:
        num_copied, num_present: How many were copied, and how many were left out.
    """

    def __init__(self, folder: Path, inputs: Sequence[str], model: Path | None) -> None:
        real = _real(folder)
        if model is not None and real.is_relative_to(_real(model)):
            raise InputError(f"{folder} is part of the classifier; choose another folder for the copies.")
        for given in inputs:
            if real in _real(given).parents and _real(given).is_dir():
                raise InputError(f"{given} is inside {folder}, where it would count as a class; choose another folder.")
        self.folder, self.num_copied, self.num_present = folder, 0, 0
        self._numbers: dict[Path, itertools.count[int]] = collections.defaultdict(lambda: itertools.count(1))
        self._unread_by_size: dict[int, list[Path]] = collections.defaultdict(list)
        self._by_digest: dict[bytes, list[Path]] = collections.defaultdict(list)
        with files.explaining_failure(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for path in folder.rglob("*"):
                if path.is_file() and not any(map(is_hidden, path.relative_to(folder).parts)):
                    self._unread_by_size[path.stat().st_size].append(path)

    def check_subfolder(self, name: str) -> None:
        """Refuses a subfolder that is a file, or a link to somewhere outside."""
        subfolder = self.folder / name
        is_inside = _real(subfolder).is_relative_to(_real(self.folder))
        if not is_inside or (os.path.lexists(subfolder) and not subfolder.is_dir()):
            raise InputError(f"{subfolder} is a file, or leads out of {self.folder}; choose another folder.")

    def copy(self, path: str, subfolder: str = "") -> None:
        """Copies a file under its own name or, if that is taken, with a number after it."""
        content = files.read_or_refuse(path)
        with files.explaining_failure(self.folder / subfolder):
            if any(not subfolder or twin.parent != self.folder for twin in self._twins(content)):
                self.num_present += 1
                return
            self.check_subfolder(subfolder)
            (self.folder / subfolder).mkdir(exist_ok=True)
            self._write_new(self.folder / subfolder / os.path.basename(path), content)
        self.num_copied += 1

    def __str__(self) -> str:
        present = f", and left out {self.num_present:,} that it held already" if self.num_present else ""
        return f"Copied {self.num_copied:,} images into {self.folder}{present}."

    def _twins(self, content: bytes) -> list[Path]:
        """Returns the files that had these bytes at the start. Only those of the same size are ever read."""
        for path in filter(Path.exists, self._unread_by_size.pop(len(content), [])):
            self._by_digest[_digest(path.read_bytes())].append(path)
        return self._by_digest.get(_digest(content), [])

    def _write_new(self, wanted: Path, content: bytes) -> None:
        for number in self._numbers[wanted]:
            target = wanted if number == 1 else wanted.with_stem(f"{_shortened(wanted.stem)} ({number})")
            try:
                file = target.open("xb")  # It follows no link, and fails if the name is taken.
            except FileExistsError:
                continue
            try:
                with file:
                    file.write(content)
            except BaseException:
                target.unlink()
                raise
            return


def _real(path: Location) -> Path:
    """Resolves a path. Unlike `Path.resolve`, this raises nothing at a link that loops."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def _shortened(stem: str) -> str:
    return os.fsencode(stem)[:MAX_NAME_BYTES].decode(errors="ignore")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
