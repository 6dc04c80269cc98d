"""Folders of images, with a subfolder for each class.

A folder that holds a [list of labels](#lists) is read by that. Of splits one is read, and so is the only subfolder of a
folder that just wraps the dataset. Then the subfolders are the classes.

| Layout | Classes |
|---|---|
| `box/1.png`, `disc/2.png` | `box` and `disc` |
| `box/1.png`, `disc/New folder/2.png` | The same, as with `images`, `batch1` or a camera's folders in that place |
| `box/1.png`, `no_label/2.png` | `box`. Images in `no_label`, `unlabelled` or `unsorted` are left out |
| `box/1.jpg`, `box/1.png`, `box/1_mask.png` | `box`. A mask that is named after a photograph is left out |
| `box/train/1.png`, `box/test/2.png` | `box`, with the images of one split |
| `greek/alpha/1.png`, `latin/a/2.png` | `greek/alpha` and `latin/a`, in the groups `greek` and `latin` |
| What `--sort-into` wrote | The labels that were sorted, one to each subfolder |

Under Meta-Dataset's protocols an episode's classes come from one group. A layout that can be read in two ways is an
error, which names the option that decides. That goes for `box/day0` beside `disc/day0`, for `box` beside `round/disc`,
for `Box` beside `box`, for classes with names such as `batch0`, `test` or `100CANON`, and for masks in `masks`.

The splits are `train` or `training`; `val`, `valid` or `validation`; and `test` or `testing`, in any case. Names such
as `meta-train`, `train_images` and `TestSet` count too, as do pairs such as `cars_train` and `cars_test`.

A file is an image if its extension or its first bytes say so. Hidden and system files are skipped, but folders such as
`.22 LR` and `.NET` are classes. The output counts what else is left out. Symbolic links are followed, unless they loop.
"""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from ifr_jax.data.dataset import Dataset, Numbering, alike_groups, class_of_each, is_no_label, spans
from ifr_jax.data.images import has_image_extension, is_mask
from ifr_jax.data.sources.listing import Folder, count_by_extension
from ifr_jax.data.sources.options import INNERMOST, SPLITS, SourceOptions, choose_split, option_hint, splits_among
from ifr_jax.errors import InputError, first_few
from ifr_jax.storage import files
from ifr_jax.text import label_key

SORTED = ".ifr-sorted.json"
"""Marks a folder that `--sort-into` wrote. Its "labels" give each subfolder's label, or null if it is unlabelled."""

