"""Folders of images, with a subfolder for each class.

The first of these that fits decides how a folder is read.

1. It is a TFDS or Meta-Dataset folder.
2. It holds a list of labels, which is used.
3. It holds splits. The folder of one split is read by these same rules, and giving its own path selects it too.
4. It is a wrapper, with all its classes in one subfolder, as after unpacking a download. That subfolder is read.
5. Its subfolders are classes, as below.

| Layout | Classes |
|---|---|
| `box/1.png`, `disc/2.png` | `box` and `disc` |
| `greek/alpha/1.png`, `latin/a/2.png` | `greek/alpha` and `latin/a`, in the groups `greek` and `latin` |
| `box/day0/1.png`, `disc/day0/2.png` | The same, with a warning; `@class_depth=1` gives `box` and `disc` |
| `box/1.png`, `round/disc/2.png` | `box` and `disc`, with a warning |
| `box/train/1.png`, `box/test/2.png` | `box`, with the images of one split |

Under Meta-Dataset's protocols an episode's classes come from one group. Where classes lie at different depths, it is an
error if two have one name, or if a folder has both images and subfolders of images.

The splits are `train` or `training`; `val`, `valid` or `validation`; and `test` or `testing`, in any case. Names such
as `meta-train`, `train_images` and `TestSet` count too, as do pairs such as `cars_train` and `cars_test`. A folder of
images named `train` that lies among other classes is a class, with a warning.

A file is an image if its extension or its first bytes say so. Hidden and system files are skipped. Other files, camera
raw files, and images outside any class folder are ignored, and the output counts them. Symbolic links are followed,
unless they loop. An archive must be unpacked first.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ifr_jax.data.dataset import Dataset, Numbering, compose_accents, spans, warn_of_alike
from ifr_jax.data.images import has_image_extension, is_image_file
from ifr_jax.data.sources.options import SPLITS, choose_split, option_hint, splits_among
from ifr_jax.errors import InputError, first_few
from ifr_jax.storage import files
from ifr_jax.storage.files import Location, as_path, is_remote

SORTED = ".ifr-sorted.json"
"""Marks a folder that `--sort-into` wrote. Its "labels" give each subfolder's label, or null if it is unlabelled."""

ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")

_SYSTEM_NAMES = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
)
_MAX_DEPTH = 100
_MAX_EXTENSIONS = 5

_OMNIGLOT_CLASS = re.compile(r"character[0-9]+")
_UNLIKELY_CLASS = re.compile(
    r"(jpeg|raw[ _-]?)?(image|img)s?|masks|labels|annotations|thumbnails|segmentation\w*|ground[ _-]?truth"
    r"|unlabell?ed|unsorted|(.*[ _-])?(batch|part|shard|fold)[ _-]?[0-9]+",
    re.IGNORECASE,
)

_log = logging.getLogger(__name__)


class Skipped(NamedTuple):
    """A file that is not an image, or a link that leads back to a folder above it."""

    path: str


class NoClassesError(InputError):
    """A folder holds images, but nothing gives them labels."""

    def __init__(self, message: str, folder: str = "") -> None:
        super().__init__(message)
        self.folder = folder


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

    @functools.cached_property
    def images(self) -> np.ndarray:
        """The names of the images directly in it, as an array of bytes, which keeps a million names small."""
        return _pack(name for name in self.files if is_image_file(self.prefix + name))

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
            folder = folder and folder._folders_by_name.get(name)
        return folder

    def find_files(self, relative: str) -> list[str]:
        """Returns the path of that file, or else those of the images that have this name before their extension."""
        parent, _, name = compose_accents(relative).rpartition("/")
        folder = self.find_folder(parent)
        return [folder.prefix + found for found in folder.files_by_name.get(name, ())] if folder else []

    @functools.cached_property
    def files_by_name(self) -> dict[str, tuple[str, ...]]:
        """Maps each file's name, and each image's name without its extension, to the files that it may mean."""
        names, by_stem = self.files, dict[str, tuple[str, ...]]()
        for name in filter(has_image_extension, names):
            stem = compose_accents(name.rpartition(".")[0])
            by_stem[stem] = (*by_stem.get(stem, ()), name)
        return by_stem | {compose_accents(name): (name,) for name in names}

    @functools.cached_property
    def _folders_by_name(self) -> dict[str, "Folder"]:
        return {compose_accents(folder.name): folder for folder in self.folders}

    @functools.cached_property
    def _contents(self) -> tuple[list["Folder"], np.ndarray]:
        is_folder = self._list()
        names = [name for name in is_folder if not is_hidden(name)]
        # macOS stores accents decomposed; without this, a copy made there would give other episodes.
        names.sort(key=lambda name: (compose_accents(name), name))
        folders = (Folder(self.prefix + name, self) for name in names if is_folder[name])
        kept = {folder.name: folder for folder in folders if not folder._loops()}
        return list(kept.values()), _pack(name for name in names if name not in kept)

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


