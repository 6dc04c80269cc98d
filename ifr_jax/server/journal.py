"""The labels and classes that a person has chosen: those of the saved classifier, and a journal of changes to them.

A change is in the journal's file before its call returns, and leaves it once the classifier has been saved with it.
Entries say what an image's label is, not how it changed, so it does no harm to find one that was saved already. The
file lies in the classifier's folder, and knows an image by its digest: it holds no picture and no file name.
"""

import collections
import contextlib
import hashlib
import os
import secrets
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from ifr_jax.classifier.defects import sounds_normal
from ifr_jax.classifier.examples import NO_DIGEST
from ifr_jax.classifier.labels import as_list
from ifr_jax.classifier.predicting import Model
from ifr_jax.errors import InputError
from ifr_jax.storage.folders import JOURNAL
from ifr_jax.storage.outputs import Writer
from ifr_jax.text import label_key

_MAX_NAME_LENGTH = 100
_MAX_UNDOS = 1000

Action = Literal["add", "rename", "merge", "remove", "normal"]


class Mark(NamedTuple):
    """What is known of an image: a person's label, a guess that `ifr add` took in, or that a person skipped it."""

    label: str | None
    kind: Literal["label", "guess", "skip"] = "label"


class Classes(NamedTuple):
    """Their names in the order in which they were made, and the one that is free of defects."""

    names: tuple[str, ...] = ()
    normal: str | None = None


class Labels(NamedTuple):
    """The classes, and some images' marks by their ids. In a change, None takes a mark away."""

    classes: Classes
    marks: dict[str, Mark | None]


class _Stored(pydantic.BaseModel):
    """The file. `saved` tells what another command has since done to the classes."""

    version: Literal[1] = 1
    saved: Classes
    changes: Labels


def ids_of(model: Model) -> list[str]:
    """Returns each example's id: its digest, or if it was stored without one, a hash of its features."""
    return [
        (hashlib.sha256(vector.tobytes()).digest() if example.digest == NO_DIGEST else example.digest).hex()
        for example, vector in zip(model.examples, model.vectors, strict=True)
    ]


def labels_of(model: Model | None) -> Labels:
    """Returns what a classifier was fitted to, with its labels as text."""
    if model is None:
        return Labels(Classes(), {})
    marks = [Mark(str(example.label), "guess" if example.is_guess else "label") for example in model.examples]
    normal = None
    if model.defects and (model.defects.is_named or sounds_normal(model.labels[model.defects.normal])):
        normal = str(model.labels[model.defects.normal])
    return Labels(Classes(tuple(map(str, model.labels)), normal), dict(zip(ids_of(model), marks, strict=True)))