UNREAD_TABLES = (".xlsx", ".xls", ".ods", ".parquet")
_UNREAD_FORMATS = {
    (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"): "an archive; unpack it",
    (".xlsx", ".xls", ".ods"): "a workbook; save it as CSV",
    (".parquet", ".arrow"): "a Parquet or Arrow table; save its paths and labels with pandas' to_csv, or write the "
    "images that it holds into a folder for each class",
    (".dcm", ".nii", ".jp2", ".jxl", ".svg", ".psd", ".mp4", ".mov", ".arw", ".cr2", ".cr3", ".dng", ".nef"): (
        "in a format that is not read; convert such files to PNG or JPEG"
    ),
}
_TOOLS_FOLDER = re.compile(
    r"thumb|cache|trash|checkpoint|apple|te?mp|backup|hidden|original|^[^.]|^\.[_@]", re.IGNORECASE
)
_OMNIGLOT_CLASS = re.compile(r"character[0-9]+")
_CONTAINER = re.compile(
    r"(jpeg|raw[ _-]?)?(images|imgs?)|batch[ _-]?[0-9]+|dcim|(?-i:[1-9][0-9]{2}[A-Z_][A-Z0-9_]{4})|(new folder"
    r"|untitled folder|neuer ordner|nouveau dossier|nueva carpeta|новая папка|新建文件夹|新しいフォルダー)[ (0-9)]*",
    re.IGNORECASE,
)
"""The name of a folder that only holds images, and says nothing about them."""
_PART = re.compile(r"(.*[ _-])?(batch|part|shard|fold)[ _-]?[0-9]+|ground[ _-]?truth|thumbnails", re.IGNORECASE)
_COMPANION = re.compile(r"masks?|labels|annotations|thumbnails|segmentation\w*|ground[ _-]?truth", re.IGNORECASE)


class NoClassesError(InputError):
    """A folder holds images, but nothing gives them labels."""

    def __init__(self, message: str, folder: str = "") -> None:
        super().__init__(message)
        self.folder = folder


_Leaves = Mapping[Folder, tuple[str, ...]]
"""The folders that directly hold images, in order, each with the parts of its path from the folder of the classes."""


def open_class_folders(trail: Sequence[Folder], split: str, options: SourceOptions) -> Dataset:
    """Reads the class folders in the last of `trail`, which leads there from the source through wrappers and splits."""
    root = trail[-1]
    leaves, sorted_as = _leaves(root), sorted_labels(root)

    def is_unlabelled(top: str, *inner: str) -> bool:
        names = inner if top in sorted_as else (top, *inner)
        return sorted_as.get(top, top) is None or (options.spelling != "exact" and any(map(is_no_label, names)))

    unlabelled = [leaf for leaf, parts in leaves.items() if is_unlabelled(*parts)]
    leaves = {leaf: parts for leaf, parts in leaves.items() if leaf not in unlabelled}
    _check_for_classes(root, leaves)
    if options.class_depth is None:
        _refuse_lost_classes(root)
    leaves, split_note = _leaves_of_split(root, leaves, split)
    labels, pattern = _labels_of(root, leaves, options, sorted_as)

    classes = collections.defaultdict(list)
    for leaf, label in labels.items():
        if label is not None and len(leaf.photographs):
            classes[label].append(leaf)
    used = [leaf for own in classes.values() for leaf in own]
    _check_for_classes(root, used)
    sizes = {label: sum(len(leaf.photographs) for leaf in own) for label, own in classes.items()}
    are_paths = list(classes) == ["/".join(leaf.parts[len(root.parts) :]) for leaf in used]
    groups = groups_of(used) if are_paths and not isinstance(options.class_depth, int) else {}
    masks = sum(len(leaf.images) for leaf in leaves if leaf not in unlabelled) - sum(sizes.values())
    layout = "/".join((*root.parts, pattern)) + split_note + _describe_ignored(trail, unlabelled, masks)
    folder_sizes = [len(folder.images) for folder in root.walk() if not folder.folders]
    empty = [folder.name for folder in root.folders if not (folder.files or folder.folders)]
    return dataclasses.replace(
        dataset_of_files(layout, sizes, _locator(used), groups),
        folder_sizes=folder_sizes if list(filter(None, folder_sizes)) == list(sizes.values()) else (),
        empty_classes=[name for name in empty if _may_be_class(name) and sorted_as.get(name, name) == name],
    )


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
    """Tells whether images lie in several subfolders whose names may be those of classes."""
    paths = _leaves(folder).values()
    names = {name for parts in paths for name in parts if _may_be_class(name) and not _COMPANION.fullmatch(name)}
    splits = set(splits_among(names))
    if splits != {"train"} or any(len(parts) > 1 for parts in paths):  # Otherwise it is the vehicle.
        names -= splits
    return len({tuple(name for name in parts if name in names) for parts in paths} - {()}) > 1


def sorted_labels(root: Folder) -> dict[str, str | None]:
    """Returns the label of each subfolder that `--sort-into` made. Those that a person made are read as anywhere."""
    if SORTED not in root.hidden:
        return {}
    try:
        labels = dict(json.loads(files.read_or_refuse(root.prefix + SORTED))["labels"])
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{root.prefix}{SORTED} is damaged; delete it to name the classes by their folders."
        ) from error
    return {below.name: labels[below.name] for below in root.folders if below.name in labels}


