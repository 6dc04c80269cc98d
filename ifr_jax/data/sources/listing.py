"""What a folder holds, on a disk or in a bucket: its subfolders, its images and its other files."""

import collections
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ifr_jax.data.dataset import compose_accents
from ifr_jax.data.images import has_image_extension, is_image_file, is_mask
from ifr_jax.data.sources.options import splits_among
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.files import Location, as_path, is_remote

_SYSTEM_NAMES = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
)
_MAX_DEPTH = 100
_MAX_EXTENSIONS = 5

_DOTTED_CLASS = re.compile(r"\.([0-9].*|[A-Z]+)")
_MASK_ENDING = re.compile(r"[ _.-](mask|seg|segmentation|gt|label)([ _-]?[0-9]+)?(?=\.\w+$)", re.IGNORECASE)


class Skipped(NamedTuple):
    """A file that is not an image, or a link that leads back to a folder above it."""

    path: str


class Folder:
    """A folder's contents in name order, without hidden and system files.

    It is listed once, on first use. In a bucket, that is far quicker than a request for each file.

    Attributes:
        prefix: Its path, ending in a separator.
        parts: The folder names from the source down to this one; empty for the source itself.
    """

    def __init__(self, path: Location, parent: "Folder | None" = None) -> None:
        self.path = os.fspath(path)
        self.prefix = f"{self.path.rstrip('/')}/" if is_remote(path) else os.path.join(path, "")
        self.name = self.path.removeprefix(parent.prefix) if parent else os.path.basename(self.path)
        self.parts: tuple[str, ...] = (*parent.parts, self.name) if parent else ()
        above = parent._real_prefixes if parent else ()
        self._real_prefixes: tuple[str, ...] = () if is_remote(path) else (*above, self._real_prefix(above))

    def __str__(self) -> str:
        return self.path

    @property
    def folders(self) -> list["Folder"]:
        return self._contents[0]

    @property
    def files(self) -> list[str]:
        return list(map(os.fsdecode, self._contents[1].tolist()))

    @property
    def hidden(self) -> list[str]:
        return self._contents[2]

    @functools.cached_property
    def images(self) -> np.ndarray:
        """The names of the images directly in it, as an array of bytes, which keeps a million names small."""
        return _pack(name for name in self.files if is_image_file(self.prefix + name))

    @functools.cached_property
    def photographs(self) -> np.ndarray:
        """`images` without the masks that are named after one: `1.png` or `1_mask.png` beside `1.jpg`."""
        names, by_stem = list(map(os.fsdecode, self.images.tolist())), collections.defaultdict(list)
        for name in sorted(names, key=lambda name: (bool(_MASK_ENDING.search(name)), ".jp" not in name.lower())):
            by_stem[os.path.splitext(_MASK_ENDING.sub("", name))[0]].append(name)
        named_after = [name for first, *others in by_stem.values() if not _MASK_ENDING.search(first) for name in others]
        masks = {name for name in named_after if is_mask(self.prefix + name)}
        return _pack(name for name in names if name not in masks) if masks else self.images

    @property
    def image_paths(self) -> list[str]:
        return [self.prefix + os.fsdecode(name) for name in self.images.tolist()]

    @property
    def other_paths(self) -> list[str]:
        images = set(self.images.tolist())
        return [self.prefix + os.fsdecode(name) for name in self._contents[1].tolist() if name not in images]

    @functools.cached_property
    def has_images(self) -> bool:
        """Whether there is an image at any depth."""
        return len(self.images) > 0 or any(folder.has_images for folder in self.folders)

    @functools.cached_property
    def image_folders(self) -> list["Folder"]:
        """The subfolders with an image at any depth."""
        return [folder for folder in self.folders if folder.has_images]

    @functools.cached_property
    def splits(self) -> dict[str, str]:
        """The split of each subfolder that is named after one, by the subfolder's name."""
        return splits_among(folder.name for folder in self.folders)

    def walk(self) -> Iterator["Folder"]:
        """Yields this folder and all below it, each before its subfolders."""
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def find_folder(self, relative: str) -> "Folder | None":
        """Returns the folder at a relative path with slashes, if any. It never leads outside."""
        folder: Folder | None = self
        for name in filter(None, compose_accents(relative).split("/")):
            folder = folder and (folder._folders_by_name.get(name) or folder._folders_by_name.get(name.lower()))
        return folder

    def find_files(self, relative: str) -> list[str]:
        """Returns the path of that file, or else those of the images that have this name before their extension."""
        parent, _, name = compose_accents(relative).rpartition("/")
        folder = self.find_folder(parent)
        if folder is None:
            return []
        found = folder.files_by_name.get(name) or folder.files_by_name.get(name.lower(), ())
        return [folder.prefix + own for own in found]

    @functools.cached_property
    def files_by_name(self) -> dict[str, tuple[str, ...]]:
        """Maps each file's name, and each image's in lower case or without its extension, to what it may mean."""
        names, meant = self.files, dict[str, tuple[str, ...]]()
        for name in filter(has_image_extension, names):
            stem = name.rpartition(".")[0]
            for spelling in map(compose_accents, {stem, name.lower()} - {name}):
                meant[spelling] = (*meant.get(spelling, ()), name)
        return meant | {compose_accents(name): (name,) for name in names}

    @functools.cached_property
    def _folders_by_name(self) -> dict[str, "Folder"]:
        return {compose_accents(folder.name): folder for folder in self.folders}

    @functools.cached_property
    def _contents(self) -> tuple[list["Folder"], np.ndarray, list[str]]:
        is_folder = self._list()
        hidden = {
            name for name in is_folder if is_hidden(name) and not (is_folder[name] and _DOTTED_CLASS.fullmatch(name))
        }
        # macOS stores accents decomposed; without this, a copy made there would give other episodes.
        names = sorted(is_folder.keys() - hidden, key=lambda name: (compose_accents(name), name))
        folders = (Folder(self.prefix + name, self) for name in names if is_folder[name])
        kept = {folder.name: folder for folder in folders if not folder._loops()}
        return list(kept.values()), _pack(name for name in names if name not in kept), sorted(hidden)

    def _list(self) -> dict[str, bool]:
        if len(self.parts) > _MAX_DEPTH:
            raise InputError(f"{self} is over {_MAX_DEPTH} folders deep; move its images up.")
        try:
            return files.list_names(self.path)
        except FileNotFoundError as error:
            raise InputError(
                f"Dataset {self} does not exist; give a folder with one subfolder of images for each class."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot list {self} ({files.cause(error)}); check its permissions.") from error

    def _real_prefix(self, above: tuple[str, ...]) -> str:
        """Returns `prefix` with symbolic links resolved, given the same for each of its ancestors."""
        if above and not os.path.islink(above[-1] + self.name):
            return above[-1] + self.name + os.sep
        return os.path.join(os.path.realpath(above[-1] + self.name if above else as_path(self.path)), "")

    def _loops(self) -> bool:
        """Tells whether it is a link to one of its own ancestors."""
        return any(above.startswith(self._real_prefixes[-1]) for above in self._real_prefixes[:-1])


def images_under(location: Location) -> Iterator[str | Skipped | InputError]:
    """Yields each image's path at any depth, `Skipped` for other files, and an error for an unreadable folder."""
    pending = [Folder(location)]
    while pending:
        folder = pending.pop()
        try:
            pending += reversed(folder.folders)
        except InputError as error:
            yield error
        else:
            yield from folder.image_paths
            yield from map(Skipped, folder.other_paths)


def count_by_extension(paths: Iterable[str]) -> str:
    """Returns text such as `3 .dcm, 1 without an extension`, the commonest first."""
    counts = collections.Counter(os.path.splitext(path)[1].lower() or "without an extension" for path in paths)
    commonest = counts.most_common(_MAX_EXTENSIONS)
    num_more = counts.total() - sum(count for _, count in commonest)
    named = ", ".join(f"{count:,} {extension}" for extension, count in commonest)
    return f"{named}, {num_more:,} more" if num_more else named


def is_hidden(name: str) -> bool:
    """Tells whether a file or a folder is hidden or belongs to the system, and so is never read."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _pack(names: Iterable[str]) -> np.ndarray:
    return np.array([os.fsencode(name) for name in names], bytes)