class Journal:
    """Threads may share it. Each change returns a ticket, with which it can be undone.

    Attributes:
        version: How many changes have been made. It rises after they can be read.
    """

    def __init__(self, folder: Path, model: Model | None) -> None:
        self.version = 0
        self._path, self._lock = folder / JOURNAL, threading.RLock()
        self._undos: collections.OrderedDict[str, tuple[Labels, Labels]] = collections.OrderedDict()
        self._saved = labels_of(model)
        self._changes = self._read() if self._path.exists() else Labels(self._saved.classes, {})

    def labels(self) -> tuple[Classes, dict[str, Mark]]:
        """Returns the classes, and the mark of every image that has one."""
        with self._lock:
            marks = self._saved.marks | self._changes.marks
            return self._changes.classes, {image: mark for image, mark in marks.items() if mark}

    def mark(self, marks: Mapping[str, Mark | None]) -> str:
        """Labels or skips some images, or takes their marks away."""
        with self._lock:
            for label in {mark.label for mark in marks.values() if mark and mark.label is not None}:
                self._known(label)
            return self._change(Labels(self._changes.classes, dict(marks)))

    def change_class(self, action: Action, name: str, to: str = "") -> str:
        """`to` is the new name, or the class to merge into. "normal" without a name leaves no class normal."""
        with self._lock:
            names, normal = self._changes.classes
            match action:
                case "add":
                    return self._change(Labels(Classes((*names, _new_name(name, names)), normal), {}))
                case "rename":
                    return self._replace_class(name, _new_name(to, [own for own in names if own != name]))
                case "merge":
                    return self._replace_class(name, self._known(to))
                case "remove":
                    return self._replace_class(name, None)
                case "normal":
                    return self._change(Labels(Classes(names, self._known(name) if name else None), {}))

    def undo(self, ticket: str) -> str:
        """Takes a change back, apart from what has been changed again since, as in another tab."""
        with self._lock:
            if ticket not in self._undos:
                raise InputError("That change can no longer be undone; set the labels by hand.")
            (before, after), (classes, marks) = self._undos[ticket], self.labels()
            if before.classes != after.classes != classes:
                raise InputError("The classes have been changed since, so that cannot be undone; change them by hand.")
            restored = {image: mark for image, mark in before.marks.items() if marks.get(image) == after.marks[image]}
            return self._change(Labels(classes if before.classes == after.classes else before.classes, restored))

    def settle(self, model: Model) -> None:
        """Forgets the changes that this classifier, which has just been saved, holds."""
        with self._lock:
            self._saved, (classes, marks) = labels_of(model), self._changes
            unsaved = {image: mark for image, mark in marks.items() if self._saved.marks.get(image) != mark}
            self._write(Labels(classes, unsaved))

    def _replace_class(self, old: str, new: str | None) -> str:
        self._known(old)
        (names, normal), marks = self.labels()
        stays = new is not None and (new == old or new not in names)
        classes = tuple(new or old if name == old else name for name in names if name != old or stays)
        moved = {
            image: None if new is None else mark._replace(label=new)
            for image, mark in marks.items()
            if mark.label == old
        }
        return self._change(Labels(Classes(classes, normal if normal != old else new if stays else None), moved))

    def _change(self, change: Labels) -> str:
        classes, marks = self.labels()
        before = Labels(classes, {image: marks.get(image) for image in change.marks})
        self._write(Labels(_with_classes_of(change.classes, marks | change.marks), self._changes.marks | change.marks))
        self._undos[ticket := secrets.token_hex(8)] = before, change
        if len(self._undos) > _MAX_UNDOS:
            self._undos.popitem(last=False)
        self.version += 1
        return ticket

    def _known(self, name: str) -> str:
        if name not in self._changes.classes.names:
            raise InputError(f"There is no class {name!r}, which may have been renamed or removed; choose another.")
        return name

    def _write(self, changes: Labels) -> None:
        stored = _Stored.model_construct(saved=self._saved.classes, changes=changes)
        Writer(overwrite=True).write(self._path, stored.model_dump_json().encode())
        if os.name == "posix":  # The file's new name is on the disk only once its folder is.
            folder = os.open(self._path.parent, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Some network filesystems cannot do this, and need not.
                os.fsync(folder)
            os.close(folder)
        self._changes = changes

    def _read(self) -> Labels:
        """Returns the stored changes, with the classes as any other command has left them since."""
        try:
            stored = _Stored.model_validate_json(self._path.read_bytes())
        except pydantic.ValidationError:
            raise InputError(f"{self._path} is damaged; remove it, which loses the labels not yet learned.") from None
        then, now, (classes, marks) = stored.saved, self._saved.classes, stored.changes
        kept = [name for name in classes.names if name in now.names or name not in then.names]
        names = tuple(dict.fromkeys([*kept, *(name for name in now.names if name not in then.names)]))
        normal = classes.normal if classes.normal != then.normal and classes.normal in names else now.normal
        return Labels(_with_classes_of(Classes(names, normal), {**self._saved.marks, **marks}), marks)


def _with_classes_of(classes: Classes, marks: Mapping[str, Mark | None]) -> Classes:
    """Adds any class that an image has, and that is not among these."""
    used = (mark.label for mark in marks.values() if mark and mark.label is not None)
    return classes._replace(names=tuple(dict.fromkeys([*classes.names, *used])))


def _new_name(typed: str, others: Sequence[str]) -> str:
    """Returns a class's name without stray spaces, or refuses one that a fit would."""
    name = " ".join(typed.split())
    if not label_key(name) or len(name) > _MAX_NAME_LENGTH:
        raise InputError(f"A class needs a name of 1 to {_MAX_NAME_LENGTH} characters; type one.")
    if same := [other for other in others if label_key(other) == label_key(name)]:
        raise InputError(f"There is a class {same[0]!r} already; choose another name, or merge the two.")
    try:
        return as_list([name])[0]
    except InputError:
        raise InputError(f"Other programs read {name!r} as a missing label; choose another name.") from None