def refuse_unread_format(path: str, otherwise: str = "") -> None:
    """Says what to do with a file of images or labels that is in a format which is not read."""
    for extensions, remedy in _UNREAD_FORMATS.items():
        if path.lower().endswith(extensions):
            raise InputError(f"{path} is {remedy}{otherwise}.")


def in_brackets(notes: Mapping[str, object]) -> str:
    """Returns text such as ` (masks left out: 3)` to end a layout with, from those notes that have a value."""
    text = "; ".join(f"{what}: {value}" for what, value in notes.items() if value)
    return text and f" ({text})"


def _leaves(root: Folder) -> _Leaves:
    return {below: below.parts[len(root.parts) :] for below in root.walk() if below is not root and len(below.images)}


def _may_be_class(name: str) -> bool:
    return not (_CONTAINER.fullmatch(name) or _PART.fullmatch(name) or is_no_label(name))


def _check_for_classes(root: Folder, leaves: Collection[Folder]) -> None:
    if not leaves:
        others = [path for folder in root.walk() for path in folder.other_paths]
        for path in [] if root.has_images else others:
            refuse_unread_format(path)
        message = (
            f"{root} has 0 class folders and {sum(len(folder.images) for folder in root.walk())} loose images"
            + (f" (other files: {count_by_extension(others)})" if others else "")
            + "; put the images of each class in a subfolder of their own, or list them in a labels.csv."
        )
        raise NoClassesError(message, root.path) if root.has_images else InputError(message)


def _refuse_lost_classes(root: Folder) -> None:
    """Refuses a subfolder that may be a class, and would not be read."""
    leave_out = f", or leave that folder out with {option_hint('class_depth', 1)}"
    for path in [path for below in root.folders if not below.has_images for path in below.other_paths]:
        if not path.lower().endswith(UNREAD_TABLES):
            refuse_unread_format(path, leave_out)
    for path in [root.prefix + name for name in root.hidden if not _TOOLS_FOLDER.search(name)]:
        if files.is_folder(path) and any(map(has_image_extension, Folder(path).files)):
            raise InputError(f"{path} is hidden, but holds images; rename it if it is a class{leave_out}.")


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


def _labels_of(
    root: Folder, leaves: _Leaves, options: SourceOptions, sorted_as: Mapping[str, str | None]
) -> tuple[dict[Folder, str | None], str]:
    """Returns the label of each leaf that is used, and a pattern such as `GROUP/CLASS/IMAGE`."""
    depth = options.class_depth
    leaves = leaves if depth == INNERMOST else _without_masks(leaves, depth)
    if isinstance(depth, int):
        if shallow := [leaf for leaf, parts in leaves.items() if len(parts) < depth]:
            raise InputError(f"{shallow[0]} holds images above class_depth {depth}; lower that.")
        paths, above = {leaf: parts[depth - 1 : depth] for leaf, parts in leaves.items()}, "*/" * (depth - 1)
    else:
        paths = dict(leaves) if depth else {leaf: _telling_parts(parts) for leaf, parts in leaves.items()}
        paths = {leaf: parts[:1] if parts[0] in sorted_as else parts for leaf, parts in paths.items()}
        if not depth:
            _refuse_doubtful_classes(root, paths, sorted_as)
        above = "GROUP/" * (min(map(len, paths.values())) - 1)
    is_deeper = any(parts[-1:] != leaves[leaf][-1:] for leaf, parts in paths.items())

    labels = {leaf: "/".join(parts) for leaf, parts in paths.items()}
    if not options.spelling and (alike := alike_groups(labels.values(), label_key)):
        raise InputError(
            f"In {root}, the folders {' and '.join(map(ascii, alike[0]))} may be one class; add "
            f"{option_hint('spelling', 'loose')} if they are, or @spelling=exact if they are not."
        )
    names = class_of_each(labels.values(), options.spelling or "exact")
    classes = {label: sorted_as.get(name, name) or None for label, name in names.items()}
    return {leaf: classes[label] for leaf, label in labels.items()}, f"{above}CLASS/{'.../' * is_deeper}IMAGE"


