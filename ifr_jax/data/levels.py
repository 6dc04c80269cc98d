"""From images of more than 8 bits to bytes.

PNG, PPM and TIFF files may have 16 bits, and a TIFF may also hold signed, 32-bit or floating-point values. A sensor
seldom fills its file's range: a 12-bit camera uses a sixteenth of a 16-bit PNG's. So `fit`, `evaluate` and `train`
measure the *levels*, which are the values that count as black and white, and print them. All the images are then mapped
by the same straight line, so a dark one stays darker than a bright one. A classifier or a run stores its levels, and
reads every later image by them.

The levels cover every image, so a rare bright or dark class keeps its values. They are measured separately for integers
and for floating-point values. They leave out the darkest and brightest 0.1% of each image's pixels, fill values such as
-9999, and frames that are all 0 or all 65,535.

- An image that lies mostly outside the levels, or spans under an eighth of them, is named in a warning.
- An image of a kind that no measured image had is read over its type's whole range if it spans more than a quarter of
  that. Otherwise it is stretched over its own values, with a warning.
- Meta-Dataset's records are read as the benchmark reads them.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ifr_jax.errors import InputError

WHITE, WHITE_16_BIT = 255, 65535
INTEGER, FLOAT = "integer", "floating-point"

_MAX_MEASURED = 2**18  # Of one image's pixels.
_STRAY_PIXELS = 0.001  # The share at each end that may be dead or hot.
_FILL_GAP = 16  # A fill value lies this many spans away from the picture's values.
_NARROW_SPAN = 1 / 8  # An image that spans less of the levels than this has lost its detail.
_WIDE_SPAN = 1 / 4  # One that spans more of its type's range was meant for all of it.
_MARGIN = 0.1  # Clipping by less than this share of the span loses little.
_WHITE_TOLERANCE = 1.001  # Resizing can leave floats just above white.

_log = logging.getLogger(__name__)


class Levels(NamedTuple):
    """The values that are black and white in images of one kind of number. Others are clipped."""

    kind: str
    black: float
    white: float

    @property
    def span(self) -> float:
        return self.white - self.black

    def __str__(self) -> str:
        return f"{self.black:g} as black and {self.white:g} as white in {self.kind} images of more than 8 bits"


WHOLE_RANGE = Levels(INTEGER, 0, WHITE_16_BIT)
_FRACTIONS = Levels(FLOAT, 0, 1)


class Decoding(NamedTuple):
    """How a collection's images are read.

    Attributes:
        levels: For images of more than 8 bits. Those of a kind that has none are each mapped by their own.
        min_side: If given, a large JPEG is decoded at a half, a quarter or an eighth of its size, down to this.
    """

    levels: tuple[Levels, ...] = ()
    min_side: int | None = None

    def describe(self) -> dict[str, Any]:
        """Returns what can be stored as JSON."""
        return {"levels": [levels._asdict() for levels in self.levels], "min_side": self.min_side}

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> Self:
        """Undoes `describe`."""
        return cls(tuple(Levels(**levels) for levels in described["levels"]), described.get("min_side"))

    def __reduce__(self) -> Any:
        """Keeps `FULL_RANGE` itself, in a copy and in another process."""
        return "FULL_RANGE" if self is FULL_RANGE else (Decoding, tuple(self))


FULL_RANGE = Decoding((WHOLE_RANGE,))
"""For images whose levels are not measured, such as Meta-Dataset's: 0 is black and 65,535 is white.

