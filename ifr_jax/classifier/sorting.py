"""Copies a user's images into class folders, for `--sort-into` and `--copy-to`, and remembers what a person then does.

Nothing is moved or replaced. The folder's hidden record has each subfolder's label, and for each image the SHA-256 of
its file, the subfolder that it was put in, and the number of the sorting that put it there.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from ifr_jax.classifier.inputs import Labelled
from ifr_jax.classifier.labels import MAX_NAME_BYTES
from ifr_jax.data.sources.folders import SORTED
from ifr_jax.data.sources.listing import is_hidden
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.files import Location
from ifr_jax.storage.folders import sole_writer
from ifr_jax.storage.outputs import Writer
from ifr_jax.text import label_key

LOOSE = ""
"""The subfolder of an image that has no label: it lies in the folder itself, where `fit` ignores it."""

_SECONDS_BETWEEN_RECORDS = 1.0


class Placing(NamedTuple):
    """Where a sorting put an image. The subfolder is None for one that a person had put in a class before."""

    subfolder: str | None
    sorting: int


class Record(pydantic.BaseModel):
    """The contents of a sorted folder's hidden file."""

    format: Literal["ifr_jax.sorted"] = "ifr_jax.sorted"
    version: Literal[1] = 1
    labels: dict[str, str | None] = {}
    images: dict[str, Placing] = {}

    @classmethod
    def of(cls, folder: Path) -> "Record":
        """Returns a folder's record, which is empty if nothing was sorted into it."""
        if not files.is_file(folder / SORTED):
            return cls()
        try:
            return cls.model_validate(json.loads(files.read_or_refuse(folder / SORTED)))
        except ValueError as error:
            raise InputError(
                f"{folder / SORTED} is damaged, or from a later release; remove it, or upgrade."
            ) from error