def _without_masks(leaves: _Leaves, class_depth: object) -> _Leaves:
    """Drops a folder such as `masks` that lies within a class, beside its images or its folder `images`."""
    owners = {*leaves.values(), *(parts[:-1] for parts in leaves.values() if _CONTAINER.fullmatch(parts[-1]))}
    return {
        leaf: parts
        for leaf, parts in leaves.items()
        if len(parts) in (1, class_depth) or not (parts[:-1] in owners and _COMPANION.fullmatch(parts[-1]))
    }


def _telling_parts(parts: tuple[str, ...]) -> tuple[str, ...]:
    """Drops the inner folders that add nothing, as in `dog/New folder`, or in `dog/dog` after unpacking an archive."""
    return parts[:1] + tuple(name for name in parts[1:] if not _CONTAINER.fullmatch(name) and parts != (name, name))


def _refuse_doubtful_classes(root: Folder, leaves: _Leaves, sure: Collection[str]) -> None:
    paths = list(dict.fromkeys(leaves.values()))
    names, depths = [parts[-1] for parts in paths], set(map(len, paths))
    splits = [name for name in splits_among(names) if name.lower() != "train"]  # That one is a vehicle too.
    masks = [leaf.name for leaf in leaves if _COMPANION.fullmatch(leaf.name) and is_mask(leaf.image_paths[0])]
    unlikely = [name for name in names if name not in sure and (name in splits + masks or not _may_be_class(name))]
    top = option_hint("class_depth", 1)
    if depths == {1} and unlikely:
        remedy = f"put the images of each class in a folder named after it, or add {top} if these are classes"
        if all(name in unlikely or _COMPANION.fullmatch(name) for name in names):
            raise NoClassesError(f"The images in {root} are not labelled by {first_few(names)}; {remedy}.", root.path)
        raise InputError(f"In {root}, {first_few(unlikely)} may be no class; {remedy}.")
    may_be_batches = len(set(names)) < len(names) or all(re.search("[0-9]", name) for name in names)
    if (
        depths != {1}
        and (len(depths) > 1 or unlikely or may_be_batches)
        and not all(map(_OMNIGLOT_CLASS.fullmatch, names))
    ):
        by_name = f"; to pool those by name, add @class_depth={max(depths)}" if len(depths) == 1 else ""
        raise InputError(
            f"The classes in {root} may be {first_few(dict.fromkeys(parts[0] for parts in paths))}, with {top}; or "
            f"{first_few(['/'.join(parts) for parts in paths])}, with @class_depth={INNERMOST}{by_name}."
        )


def _describe_ignored(trail: Sequence[Folder], unlabelled: Sequence[Folder], num_masks: int) -> str:
    """Returns a note on the images, files and folders that were not read."""
    root = trail[-1]
    ignored = [folder.prefix + name for folder in trail for name in folder.files]
    ignored += [path for top in root.folders for folder in top.walk() for path in folder.other_paths]
    empty = [
        below.name for folder in root.walk() if folder.has_images for below in folder.folders if not below.has_images
    ]
    aside = [below for folder in trail[:-1] for below in folder.image_folders if below.name not in folder.splits]
    return in_brackets(
        {
            "unlabelled images left out": sum(len(leaf.images) for leaf in unlabelled),
            "masks left out": num_masks,
            "folders left out": first_few([folder.name for folder in aside if folder not in trail]),
            "other files ignored": count_by_extension(ignored),
            "folders without images skipped": first_few(empty),
        }
    )


def _locator(leaves: Sequence[Folder]) -> Callable[[int], str]:
    """Returns a function from an image's number to its path, which keeps only the arrays of names in memory."""
    prefixes, names = [leaf.prefix for leaf in leaves], [leaf.photographs for leaf in leaves]
    numbering = Numbering(map(len, names))

    def locate(image: int) -> str:
        leaf, index = numbering(image)
        return prefixes[leaf] + os.fsdecode(names[leaf][index])

    return locate
