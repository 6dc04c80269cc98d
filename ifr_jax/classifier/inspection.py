"""What a person is shown of defects: heat maps, misses against false alarms, and the AUROC of images and of pixels."""

import io
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ifr_jax.classifier.defects import images_needed, sounds_normal
from ifr_jax.classifier.inputs import file_source, files_at
from ifr_jax.classifier.places import image_of, located
from ifr_jax.classifier.predicting import Model, Reply
from ifr_jax.data.images import read_pixels
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import Source
from ifr_jax.storage import files
from ifr_jax.storage.outputs import Writer
from ifr_jax.storage.privacy import shareable_names

if TYPE_CHECKING:
    from ifr_jax.classifier.report import Outcomes

# The one scale of every heat map: an anomaly, and the red, green, blue and opacity that it is tinted with.
SCALE = {0.5: (0, 90, 255, 0), 0.8: (0, 200, 255, 80), 1.0: (255, 230, 0, 150), 1.5: (255, 0, 0, 170)}

_SIDES = (256, 1600)  # The least and the most of a picture's longer side.
_KEY_WIDTH, _KEY_HEIGHT, _KEY_MARGIN = 190, 40, 14
_KEY_MARKS = {0.5: "0.5", 1.0: "1: flagged", 1.5: "1.5+"}
_NUM_CARDS, _CARD_SIDE = 6, 256  # Of each kind on a page.
_SHARES = (0.01, 0.05, 0.1, 0.2)
_PIXEL_LEVELS = np.geomspace(1e-3, 1e3, 2**14)  # Pixels are counted by level, so that memory does not grow with them.


class Card(NamedTuple):
    """An image on a page, with its heat map if it can still be read."""

    path: str
    label: Any
    anomaly: float
    picture: Image.Image | None