_Leaves = Mapping[Folder, tuple[str, ...]]
"""The folders that directly hold images, in order, each with the parts of its path from the folder of the classes."""


def open_class_folders(trail: Sequence[Folder], split: str, class_depth: int | None) -> Dataset:
    """Reads a folder of class folders.

    Args:
        trail: The folders from the source, through any wrappers and split, to the one that holds the classes.
        split: The split to keep, where each class has a subfolder for each.
        class_depth: The level of the class folders. By default each innermost folder is a class.
    """
    root = trail[-1]
    _check_for_classes(root)
    below = list(root.walk())[1:]
    leaves, split_note = _leaves_of_split(root, {f: f.parts[len(root.parts) :] for f in below if len(f.images)}, split)
    if class_depth is None:
        labels, pattern = _labels_of_leaves(root, leaves)
        _warn_of_unlikely_classes(root, leaves)
    else:
        labels, pattern = _labels_at_depth(leaves, class_depth)

    classes = collections.defaultdict(list)
    for leaf, label in zip(leaves, labels, strict=True):
        classes[label].append(leaf)
    warn_of_alike(classes, root.path)
    groups = {} if class_depth or split_note else groups_of(list(leaves))
    layout = "/".join((*root.parts, pattern)) + split_note + _describe_ignored(trail, below)
    sizes = {label: sum(len(leaf.images) for leaf in own) for label, own in classes.items()}
    dataset = dataset_of_files(layout, sizes, _locator([leaf for own in classes.values() for leaf in own]), groups)
    folder_sizes = [len(folder.images) for folder in below if not folder.folders]
    are_innermost = list(filter(None, folder_sizes)) == list(sizes.values())
    return dataclasses.replace(dataset, folder_sizes=folder_sizes if are_innermost else ())


def dataset_of_files(
    layout: str, class_sizes: Mapping[str, int], locate: Callable[[int], str], groups: Mapping[str, range]
) -> Dataset:
    """Returns a dataset in which each image is the file that `locate` names."""
    return Dataset(
        layout=layout,
        class_sizes=class_sizes,
        read=lambda image: files.read_or_refuse(locate(image)),
        locate=locate,
        stamp=lambda image: files.stamp(locate(image)),
        groups=groups,
    )


def groups_of(classes: Sequence[Folder]) -> dict[str, range]:
    """Returns `Dataset.groups` for these class folders: one for each parent, or none.

    There are none if the folders lie at different depths, or directly in the source or its split. A wrapper counts as
    a group, and the identity of a dataset in stored results depends on that.
    """
    parents = collections.Counter(folder.parts[:-1] for folder in classes)
    is_even = len(set(map(len, parents))) == 1
    is_flat = all(not parts or (len(parts) == 1 and parts[0].lower() in SPLITS) for parts in parents)
    return spans({"/".join(parts): size for parts, size in parents.items()}) if is_even and not is_flat else {}


def may_have_classes(folder: Folder) -> bool:
    """Tells whether images lie in several subfolders that are not named like splits or batches."""
    leaves = [below for below in folder.walk() if below is not folder and len(below.images)]
    splits = splits_among({name for leaf in leaves for name in leaf.parts})
    paths = ([name for name in leaf.parts[len(folder.parts) :] if name not in splits] for leaf in leaves)
    return len({tuple(itertools.filterfalse(_UNLIKELY_CLASS.fullmatch, path)) for path in paths}) > 1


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


def _check_for_classes(root: Folder) -> None:
    if root.image_folders:
        return
    others = [path for folder in root.walk() for path in folder.other_paths]
    archives = [path for path in others if path.lower().endswith(ARCHIVES)]
    if archives and not root.has_images:
        raise InputError(f"{root} holds no images, but {archives[0]} is an archive; unpack it.")
    message = (
        f"{root} has 0 class folders and {len(root.images)} loose images"
        + (f" (other files: {count_by_extension(others)})" if others else "")
        + "; put the images of each class in a subfolder of their own, or list them in a labels.csv."
    )
    raise NoClassesError(message, root.path) if root.has_images else InputError(message)


