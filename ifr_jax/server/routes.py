"""What the page asks of the server: the state of the labelling, changes to it, pictures and downloads."""

import asyncio
import io
import secrets
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
from fastapi import APIRouter, Body, Depends, HTTPException, Request, Response, UploadFile
from fastapi.responses import JSONResponse

from ifr_jax.backbones.preprocessing import per_input
from ifr_jax.classifier.editing import describe
from ifr_jax.classifier.explaining import evidence, frame_of, nearest_rows
from ifr_jax.classifier.export import export_model
from ifr_jax.classifier.inspection import SCALE, tint
from ifr_jax.classifier.predicting import Model
from ifr_jax.classifier.report import held_out_outcomes
from ifr_jax.classifier.saving import Saved
from ifr_jax.core.outputs import POOLED
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import Source
from ifr_jax.server.journal import Action, Mark, ids_of
from ifr_jax.server.learner import ADDED, Guess, Learner
from ifr_jax.text import csv_line, spelled_out

_SIDES = {"small": 320, "large": 1400}
_JPEG_QUALITY = 85
_NUM_NEAREST, _MAX_PROBLEMS, _MAP_SIDE = 6, 100, 64
_DIGITS = 4
_SESSION = secrets.token_hex(8)  # By which a page knows that the server has been started again.
_POLL_SECONDS, _MAX_POLLS = 0.01, 2000

router = APIRouter(prefix="/api", tags=["Labelling, which the page uses and which may change"])
Text = Annotated[str, Body(embed=True)]


async def _learner(request: Request) -> Learner:
    return request.app.state.learner


Work = Annotated[Learner, Depends(_learner)]


async def _known(image: str, learner: Work) -> str:
    if image not in learner.album.paths:
        raise HTTPException(404, "The folder has no image with that id.")
    return image


Image = Annotated[str, Depends(_known)]


def _model(learner: Learner) -> Model:
    if (saved := learner.lesson.saved) is None:
        raise HTTPException(409, "There is no classifier yet; label images of two classes.")
    return saved.model


def summary(saved: Saved) -> dict[str, Any]:
    """Returns what the page says of a classifier."""
    facts, classes = describe(saved), list(map(str, saved.model.labels))
    notes = {"verdict": saved.report.verdict, "advice": saved.report.advice, "defects": saved.report.defects}
    return facts | notes | {"classes": classes, "sizes": list(facts["classes"].values())}


@router.get("/state")
async def state(request: Request, learner: Work, after: str = "", known: int = 0) -> Response:
    """Waits until the revision is other than `after`. It leaves out the names of the first `known` images."""
    for _ in range(_MAX_POLLS):
        if learner.revision != after or request.app.state.is_closing:
            break
        await asyncio.sleep(_POLL_SECONDS)
    return await asyncio.to_thread(lambda: JSONResponse(_state(learner, known)))


def _state(learner: Learner, known: int) -> dict[str, Any]:
    """The threads go on meanwhile, so what says how recent the state is, is read before the rest."""
    album = learner.album
    revision, waiting, version, lesson = learner.revision, album.num_waiting, learner.version, learner.lesson
    (classes, marks), suggested, ids = learner.journal.labels(), list(learner.suggested), list(album.ids)
    return {
        "session": _SESSION,
        "revision": revision,
        "version": version,
        "learned": lesson.version,
        "stored": lesson.saved is learner.stored,
        "folders": {
            "model": spelled_out(str(learner.folder)),
            "images": spelled_out(str(album.folder)),
            "added": ADDED,
        },
        "images": [(image, spelled_out(album.name(album.paths[image][0]))) for image in ids[known:]],
        "waiting": waiting,
        "problems": {"count": len(album.problems), "first": list(map(spelled_out, album.problems[:_MAX_PROBLEMS]))},
        "errors": {work: spelled_out(error) for work, error in dict(learner.errors).items()},
        "classes": classes.names,
        "normal": classes.normal,
        "marks": marks,
        "suggested": suggested,
        "model": lesson.saved and summary(lesson.saved),
        "guesses": [lesson.guesses.get(image) for image in ids],
        "stale": len(lesson.stale),
        "tested": _tested(lesson.saved.model) if lesson.saved else {},
    }


def _tested(model: Model) -> dict[str, tuple[str, float]]:
    """Returns the guess that each labelled image got while it was held out, and its probability."""
    if model.held_out is None:
        return {}
    (held, outcomes), ids = held_out_outcomes(model), ids_of(model)
    rows = zip(held, outcomes.predicted, outcomes.sureness.round(_DIGITS).tolist(), strict=True)
    return {ids[row]: (str(model.labels[place]), probability) for row, place, probability in rows}


def _acknowledge(learner: Learner, ticket: str) -> dict[str, Any]:
    learner.wake()
    return {"ticket": ticket, "version": learner.version}


@router.post("/labels")
def label(learner: Work, labels: Annotated[dict[str, str | None], Body(embed=True)]) -> dict[str, Any]:
    """Gives each of some images, by id, a class's name; or null, for no label. The answer comes once it is on disk."""
    return _mark(learner, {image: None if name is None else Mark(name) for image, name in labels.items()})