def enlarged(anomaly_map: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes a map of patches to an image's width and height."""
    return np.array(Image.fromarray(np.asarray(anomaly_map, np.float32)).resize(size, Image.Resampling.BILINEAR))


def tint(anomalies: np.ndarray) -> Image.Image:
    """Returns the colours and opacities that `SCALE` gives to a map."""
    channels = [np.interp(anomalies, list(SCALE), channel) for channel in zip(*SCALE.values(), strict=True)]
    return Image.fromarray(np.dstack(channels).round().astype(np.uint8))


def heat_map(image: Image.Image, anomaly_map: np.ndarray, longest: int = _SIDES[1]) -> Image.Image:
    """Draws a map over its image in grey, above the key."""
    factor = min(max(*image.size, _SIDES[0]), longest) / max(image.size)
    width, height = (max(1, round(factor * side)) for side in image.size)
    grey = image.convert("L").resize((width, height)).convert("RGBA")
    picture = Image.new("RGB", (max(width, _KEY_WIDTH), height + _KEY_HEIGHT), "white")
    tinted = Image.alpha_composite(grey, tint(enlarged(anomaly_map, grey.size)))
    picture.paste(tinted, ((picture.width - width) // 2, 0))

    low, high, length = min(SCALE), max(SCALE), _KEY_WIDTH - 2 * _KEY_MARGIN
    bar, left = tint(np.tile(np.linspace(low, high, length), (12, 1))), (picture.width - length) // 2
    picture.paste(Image.alpha_composite(Image.new("RGBA", bar.size, "silver"), bar), (left, height + 6))
    for level, words in _KEY_MARKS.items():
        place = left + length * (level - low) / (high - low), height + 22
        ImageDraw.Draw(picture).text(place, words, "black", anchor="mt", font_size=12)
    return picture


def writing_heat_maps(
    model: Model, replies: Iterable[Reply], images: Sequence[Source], folder: Path, overwrite: bool
) -> Iterator[Reply]:
    """Passes on the replies for files, and draws each. Those among `images` keep their subfolders."""
    writer, names, taken = Writer.in_folder(folder, overwrite), shareable_names([image.name for image in images]), set()
    for path, answer in replies:
        if not isinstance(answer, InputError) and answer.anomaly_map is not None:
            stem = os.path.splitext(names.get(path) or os.path.basename(path))[0]
            while stem.casefold() in taken:
                stem += "_"
            taken.add(stem.casefold())
            picture, content = heat_map(model.full_image(file_source(path)), answer.anomaly_map), io.BytesIO()
            picture.save(content, "PNG", compress_level=1)
            writer.write(folder / f"{stem}_heatmap.png", content.getvalue())
        yield path, answer


def auroc(good: np.ndarray, defective: np.ndarray) -> float:
    """Returns the chance that a defective one is on a higher level than a good one, given the counts on each level."""
    return float(defective @ (np.cumsum(good) - good / 2) / good.sum() / defective.sum())


def findings(anomalies: np.ndarray, is_good: np.ndarray, kind: str = "") -> list[str]:
    """Returns sentences on how well these anomalies tell the defective images from the good ones."""
    good, defective = anomalies[is_good], anomalies[~is_good]
    counts = {
        f"{np.sum(good > 1):,} of {len(good):,} {kind}good images are flagged": len(good),
        f"{np.sum(defective <= 1):,} of {len(defective):,} {kind}defective ones are missed": len(defective),
    }
    lines = [f"At an anomaly above 1, {' and '.join(words for words, count in counts.items() if count)}."]
    if not (len(good) and len(defective)):
        return lines
    levels = np.unique(anomalies, return_inverse=True)[1]
    area = auroc(*(np.bincount(levels[rows], minlength=len(levels)) for rows in (is_good, ~is_good)))
    lines.append(f"AUROC of images: {area:.1%}.")
    for share in (share for share in _SHARES if len(good) >= images_needed(share)):
        level = np.quantile(good, 1 - share, method="weibull")
        lines.append(
            f"For {share:.0%} false alarms, flag above {level:.2f} and miss {np.mean(defective <= level):.0%}."
        )
    if min(len(good), len(defective)) < images_needed(_SHARES[2]):
        lines.append("These images are too few to know the misses well; test at least 20 of each kind.")
    return lines


def fit_findings(model: Model) -> list[str]:
    """Returns what the report of a fit says about defects."""
    if (defects := model.defects) is None:
        names = [shlex.quote(str(label)) for label in model.labels if sounds_normal(label) and model.num_images]
        return [f"If {name} is free of defects, fit with `--normal {name}` to find small ones." for name in names[:1]]
    anomalies = defects.held_out(model.held_out_logits)
    is_scored, is_good = ~np.isnan(anomalies), model.numbers == defects.normal
    count, share = np.sum(is_scored & is_good), f"{100 * defects.false_alarms:g}%"
    if count >= (needed := images_needed(defects.false_alarms)):
        lines = [f"The threshold is set on {count:,} held-out good images, to flag about {share} of later good ones."]
    else:
        lines = [f"There are too few good images to know the false alarms: a threshold for {share} takes {needed:,}."]
    if count < 2:
        return [*lines, "With one, the threshold is a guess; rank images by their anomaly instead."]
    return lines + findings(anomalies[is_scored], is_good[is_scored], "held-out ")


def score_findings(model: Model, outcomes: "Outcomes", images: Sequence[Source], masks: str | None) -> list[str]:
    """Returns what `ifr score` says about defects. Without `masks`, it looks for MVTec's `ground_truth`."""
    if model.defects is None or not images:
        return []
    is_good = outcomes.given == model.defects.normal
    lines = findings(np.array([answer.anomaly for answer in outcomes.answers]), is_good)
    if not is_good.any():
        return [*lines, f"No image is labelled {model.labels[model.defects.normal]}, so all count as defective."]
    split = Path(os.path.abspath(images[0].name)).parent.parent
    if masks is None and split.name == "test" and (split.parent / "ground_truth").is_dir():
        masks = os.path.relpath(split.parent / "ground_truth")
    maps = [answer.anomaly_map for answer in outcomes.answers]
    return lines if masks is None else [*lines, _pixel_finding(model, images, maps, is_good, masks)]


def _pixel_finding(model: Model, images: Sequence[Source], maps: list[Any], is_good: np.ndarray, folder: str) -> str:
    """A defective image's mask is FOLDER/[ITS FOLDER/]NAME[_mask], in any format."""
    found = [path for path in files_at(folder) if isinstance(path, str)]
    masks = {PurePath(os.path.relpath(path, folder)).with_suffix(""): path for path in found}
    counts = np.zeros((2, len(_PIXEL_LEVELS) + 1))
    for image, anomaly_map, good in zip(images, maps, is_good, strict=True):
        size, path = model.full_image(image).size, PurePath(image.name)
        names = [PurePath(inner, path.stem + end) for inner in (path.parent.name, "") for end in ("_mask", "")]
        mask = None if good else next((masks[name] for name in names if name in masks), None)
        if mask is None and not good:
            raise InputError(f"{folder} has no mask for {path}; add {names[0]}.png, which is black but for the defect.")
        is_defect = np.zeros(size[::-1], bool) if mask is None else _read_mask(mask, size)
        levels = np.searchsorted(_PIXEL_LEVELS, enlarged(anomaly_map, size))
        counts += [np.bincount(levels[pixels], minlength=counts.shape[1]) for pixels in (~is_defect, is_defect)]
    return f"AUROC of pixels: {auroc(*counts):.1%}." if counts.any(axis=1).all() else "The masks mark no defect."


def _read_mask(path: str, size: tuple[int, int]) -> np.ndarray:
    """A mask may mark with 1 or with 255, and a JPEG blurs its edges."""
    values = np.atleast_3d(np.asarray(read_pixels(files.read_or_refuse(path), path)))[..., :3].max(axis=2)
    is_marked = values > (values.max() / 2 if path.lower().endswith((".jpg", ".jpeg")) else 0)
    return np.asarray(Image.fromarray(is_marked).resize(size, Image.Resampling.NEAREST))


def fit_cards(model: Model) -> Iterator[Card]:
    """Yields heat maps of some of a model's examples, each by the good images that it was not held out with."""
    if (defects := model.defects) is None:
        return
    anomalies, examples = defects.held_out(model.held_out_logits), located(model)
    for row in _telling(anomalies, model.numbers == defects.normal):
        image = image_of(model, examples[row], {})
        picture = image and heat_map(image, defects.map_of(image, defects.groups[row]), _CARD_SIDE)
        yield Card(examples[row].name, examples[row].label, anomalies[row], picture)


def score_cards(model: Model, outcomes: "Outcomes", images: Sequence[Source]) -> Iterator[Card]:
    """Yields heat maps of some of the images that were scored."""
    if model.defects is None:
        return
    anomalies = np.array([answer.anomaly for answer in outcomes.answers])
    for row in _telling(anomalies, outcomes.given == model.defects.normal):
        picture = heat_map(model.full_image(images[row]), np.asarray(outcomes.answers[row].anomaly_map), _CARD_SIDE)
        yield Card(images[row].name, outcomes.labels[outcomes.given[row]], anomalies[row], picture)


def _telling(anomalies: np.ndarray, is_good: np.ndarray) -> list[int]:
    """Picks the strangest good images, and the strangest and the plainest defective ones. The strangest come first."""
    order = np.argsort(-anomalies)[: np.sum(~np.isnan(anomalies))]
    good, defective = order[is_good[order]], order[~is_good[order]]
    return order[np.isin(order, [*good[:_NUM_CARDS], *defective[:_NUM_CARDS], *defective[-_NUM_CARDS:]])].tolist()
