"""Keeps a classifier, and its guesses for a folder of images, up to date with the journal of labels.

Three threads work behind the page: one embeds the folder, one fits and guesses, and one saves. Each takes the latest
state when it begins a round, so a burst of labels costs one fit.
"""

import contextlib
import functools
import itertools
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.backbones.loading import as_backbone, quick_name
from ifr_jax.classifier import Settings, saving
from ifr_jax.classifier.fitting import fit_changed, views_for, why_not_fitted_again
from ifr_jax.classifier.inputs import MAX_UNLABELLED, Labelled, at_most, choose_decoding, file_source
from ifr_jax.classifier.labels import as_integers_among, folder_names
from ifr_jax.classifier.predicting import Answer, Model, softmax
from ifr_jax.classifier.saving import Saved
from ifr_jax.classifier.suggesting import pick
from ifr_jax.core.outputs import POOLED, Features, Readout
from ifr_jax.data.images import has_image_extension
from ifr_jax.data.sources.listing import Skipped, images_under
from ifr_jax.errors import InputError, first_line
from ifr_jax.features.cache import FeatureCache, Request
from ifr_jax.features.decoding import Content, Source
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods.pyramid_features import STAGES
from ifr_jax.runtime.compilation import cache_folder
from ifr_jax.runtime.devices import chunks, pipeline
from ifr_jax.server.journal import Classes, Journal, Mark, ids_of, labels_of
from ifr_jax.storage import files
from ifr_jax.storage.folders import sole_writer

ADDED = "added"
"""The subfolder that dropped files are copied to."""

_POLL_SECONDS = 0.05
_BLOCK_SECONDS = 1.5  # A block of images grows until it takes about so long to embed.
_GUESSED_AT_ONCE, _SEARCHED_AT_ONCE, _KEPT_BLOCKS = 128, 2, 32
_DIGITS = 4
_SUGGESTED_AHEAD, _SUGGESTED_AT_ONCE, _PREPARED_AHEAD = 24, 12, 4
_CHOICE, _MAX_CANDIDATES = 3, 1024  # While the folder is embedded, at most one image in `_CHOICE` is suggested.
_QUIET_SECONDS, _MAX_UNSAVED_SECONDS = 2.5, 30  # A save waits for a pause in the labelling, but not for ever.

_log = logging.getLogger(__name__)