Test for it with `is`. Measured levels may be equal to these, and yet are recorded and hashed as measured.
"""


class Numbers(NamedTuple):
    """A user's array [H, W, channels] of floats or plain integers, which may be a picture or a sensor's counts."""

    values: np.ndarray

    def to_8_bits(self, chosen: Sequence[Levels], location: str) -> np.ndarray:
        """Scales them by the levels chosen for their kind. Without any, white is 255 or, for floats, 1."""
        values, kind = self.values, _kind(self.values)
        is_8_bit = WHOLE_RANGE in chosen and kind == INTEGER and values.min() >= 0 and values.max() <= WHITE
        if any(levels.kind == kind for levels in chosen) and not is_8_bit:  # Over 16 bits it would be all black.
            return to_8_bits(values, chosen, location)
        white = _FRACTIONS.white if kind == FLOAT else WHITE
        if not (values.min() >= 0 and values.max() <= white * _WHITE_TOLERANCE):
            raise InputError(
                f"Image {location} has {values.dtype} values from {values.min():g} to {values.max():g}; "
                f"scale them to run from 0 to {white}, or give a sensor's counts as uint16."
            )
        return to_8_bits(values, [_FRACTIONS], location) if kind == FLOAT else values.astype(np.uint8)


def levels_of(samples: np.ndarray) -> Levels:
    """Measures black and white in one image [H, W, channels], ignoring stray pixels and fill values."""
    return Levels(_kind(samples), *_trimmed_range(_without_fill(_subsample(samples))))


def shared_levels(own: Sequence[Levels]) -> tuple[Levels, ...]:
    """Returns for each kind of number the range that covers these images, apart from dead and dazzled frames."""
    pictures = [levels for levels in own if levels.span or levels.white not in (0, WHITE_16_BIT)]
    shared = []
    for kind in sorted({levels.kind for levels in pictures}):
        black = min(levels.black for levels in pictures if levels.kind == kind)
        white = max(levels.white for levels in pictures if levels.kind == kind)
        if black < white:
            shared.append(Levels(kind, float(black), float(white)))
    return tuple(shared)


def would_clip(chosen: Sequence[Levels], measured: Sequence[Levels]) -> bool:
    """Tells whether images with the `measured` levels reach well beyond those `chosen` for their kind of number."""
    return any(
        own.black < levels.black - _MARGIN * levels.span or own.white > levels.white + _MARGIN * levels.span
        for levels in chosen
        for own in measured
        if own.kind == levels.kind
    )


def to_8_bits(samples: np.ndarray, chosen: Sequence[Levels], location: str) -> np.ndarray:
    """Scales an image [H, W, channels] to uint8 by the levels chosen for its kind, and warns if detail is lost."""
    levels = next((levels for levels in chosen if levels.kind == _kind(samples)), None)
    if levels is None:
        levels = _fallback_levels(samples, location)
    else:
        _warn_of_loss(samples, levels, location)
    num_colours = _num_colours(samples)
    colours, opacity = samples[..., :num_colours], samples[..., num_colours:]
    return np.concatenate([_scale(colours, levels), _scale(opacity, _opacity_levels(opacity))], axis=-1)


def _trimmed_range(values: np.ndarray) -> tuple[float, float]:
    """Returns the least and the greatest value, without the few most extreme at each end."""
    if not len(values):
        return 0, 0
    values = np.sort(values)
    strays = min(math.ceil(_STRAY_PIXELS * len(values)), (len(values) - 1) // 2)
    if values[strays] == values[-1 - strays]:  # The few pixels that differ are the picture.
        strays = 0
    return values[strays].item(), values[-1 - strays].item()


def _without_fill(values: np.ndarray) -> np.ndarray:
    """Drops a value such as 0, -9999 or 65535 that lies far from all others, and so stands for a border or a gap."""
    may_be_fill = (values == values.min(initial=0)) | (values == values.max(initial=WHITE_16_BIT))
    if not may_be_fill.any():
        return values
    low, high = _trimmed_range(values[~may_be_fill])
    reach = _FILL_GAP * (high - low) or math.inf
    is_far = (values < low - reach) | (values > high + reach)
    return values[~(may_be_fill & is_far)]


def _opacity_levels(opacity: np.ndarray) -> Levels:
    """Returns the range of an alpha channel, from the bits that it uses: a 12-bit camera's opaque is 4095."""
    if _kind(opacity) == FLOAT:
        return _FRACTIONS
    bits = int(opacity.max(initial=WHITE)).bit_length()
    return Levels(INTEGER, 0, 2**bits - 1)


def _fallback_levels(samples: np.ndarray, location: str) -> Levels:
    """For an image of a kind that was not measured, returns its type's range if it fills that, and else its own."""
    own, nominal = levels_of(samples), _type_range(samples)
    is_inside = nominal.black - _MARGIN * nominal.span <= own.black and own.white <= (1 + _MARGIN) * nominal.white
    if not own.span or _is_scaled_8_bit(samples) or (is_inside and own.span > _WIDE_SPAN * nominal.span):
        return nominal
    _log.warning(
        "Image %s has %s values from %g to %g, and is stretched over those, since no image of its kind showed what "
        "black and white are. Include some like it among the labelled images.",
        *(location, own.kind, own.black, own.white),
    )
    return own


def _warn_of_loss(samples: np.ndarray, levels: Levels, location: str) -> None:
    values, margin = _without_fill(_subsample(samples)), _MARGIN * levels.span
    own = Levels(levels.kind, *_trimmed_range(values))
    is_clipped = (values < levels.black - margin) | (values > levels.white + margin)
    is_faint = 0 < own.span < _NARROW_SPAN * levels.span and not _is_scaled_8_bit(samples)
    if is_faint or 2 * is_clipped.sum() > len(values):
        _log.warning(
            "Image %s has values from %g to %g, and loses detail where %g is black and %g is white. Scale it as the "
            "others are, or fit again on images like it, given as files or as uint16 arrays.",
            *(location, own.black, own.white, levels.black, levels.white),
        )


def _scale(samples: np.ndarray, levels: Levels) -> np.ndarray:
    precise = samples.astype(np.promote_types(samples.dtype, np.float32))
    clipped = np.nan_to_num(precise, nan=levels.black).clip(levels.black, levels.white)
    return np.rint((clipped - levels.black) * (WHITE / levels.span)).astype(np.uint8)


def _is_scaled_8_bit(samples: np.ndarray) -> bool:
    """Tells whether these are 8-bit pixels that were only multiplied to fill their type's range."""
    narrowed = _subsample(samples) * (WHITE / _type_range(samples).white)
    return bool(np.allclose(narrowed, np.clip(np.rint(narrowed), 0, WHITE), rtol=0, atol=1 / WHITE_16_BIT))


def _subsample(samples: np.ndarray) -> np.ndarray:
    """Returns the finite colour values on a grid of pixels."""
    step = math.ceil(math.sqrt(samples[..., 0].size / _MAX_MEASURED))
    values = samples[::step, ::step, : _num_colours(samples)].ravel()
    return values[np.isfinite(values)].astype(np.float64)


def _num_colours(samples: np.ndarray) -> int:
    """Returns 1 for grey and 3 for RGB. Any further channel is alpha."""
    return 1 if samples.shape[-1] < 3 else 3


def _kind(samples: np.ndarray) -> str:
    return FLOAT if samples.dtype.kind == "f" else INTEGER


def _type_range(samples: np.ndarray) -> Levels:
    return _FRACTIONS if _kind(samples) == FLOAT else WHOLE_RANGE