class Sorter:
    """Copies files into a folder or its subfolders. Use it inside `working`.

    An image that has been in a class's folder is never copied again, since a person may have moved or deleted it.
    """

    def __init__(self, folder: Path, labels: Mapping[str, str], inputs: Sequence[str], model: Path | None) -> None:
        """`labels` gives the label of each subfolder that may be used."""
        real = _real(folder)
        if model is not None and real.is_relative_to(_real(model)):
            raise InputError(f"{folder} is part of the classifier; choose another folder for the copies.")
        for given in inputs:
            if real in _real(given).parents and _real(given).is_dir():
                raise InputError(f"{given} is inside {folder}, where it would count as a class; choose another folder.")
        self.folder, self._labels, self._inputs = folder, labels, {_real(given) for given in inputs}
        self._record, self._writer = Record.of(folder), Writer()
        self._num_copied = self._num_earlier = self._sorting = 0
        self._numbers: dict[Path, itertools.count[int]] = collections.defaultdict(lambda: itertools.count(1))
        self._unread_by_size: dict[int, list[Path]] = collections.defaultdict(list)
        self._subfolders_with: dict[str, set[str]] = collections.defaultdict(set)
        self._recorded_at = 0.0
        for name, label in labels.items():
            self._check_subfolder(name, label)

    def originals(self, found: Iterable[str | InputError]) -> Iterator[str | InputError]:
        """Leaves out the files that are only in an input folder because they were sorted into it."""
        return (path for path in found if isinstance(path, InputError) or not self._is_own_copy(path))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Keeps other commands out of the folder, and brings its record up to date however the block ends."""
        with sole_writer(self.folder):
            self._record = Record.of(self.folder)
            self._record.labels |= self._labels
            self._sorting = 1 + max((placing.sorting for placing in self._record.images.values()), default=0)
            with files.explaining_failure(self.folder):
                for subfolder in (self.folder / name for name in (LOOSE, *self._record.labels)):
                    for path in subfolder.iterdir() if subfolder.is_dir() else ():
                        if path.is_file() and not is_hidden(path.name):
                            self._unread_by_size[path.stat().st_size].append(path)
            self._write_record()
            try:
                yield
            finally:
                self._write_record()

    def copy(self, path: str, subfolder: str = LOOSE) -> None:
        """Copies a file under its own name or, if that is taken, with a number after it."""
        content = files.read_or_refuse(path)
        digest = _digest(content)
        earlier, holders = self._record.images.get(digest), self._holders(digest, len(content))
        if holders - {LOOSE} and (earlier is None or earlier.subfolder == LOOSE):
            self._record.images[digest] = earlier = Placing(None, self._sorting)
        is_waiting = LOOSE in holders and (earlier is None or earlier.subfolder == LOOSE)  # It has had no label yet.
        is_wanted = subfolder != LOOSE if is_waiting else earlier is None
        if not is_wanted:
            self._num_earlier += 1
            return
        self._writer.write(self._free_name(self.folder / subfolder / os.path.basename(path)), content)
        self._record.images[digest] = Placing(subfolder, self._sorting)
        self._subfolders_with[digest].add(subfolder)
        self._num_copied += 1
        if time.monotonic() > self._recorded_at + _SECONDS_BETWEEN_RECORDS:
            self._write_record()

    def __str__(self) -> str:
        earlier = f", and left out {self._num_earlier:,} that it has held already" if self._num_earlier else ""
        return f"Copied {self._num_copied:,} images into {self.folder}{earlier}."

    def _check_subfolder(self, name: str, label: str) -> None:
        subfolder = self.folder / name
        is_inside = _real(subfolder).is_relative_to(_real(self.folder))
        if not is_inside or (os.path.lexists(subfolder) and not subfolder.is_dir()):
            raise InputError(f"{subfolder} is a file, or leads out of {self.folder}; choose another folder.")
        if self._record.labels.get(name, label) != label:
            raise InputError(f"{subfolder} holds the class {self._record.labels[name]!r}; choose another folder.")

    def _is_own_copy(self, path: str) -> bool:
        parent, real = _real(os.path.dirname(path)), _real(self.folder)
        if not parent.is_relative_to(real) or _real(path) in self._inputs:
            return False
        if real not in self._inputs:  # The folder lies inside an input.
            return True
        if parent.parent != real or parent.name not in self._record.labels:
            return False
        placing = self._record.images.get(_digest(files.read_or_refuse(path)))
        return placing is not None and placing.subfolder is not None

    def _holders(self, digest: str, size: int) -> set[str]:
        """Returns the subfolders that hold a file's bytes. Only files of the same size are ever read."""
        for path in filter(Path.exists, self._unread_by_size.pop(size, [])):
            subfolder = LOOSE if path.parent == self.folder else path.parent.name
            self._subfolders_with[_digest(files.read_or_refuse(path))].add(subfolder)
        return self._subfolders_with[digest]

    def _free_name(self, wanted: Path) -> Path:
        stem = os.fsencode(wanted.stem)[:MAX_NAME_BYTES].decode(errors="ignore")
        names = (wanted if number == 1 else wanted.with_stem(f"{stem} ({number})") for number in self._numbers[wanted])
        return next(name for name in names if not os.path.lexists(name))

    def _write_record(self) -> None:
        Writer(is_ours=lambda path: True).write(self.folder / SORTED, json.dumps(dict(self._record)).encode())
        self._recorded_at = time.monotonic()


def unchecked_guesses(labelled: Labelled) -> list[bool]:
    """Tells for each labelled file whether its label is only what a classifier guessed.

    A sorting counts as checked once a person has given any of its images another label.
    """
    if labelled.layout is None:  # The user has given the labels one by one.
        return [False] * len(labelled.images)
    paths = [image.name for image in labelled.images]
    folders = [Path(os.path.abspath(path)).parent.parent for path in paths]
    records = {folder: Record.of(folder) for folder in set(folders)}
    sortings: list[tuple[Path, int] | None] = []
    checked = set()
    for path, label, folder in zip(paths, labelled.labels, folders, strict=True):
        record = records[folder]
        placing = record.images.get(_digest(files.read_or_refuse(path))) if record.images else None
        sortings.append((folder, placing.sorting) if placing and placing.subfolder else None)
        if placing and placing.subfolder and not _is_same(record.labels.get(placing.subfolder), label):
            checked.add(sortings[-1])
    return [sorting is not None and sorting not in checked for sorting in sortings]


def _is_same(guess: str | None, label: object) -> bool:
    return label_key(str(guess)) == label_key(str(label))


def _real(path: Location) -> Path:
    """Resolves a path. Unlike `Path.resolve`, this raises nothing at a link that loops."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