@router.post("/skip")
def skip(learner: Work, images: Annotated[list[str], Body(embed=True)]) -> dict[str, Any]:
    return _mark(learner, dict.fromkeys(images, Mark(None, "skip")))


def _mark(learner: Learner, marks: dict[str, Mark | None]) -> dict[str, Any]:
    _, marked = learner.journal.labels()
    if not all(image in learner.album.paths or image in marked for image in marks):
        raise HTTPException(404, "The folder has no image with that id.")
    return _acknowledge(learner, learner.journal.mark(marks))


@router.post("/undo")
def undo(learner: Work, ticket: Text) -> dict[str, Any]:
    return _acknowledge(learner, learner.journal.undo(ticket))


@router.post("/classes/{action}")
def change_class(learner: Work, action: Action, name: Text = "", to: Text = "") -> dict[str, Any]:
    return _acknowledge(learner, learner.journal.change_class(action, name, to))


@router.post("/images")
def add_image(learner: Work, file: UploadFile) -> dict[str, str]:
    """Copies an image into the folder's subfolder `added`."""
    content = file.file.read()
    image = learner.album.add(Source(file.filename or "image", lambda: content))
    learner.wake()
    return {"id": image}


@router.get("/images/{image}")
def picture(learner: Work, image: Image, size: Literal["small", "large"] = "small") -> Response:
    """Returns the image as the classifier reads it, in a JPEG without metadata."""
    side = _SIDES[size]
    shown = learner.album.source(image).decoded_by(learner.album.decoding._replace(min_side=side)).load()
    shown.thumbnail((side, side))
    shown.info.clear()
    shown.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return Response(file.getvalue(), media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})


@router.get("/images/{image}/nearest")
def nearest(learner: Work, image: Image) -> list[str]:
    """Returns the ids of the labelled images that are most like this one."""
    model = _model(learner)
    ids, rows = ids_of(model), nearest_rows(model, learner.album.read([image], POOLED)[0])
    return [ids[row] for row in rows if ids[row] != image][:_NUM_NEAREST]


@router.get("/images/{image}/evidence")
def explanation(learner: Work, image: Image, label: str) -> dict[str, Any]:
    """Returns a map of the log-odds that each part adds to a label, and the shares of the image that the map spans."""
    model = _model(learner)
    if label not in (names := list(map(str, model.labels))) or len(names) < 2:
        raise InputError(f"The classifier has yet to learn {label!r} and another class; label some images of each.")
    values = evidence(model, shown := learner.album.source(image).load(), names.index(label))
    frame = frame_of(jax.tree.leaves(per_input(model.backbone.preprocessing))[0], shown.size)
    step = -(-max(values.shape) // _MAP_SIDE)
    return {"values": values[step // 2 :: step, step // 2 :: step].round(_DIGITS).tolist(), "frame": frame.tolist()}


@router.get("/images/{image}/defects")
def defects(learner: Work, image: Image) -> dict[str, Any]:
    """Returns the red, green, blue and opacity with which a heat map tints each patch, and the scale of those."""
    model = _model(learner)
    anomalies = model.check_defects().map_of(model.full_image(learner.album.source(image)))
    return {"colours": np.asarray(tint(anomalies)).tolist(), "scale": list(SCALE.items())}


@router.get("/labels.csv")
def labels_csv(learner: Work) -> Response:
    """Returns a person's labels, with paths from the folder of images. `ifr fit` reads the file there."""
    _, marks = learner.journal.labels()
    labels = {image: [mark.label] for image, mark in marks.items() if mark.kind == "label"}
    return _csv(learner, ["label"], labels)


@router.get("/guesses.csv")
def guesses_csv(learner: Work) -> Response:
    """Returns a row for every image: a person's label, or else the guess."""
    learner.catch_up()
    (_, marks), (_, saved, guesses, _) = learner.journal.labels(), learner.lesson
    columns = [name for name in Guess._fields[1:] if name != "anomaly" or (saved and saved.model.defects)]
    blank = [None] * (1 + len(columns))
    rows = {image: [None, *guesses.get(image, blank)[: len(blank)]] for image in list(learner.album.ids)}
    rows |= {image: [mark.label, *blank] for image, mark in marks.items() if mark.kind == "label"}
    return _csv(learner, ["label", "guess", *columns], rows)


def _csv(learner: Learner, headings: list[str], cells: dict[str, list[Any]]) -> Response:
    album = learner.album
    rows = sorted([album.name(path), *own] for image, own in cells.items() for path in album.paths.get(image, ()))
    text = "".join(map(csv_line, [["path", *headings], *rows]))
    return Response(text.encode(errors="backslashreplace"), media_type="text/csv")


@router.get("/model.onnx")
def model_onnx(learner: Work) -> Response:
    """Returns the classifier of all the labels so far, as `ifr export` writes it."""
    learner.catch_up()
    with tempfile.TemporaryDirectory() as scratch:
        export_model(_model(learner), path := Path(scratch, "model.onnx"))
        return Response(path.read_bytes(), media_type="application/octet-stream")
