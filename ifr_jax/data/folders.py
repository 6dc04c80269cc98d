"""Datasets kept as folders of image files."""

import itertools
import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

from ifr_jax.core.errors import InputError
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import EXTENSIONS

_TEST_SPLITS = frozenset({"test", "testing"})
SPLITS = _TEST_SPLITS | {"train", "training", "val", "valid", "validation"}

_SYSTEM_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})


class _Listing(NamedTuple):
    """The names in one folder, sorted, less hidden and system files."""

    path: Path
    folders: list[str]
    images: list[str]
    num_others: int

    def children(self) -> list["_Listing"]:
        return [_list(self.path / name) for name in self.folders]


def open_folder(path: Path) -> Dataset:
    """Reads `class/image` or `group/class/image`; under `test/` if the top level holds splits."""
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise InputError(f"Dataset {path} {problem}; give a folder with one subfolder of images for each class.")
    root, prefix = _list(path), ""
    if splits := _splits(root):
        test = next((name for name in splits if name.lower() in _TEST_SPLITS), None)
        if test is None:
            raise InputError(
                f"{path} holds splits but none named test; give one, such as {path / splits[-1]} "
                "(or rename it, if it is not a split)."
            )
        root, prefix = _list(path / test), f"{test}/"
    if not root.folders:
        raise InputError(
            f"{root.path} has 0 class folders and {len(root.images)} loose images; "
            "put the images of each class in a subfolder of their own."
        )

    children = root.children()
    groups = children if any(child.folders for child in children) else []
    classes = [listing for group in groups for listing in group.children()] if groups else children
    _check_depth(root, groups, classes)

    ends = itertools.accumulate(len(group.folders) for group in groups)
    spans = {group.path.name: range(end - len(group.folders), end) for group, end in zip(groups, ends, strict=True)}
    files = [f"{listing.path}{os.sep}{name}" for listing in classes for name in listing.images]
    ignored = len(root.images) + sum(listing.num_others for listing in (root, *groups, *classes))
    layout = prefix + ("GROUP/CLASS/IMAGE" if groups else "CLASS/IMAGE")
    return Dataset(
        layout=layout + (f" (other files ignored: {ignored:,})" if ignored else ""),
        class_sizes={listing.path.relative_to(root.path).as_posix(): len(listing.images) for listing in classes},
        read=lambda image: _read(files[image]),
        locate=files.__getitem__,
        groups=spans,
    )


def _list(path: Path) -> _Listing:
    try:
        with os.scandir(path) as found:
            entries = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]
    except OSError as error:
        raise InputError(f"Cannot list {path} ({error.strerror}); check its permissions.") from error
    # macOS stores accents decomposed; without this, a copy made there would give other episodes.
    entries.sort(key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))
    folders = [entry.name for entry in entries if entry.is_dir()]
    files = [entry.name for entry in entries if not entry.is_dir()]
    images = [name for name in files if Path(name).suffix.lower() in EXTENSIONS]
    return _Listing(path, folders, images, len(files) - len(images))


def _splits(root: _Listing) -> list[str]:
    """Returns the folders that are splits. One that holds images, among other classes, is a class: a train, say."""
    named = [name for name in root.folders if name.lower() in SPLITS]
    return named if named == root.folders else [name for name in named if _list(root.path / name).folders]


def _check_depth(root: _Listing, groups: list[_Listing], classes: list[_Listing]) -> None:
    remedy = "keep every image at CLASS/IMAGE, or every image at GROUP/CLASS/IMAGE"
    for group in groups:
        if group.images:
            raise InputError(
                f"{root.path} mixes depths: {group.path / group.images[0]} is an image, "
                f"but {classes[0].path} is a folder; {remedy}."
            )
    for listing in classes:
        if listing.folders:
            raise InputError(f"{listing.path / listing.folders[0]} is nested too deeply; {remedy}.")


def _read(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read image {file} ({error.strerror}); replace it or remove it.") from error