class Album:
    """The images under one folder. Each gets its id, which is its digest, once it is embedded.

    Attributes:
        ids: Of the distinct images, in the order in which they were embedded. The list only grows.
        paths: For each id, the files that have those pixels.
        problems: Why each of the other files is left out.
        num_waiting: How many files have yet to be embedded.
    """

    def __init__(self, folder: Path, embedder: Embedder, model: Model | None) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder; give --images the folder that holds your images.")
        self.folder, self.ids, self.paths = folder, list[str](), dict[str, list[str]]()
        found = (self._confined(own) for own in images_under(folder) if not isinstance(own, Skipped))
        self._sources = at_most(found, MAX_UNLABELLED, "unlabelled")
        self.num_waiting, self.problems = len(self._sources), list[str]()
        self.decoding = choose_decoding(self._sources, embedder.preprocessing, model.decoding if model else None)
        self.readout = model.method.needs.representation if model and model.num_images else STAGES
        self._numbers, self._lock = dict[str, int](), threading.Lock()
        cache = FeatureCache(cache_folder(), embedder.fingerprint)
        room = 2 * MAX_UNLABELLED  # For dropped files too.
        self.store = FeatureStore("images", self._source, room, embedder, cache, keeps_signatures=True, is_lenient=True)

    def source(self, image: str) -> Source:
        return self._source(self._numbers[image])

    def name(self, path: str) -> str:
        return Path(path).relative_to(self.folder).as_posix()

    def read(self, images: Sequence[str], readout: Readout) -> Features:
        return self.store.read(np.array([self._numbers[image] for image in images]), readout)

    def read_each(self, images: Sequence[str], readouts: Sequence[Readout]) -> list[Features]:
        return [self.read(images, readout) for readout in readouts]

    def embed_in_blocks(self) -> Iterator[None]:
        """Embeds a block at each step. The order is random, so that the first few stand for the whole folder."""
        waiting = np.random.default_rng(0).permutation(self.num_waiting)
        size = least = 2 * self.store.embedder.batch_size
        while len(waiting):
            start, (block, waiting) = time.monotonic(), np.split(waiting, [size])
            self._embed(block)
            self.num_waiting = len(waiting)
            size = 2 * size if time.monotonic() - start < _BLOCK_SECONDS else max(size // 2, least)
            yield

    def prepare(self, image: str, num_labels: int) -> None:
        """Embeds the views that a fit will need of an image, if it is labelled next."""
        if self.readout == STAGES:
            self.store.embed([Request(STAGES, np.array([self._numbers[image]]), own) for own in views_for(num_labels)])

    def add(self, upload: Source) -> str:
        """Copies a file into the folder, under a name that no other has, and returns its image's id."""
        upload.load()
        if choose_decoding([upload], self.store.embedder.preprocessing, self.decoding) != self.decoding:
            raise InputError(f"{upload.name} has more than 8 bits; copy it into the folder, and start again.")
        stem, extension = os.path.splitext(upload.name) if has_image_extension(upload.name) else (upload.name, "")
        (stem,) = folder_names([stem.replace("\\", "/").rpartition("/")[2] or "image"])
        paths = (self.folder / ADDED / f"{stem}{f' ({n})' * (n > 1)}{extension}" for n in itertools.count(1))
        content = upload.read()
        assert isinstance(content, bytes)
        with self._lock, files.explaining_failure(self.folder / ADDED):
            self._check_inside(self.folder / ADDED)
            path = next(own for own in paths if not os.path.lexists(own) or files.read(own) == content)
            if not path.exists():
                files.write(path, content)
            self._sources.append(self._confined(str(path)))
            number = len(self._sources) - 1
        if not (ids := self._embed(np.array([number]))):
            raise self.store.unreadable[number]
        return ids[0]

    def _embed(self, numbers: np.ndarray) -> list[str]:
        self.store.embed([Request(self.readout, numbers), Request(POOLED, numbers)])
        self.problems += [str(self.store.unreadable[n]) for n in numbers.tolist() if n in self.store.unreadable]
        readable = numbers[~np.isin(numbers, list(self.store.unreadable))]
        ids = [signature.digest.hex() for signature in self.store.signatures(readable)]
        with self._lock:
            for number, image in zip(readable.tolist(), ids, strict=True):
                is_new = self._numbers.setdefault(image, number) == number
                self.paths[image] = list(dict.fromkeys([*self.paths.get(image, ()), self._sources[number].name]))
                if is_new:
                    self.ids.append(image)
        return ids

    def _source(self, number: int) -> Source:
        return self._sources[number].decoded_by(self.decoding)

    def _confined(self, found: str | InputError) -> Source:
        """Returns a file that is checked at every reading, since a link may take its place."""
        source = file_source(found)
        path = source.name or self.folder / "_"  # A subfolder that cannot be listed has no name.

        def read() -> Content:
            self._check_inside(path)
            return source.read()

        return Source(source.name, read, lambda: source.stamp() if self._is_inside(path) else None)

    def _is_inside(self, path: str | Path) -> bool:
        return os.path.realpath(path).startswith(os.path.join(os.path.realpath(self.folder), ""))

    def _check_inside(self, path: str | Path) -> None:
        if not self._is_inside(path):
            raise InputError(f"{path} is reached by a link that leads out of the folder; put a copy in its place.")


class Guess(NamedTuple):
    """An image's likeliest class, and its familiarity and anomaly if the classifier has those."""

    label: str
    probability: float
    familiarity: float | None
    anomaly: float | None

    @classmethod
    def of(cls, model: Model, answer: Answer) -> "Guess":
        familiarity, anomaly = (own and round(own, _DIGITS) for own in (answer.familiarity, answer.anomaly))
        probability = round(softmax(answer.logits).max().item(), _DIGITS)
        return cls(str(model.labels[answer.logits.argmax()]), probability, familiarity, anomaly)


class Lesson(NamedTuple):
    """What has been learned at one version: any classifier, and each image's latest guess, the oldest first.

    `stale` are the images that this classifier has yet to guess. Only a search for defects is so slow as to leave any.
    """

    version: int
    saved: Saved | None
    guesses: dict[str, Guess]
    stale: Sequence[str] = ()


class Learner:
    """A folder of images, the journal of their labels, and the classifier that follows it.

    Attributes:
        suggested: The ids of the images that are most worth labelling. The list only grows, so nothing moves on a page.
        errors: Why each of "embed", "learn" and "save" last failed, if it did.
        stored: The classifier that is in the folder.
        revision: Changes whenever anything here does.
    """

    def __init__(self, folder: Path, images: Path, backbone: str, saved: Saved | None) -> None:
        if saved and (reason := why_not_fitted_again(saved.model, has_pool=False)):
            raise InputError(f"{folder} cannot learn more, so leave out --images. {reason}")
        model = saved.model if saved else None
        self.folder, self.journal, self.stored, self._first = folder, Journal(folder, model), saved, saved
        self._settings = saved.settings if saved else Settings("pyramid", backbone, None, None, False, 0)
        self.embedder = model.embedder if model else Embedder(as_backbone(quick_name(backbone)))
        self.album = Album(images, self.embedder, model)
        self.lesson, self._latest, self._fitted_to = Lesson(-1, saved, {}), saved, _table(*labels_of(model))
        self.suggested, self.errors, self.revision = list[str](), dict[str, str](), secrets.token_hex(8)
        self._has_rehearsed = False
        self._read_block = functools.lru_cache(_KEPT_BLOCKS)(self.album.read_each)  # Every round reads the same ones.
        self._is_due, self._is_resting, self._is_unsaved, self._is_over = (threading.Event() for _ in range(4))

    @classmethod
    @contextlib.contextmanager
    def working(
        cls, folder: Path, images: Path, backbone: str, load: Callable[[], Saved | None]
    ) -> Iterator["Learner"]:
        """Yields a learner at work, as the only writer of the classifier. On leaving, it learns and saves the rest."""
        with ThreadPoolExecutor(1) as writer, contextlib.ExitStack() as stack:
            lock = contextlib.ExitStack()  # It belongs to the thread that saves.
            stack.callback(lambda: writer.submit(lock.close).result())
            writer.submit(lock.enter_context, sole_writer(folder)).result()
            learner = cls(folder, images, backbone, load())
            stack.callback(learner.album.store.cache.close)
            threads = [threading.Thread(target=work, daemon=True) for work in (learner._learn, learner._embed)]
            learner.wake()
            for thread in threads:
                thread.start()
            writer.submit(learner._keep_saving)
            try:
                yield learner
            finally:
                learner._is_over.set()
                learner._is_unsaved.set()
                learner.wake()
                threads[0].join()
                writer.submit(learner._save).result()
                threads[1].join()

    @property
    def version(self) -> int:
        """Rises with each change to the journal, and when the folder is embedded, which may bring labelled images."""
        return (not self.album.num_waiting) + self.journal.version

    def wake(self) -> None:
        """Says that the labels or the images have changed."""
        self._is_due.set()
        self._announce()

    def catch_up(self) -> None:
        """Waits until every label so far has been learned, and raises the reason if it cannot be."""
        version = self.version
        while self.lesson.version < version and not self._is_over.wait(_POLL_SECONDS):
            pass
        if error := self.errors.get("learn"):
            raise InputError(f"{error}.")

    def _announce(self) -> None:
        self.revision = secrets.token_hex(8)

    def _embed(self) -> None:
        with self._reporting("embed"):
            for _ in self.album.embed_in_blocks():
                self._is_resting.wait()  # A person is waiting for the fit, so that gets the processor.
                self.wake()
                if self._is_over.is_set():
                    return

    def _learn(self) -> None:
        is_last = False
        while not is_last:
            self._is_resting.set()
            self._is_due.wait()
            self._is_due.clear()
            is_last, version, (classes, marks) = self._is_over.is_set(), self.version, self.journal.labels()
            with self._reporting("learn"):
                can_guess = self._fit(classes, marks)
                if not is_last:
                    self.lesson = self._guess(version, marks) if can_guess else Lesson(version, None, {})
                    self._announce()
                    self._suggest(marks)
                    self._prepare([image for image in self.suggested if image not in marks], len(marks))
            self.lesson = self.lesson._replace(version=version)
            self._announce()
        self._is_resting.set()

    def _fit(self, classes: Classes, marks: dict[str, Mark]) -> bool:
        """Fits to the labelled images that are at hand, if they have changed. Returns whether they are enough."""
        models = [saved.model for saved in (self._latest, self._first) if saved]
        usable = [
            {image: mark for image, mark in marks.items() if image in known or self._is_at_hand(image)}
            for known in [set(ids_of(model)) for model in models] or [set()]
        ]
        # The first classifier has the images from elsewhere that were removed, and that an undo has brought back.
        marks = max(usable, key=len)
        earlier = models[usable.index(marks)] if models else None
        normal, marks = table = _table(classes, marks)
        used = {mark.label for mark in marks.values()}
        if table == self._fitted_to:
            return self._latest is not None
        if len(used) < 2 and not (used and (normal in used or (earlier and len(earlier.labels) == 1))):
            return False

        self._is_resting.clear()
        known = earlier.labels if earlier else ()
        labels: dict[Any, Any] = dict(zip(classes.names, as_integers_among(classes.names, known), strict=True))
        labels |= {str(label): label for label in known}
        kept, new = {}, dict(marks)
        for row, (image, example) in enumerate(zip(ids_of(earlier), earlier.examples, strict=True) if earlier else ()):
            if mark := new.pop(image, None):
                path = self.album.paths.get(image, [example.path])[0]
                kept[row] = example._replace(label=labels[mark.label], is_guess=mark.kind == "guess", path=path)
        unseen = [labels[name] for name in classes.names if name not in used]
        added = Labelled(list(map(self.album.source, new)), [labels[own.label] for own in new.values()], unseen=unseen)
        settings = self._settings._replace(normal=labels[normal] if normal in used else None)
        model, report = fit_changed(settings, earlier, kept, added, self.embedder, self.album.decoding)
        self._latest, self._fitted_to = Saved(model, report, settings), table
        self._is_unsaved.set()
        return True

    def _is_at_hand(self, image: str) -> bool:
        return image in self.album.paths and os.path.isfile(self.album.source(image).name)

    def _guess(self, version: int, marks: dict[str, Mark]) -> Lesson:
        """Guesses the images that the latest classifier has not; or if it looks for defects, the most urgent few."""
        assert self._latest is not None
        model, guesses = self._latest.model, dict(self.lesson.guesses)
        old = self.lesson.stale if self.lesson.saved is self._latest else guesses
        stale = dict.fromkeys([*(image for image in self.album.ids if image not in guesses), *old])
        if model.defects:
            urgent = (image for image in self.suggested if image in stale)
            stale = dict.fromkeys(own for own in (*urgent, *stale) if own not in marks or marks[own].label is None)
        now = list(stale)[: _SEARCHED_AT_ONCE if model.defects else None]

        def guess(images: list[str]) -> list[Guess]:
            answers = model.answer_features(*self._read_block(tuple(images), model.readouts))
            for place, image in enumerate(images):
                if model.defects and self._is_at_hand(image):
                    answers[place] = model.inspected(answers[place], model.full_image(self.album.source(image)))
            return [Guess.of(model, answer) for answer in answers]

        found = itertools.chain.from_iterable(pipeline(guess, chunks(now, _GUESSED_AT_ONCE)))
        for image, own in zip(now, found, strict=True):
            guesses.pop(image, None)
            guesses[image] = own
        if len(now) < len(stale):
            self._is_due.set()
        return Lesson(version, self._latest, guesses, list(stale)[len(now) :])

    def _suggest(self, marks: dict[str, Mark]) -> None:
        """Adds to the suggestions if few are left, by what the labelled and the suggested images do not cover."""
        ids, taken = list(self.album.ids), {*marks, *self.suggested}
        ahead = [image for image in self.suggested if image not in marks]
        free = [image for image in ids if image not in taken]
        count = min(
            _SUGGESTED_AT_ONCE, len(ids) // _CHOICE - len(self.suggested) if self.album.num_waiting else len(free)
        )
        if len(ahead) >= _SUGGESTED_AHEAD or count < 1 or not free:
            return
        rng, readout = np.random.default_rng(len(taken)), STAGES if self.album.readout == STAGES else POOLED
        covered = rng.permutation([image for image in ids if image in taken])[:_MAX_CANDIDATES].tolist()
        places = pick(
            lambda some: self.album.read([free[place] for place in some], readout),
            rng.permutation(len(free))[:_MAX_CANDIDATES],
            count,
            self.album.read(covered, readout) if covered else None,
        )
        self.suggested += [free[place] for place in places]
        if places:
            self.wake()

    def _prepare(self, ahead: list[str], num_labels: int) -> None:
        """While the person decides, embeds what the next labels will need; and once, compiles by a trial fit."""
        for image in ahead[:_PREPARED_AHEAD]:
            if not self._is_due.is_set():
                self.album.prepare(image, num_labels + 1)
        if not (self._latest or self._has_rehearsed) and len(ahead) >= _SUGGESTED_AT_ONCE:
            self._has_rehearsed, trial = True, Labelled(list(map(self.album.source, ahead[:2])), [0, 1])
            model, _ = fit_changed(self._settings, None, {}, trial, self.embedder, self.album.decoding)
            model.answer_features(*self.album.read_each(ahead, model.readouts))

    def _keep_saving(self) -> None:
        while self._is_unsaved.wait() and not self._is_over.is_set():
            deadline, version = time.monotonic() + _MAX_UNSAVED_SECONDS, -1
            while version != self.version and time.monotonic() < deadline:
                version = self.version
                self._is_over.wait(_QUIET_SECONDS)
            self._is_unsaved.clear()
            self._save()
            if self._is_over.is_set():
                return

    def _save(self) -> None:
        if (saved := self._latest) and saved is not self.stored:
            with self._reporting("save"):
                saving.save(self.folder, saved, overwrite=True)  # Any class that it lacks, a person has removed.
                self.journal.settle(saved.model)
                self.stored = saved

    @contextlib.contextmanager
    def _reporting(self, work: str) -> Iterator[None]:
        """Keeps a failure for the page to show, so that the thread lives to try again."""
        try:
            yield
            self.errors.pop(work, None)
        except Exception as error:
            if self.errors.get(work) != (message := first_line(error)):
                _log.warning("Cannot %s: %s.", work, message, exc_info=not isinstance(error, InputError))
            self.errors[work] = message
        self._announce()


def _table(classes: Classes, marks: dict[str, Any]) -> tuple[str | None, dict[str, Mark]]:
    """Returns all that a fit depends on: the normal class, and the marks that have a label."""
    return classes.normal, {image: mark for image, mark in marks.items() if mark.label is not None}