def _leaves_of_split(root: Folder, leaves: _Leaves, split: str) -> tuple[_Leaves, str]:
    """For a layout such as `CLASS/train`, keeps one split's folders. Returns them, and a note for the layout."""
    for level in range(1, min(map(len, leaves.values()))):
        names = {parts[level] for parts in leaves.values()}
        splits = splits_among(names)
        if len(splits) == len(names):
            chosen = choose_split(set(splits.values()), split, root.path, "use another split")
            kept = {leaf: parts for leaf, parts in leaves.items() if splits[parts[level]] == chosen}
            note = f", from the {chosen} folders within"
            return {leaf: parts[:level] + parts[level + 1 :] for leaf, parts in kept.items()}, note
    return leaves, ""


def _labels_at_depth(leaves: _Leaves, depth: int) -> tuple[list[str], str]:
    """Returns each leaf's label, which is its folder's name at this depth, and a pattern such as `CLASS/IMAGE`."""
    for leaf, parts in leaves.items():
        if len(parts) < depth:
            raise InputError(f"{leaf} holds images at depth {len(parts)}, above class_depth {depth}; lower that.")
    deeper = ["..."] if any(len(parts) > depth for parts in leaves.values()) else []
    pattern = "/".join(["*"] * (depth - 1) + ["CLASS", *deeper, "IMAGE"])
    return [parts[depth - 1] for parts in leaves.values()], pattern


def _labels_of_leaves(root: Folder, leaves: _Leaves) -> tuple[list[str], str]:
    """Returns a label of its own for each leaf, and a pattern such as `GROUP/CLASS/IMAGE`."""
    depths = set(map(len, leaves.values()))
    names = [parts[-1] for parts in leaves.values()]
    repeated = [name for name, count in collections.Counter(map(compose_accents, names)).items() if count > 1]
    pool = f"To make one class of all that is in each top folder, add {option_hint('class_depth', 1)}"
    for leaf in leaves:
        if leaf.image_folders:
            raise InputError(
                f"{root} mixes depths: {leaf.image_paths[0]} is an image, but {leaf.image_folders[0]} is a folder. "
                f"{pool}."
            )
    if len(depths) > 1:
        if repeated:
            raise InputError(f"{root} mixes depths, and has several folders named {repeated[0]}. {pool}.")
        _log.warning("%s mixes depths, so each innermost folder is a class: %s. %s.", root, first_few(names), pool)
        return names, ".../CLASS/IMAGE"

    (depth,) = depths
    labels = ["/".join(parts) for parts in leaves.values()]
    may_be_batches = repeated or all(re.search("[0-9]", name) for name in names)
    if depth > 1 and may_be_batches and not all(map(_OMNIGLOT_CLASS.fullmatch, names)):
        by_name = f"; to pool the innermost folders by name, @class_depth={depth}" if repeated else ""
        _log.warning("In %s, each innermost folder is a class: %s. %s%s.", root, first_few(labels), pool, by_name)
    return labels, "GROUP/" * (depth - 1) + "CLASS/IMAGE"


def _warn_of_unlikely_classes(root: Folder, leaves: _Leaves) -> None:
    names = list(dict.fromkeys(parts[-1] for parts in leaves.values()))
    if unlikely := [*splits_among(names), *filter(_UNLIKELY_CLASS.fullmatch, names)]:
        _log.warning(
            "In %s, these folders are read as classes, though they are named like splits or parts of a dataset: %s. "
            "If they are not classes, move them away, or list the labels in a labels.csv.",
            root,
            first_few(unlikely),
        )


def _describe_ignored(trail: Sequence[Folder], below: Sequence[Folder]) -> str:
    """Returns a note on the files and folders that were not read. Warns of a folder with files but no images."""
    ignored = [folder.prefix + name for folder in trail for name in folder.files]
    ignored += [path for folder in below for path in folder.other_paths]
    parents = (folder for folder in (trail[-1], *below) if folder.has_images)
    skipped = [folder for parent in parents for folder in parent.folders if not folder.has_images]
    if with_files := [folder.name for folder in skipped if any(inner.files for inner in folder.walk())]:
        _log.warning("In %s, folders with files but no images are skipped: %s.", trail[-1], first_few(with_files))
    notes = []
    if ignored:
        notes.append(f"other files ignored: {count_by_extension(ignored)}")
    if skipped:
        notes.append(f"folders without images skipped: {first_few([folder.name for folder in skipped])}")
    return f" ({'; '.join(notes)})" if notes else ""


def _locator(leaves: Sequence[Folder]) -> Callable[[int], str]:
    """Returns a function from an image's number to its path, which keeps only the arrays of names in memory."""
    prefixes, names = [leaf.prefix for leaf in leaves], [leaf.images for leaf in leaves]
    numbering = Numbering(map(len, names))

    def locate(image: int) -> str:
        leaf, index = numbering(image)
        return prefixes[leaf] + os.fsdecode(names[leaf][index])

    return locate
