"""Datasets kept as folders of image files."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from etils import epath

from ifr_jax.data.dataset import SPLIT_NAMES, Dataset, Numbering, spans
from ifr_jax.data.sources.image_files import is_image_file
from ifr_jax.data.sources.text_files import compose_accents
from ifr_jax.errors import InputError
from ifr_jax.storage import files
from ifr_jax.storage.paths import Location, as_path, is_remote

SPLITS = frozenset(name for names in SPLIT_NAMES.values() for name in names)

_SYSTEM_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})


class _Listing(NamedTuple):
    """The names in one folder, sorted, less hidden and system files. Those of images are packed as bytes."""

    path: epath.Path
    folders: list[str]
    images: np.ndarray
    num_others: int
    spelling: str  # Of the path, which is slow to spell for each image.

    def children(self) -> list["_Listing"]:
        return [_list(self.path / name) for name in self.folders]

    def image(self, index: int) -> str:
        return f"{self.spelling}/{os.fsdecode(self.images[index])}"


def open_folder(location: Location, split: str = "test") -> Dataset:
    """Reads `class/image` or `group/class/image`; under the split's folder if the top level holds splits."""
    path = as_path(location)
    root, prefix = _list(path), ""
    if splits := _splits(root):
        chosen = next((name for name in splits if name.lower() in SPLIT_NAMES[split]), None)
        if chosen is None:
            raise InputError(
                f"{path} holds splits but none named {split}; give one, such as {path / splits[-1]} "
                "(or rename it, if it is not a split)."
            )
        root, prefix = _list(path / chosen), f"{chosen}/"
    if not root.folders:
        raise InputError(
            f"{root.path} has 0 class folders and {len(root.images)} loose images; "
            "put the images of each class in a subfolder of their own."
        )

    children = root.children()
    groups = children if any(child.folders for child in children) else []
    classes = [listing for group in groups for listing in group.children()] if groups else children
    _check_depth(root, groups, classes)
    numbering = Numbering(len(listing.images) for listing in classes)

    def locate(image: int) -> str:
        number, index = numbering(image)
        return classes[number].image(index)

    ignored = len(root.images) + sum(listing.num_others for listing in (root, *groups, *classes))
    layout = prefix + ("GROUP/CLASS/IMAGE" if groups else "CLASS/IMAGE")
    depth = len(root.path.parts)
    return Dataset(
        layout=layout + (f" (other files ignored: {ignored:,})" if ignored else ""),
        class_sizes={"/".join(listing.path.parts[depth:]): len(listing.images) for listing in classes},
        read=lambda image: files.read_or_refuse(locate(image)),
        locate=locate,
        stamp=lambda image: files.stamp(locate(image)),
        groups=spans({group.path.name: len(group.folders) for group in groups}),
    )


def images_under(folder: Location) -> Iterator[str | InputError]:
    """Yields the images at any depth, in name order, or why a folder cannot be listed. It skips looping links."""

    def walk(path: str, above: frozenset[str]) -> Iterator[str | InputError]:
        real = path if is_remote(path) else os.path.realpath(path)
        if real in above:
            return
        try:
            listing = _list(as_path(path))
        except InputError as error:
            yield error
            return
        yield from (os.path.join(path, os.fsdecode(name)) for name in listing.images)
        for name in listing.folders:
            yield from walk(os.path.join(path, name), above | {real})

    return walk(os.fspath(folder), frozenset())


def _list(path: epath.Path) -> _Listing:
    try:
        is_folder = files.list_names(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        problem = "does not exist" if isinstance(error, FileNotFoundError) else "is not a folder"
        raise InputError(
            f"Dataset {path} {problem}; give a folder with one subfolder of images for each class."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot list {path} ({files.cause(error)}); check its permissions.") from error
    names = [name for name in is_folder if not name.startswith(".") and name.lower() not in _SYSTEM_NAMES]
    # macOS stores accents decomposed; without this, a copy made there would give other episodes.
    names.sort(key=lambda name: (compose_accents(name), name))
    folders = [name for name in names if is_folder[name]]
    spelling = str(path)
    images = [os.fsencode(n) for n in names if not is_folder[n] and is_image_file(f"{spelling}/{n}")]
    return _Listing(path, folders, np.array(images, bytes), len(names) - len(folders) - len(images), spelling)


def _splits(root: _Listing) -> list[str]:
    """Returns the folders that are splits. One that holds images, among other classes, is a class: a train, say."""
    named = [name for name in root.folders if name.lower() in SPLITS]
    return named if named == root.folders else [name for name in named if _list(root.path / name).folders]


def _check_depth(root: _Listing, groups: list[_Listing], classes: list[_Listing]) -> None:
    remedy = "keep every image at CLASS/IMAGE, or every image at GROUP/CLASS/IMAGE"
    for group in groups:
        if len(group.images):
            raise InputError(
                f"{root.path} mixes depths: {group.image(0)} is an image, but {classes[0].path} is a folder; {remedy}."
            )
    for listing in classes:
        if listing.folders:
            raise InputError(f"{listing.path / listing.folders[0]} is nested too deeply; {remedy}.")
