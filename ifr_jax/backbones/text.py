"""From a backbone's name to its text tower, which is fetched and read only here."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ifr_jax.backbones.checkpoints import fill
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.families import open_weights
from ifr_jax.backbones.families.transformers_configs import TEXT_READERS, following_config
from ifr_jax.backbones.hub import read_json
from ifr_jax.backbones.joint import Joint, split_name
from ifr_jax.backbones.loading import find_weights
from ifr_jax.backbones.models.layers import TextArchitecture, TextEncoder
from ifr_jax.errors import InputError, first_line
from ifr_jax.runtime.kernels import at_fixed_size
from ifr_jax.storage.files import Location

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_CAPTION = "a photo of {}."
_TEXTS_AT_ONCE = 4
_SHOWN_LETTERS = 40
_REMEDY = "use the backbone 'best', or leave the names out"

_encode = jax.jit(lambda encoder, tokens: encoder(*tokens))


class TextTower(NamedTuple):
    """Maps texts to vectors whose cosine with an image's embedding says how well they describe it."""

    encoder: TextEncoder
    tokenizer: "Tokenizer"

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Returns vectors [N, E], which do not have unit length."""
        if garbled := [text for text in texts if text.encode(errors="replace").decode() != text]:
            raise InputError(f"The text {garbled[0]!a} holds bytes that are not UTF-8; rename that class.")
        length, encodings = self.encoder.architecture.length, self.tokenizer.encode_batch(list(texts))
        for text, encoding in zip(texts, encodings, strict=True):
            if len(encoding) > length:
                start = text[:_SHOWN_LETTERS]
                raise InputError(f"The text {start!r}... has {len(encoding)} tokens; shorten it to {length}.")
        numbers = np.array([encoding.ids for encoding in encodings])
        is_real = np.array([encoding.attention_mask for encoding in encodings], bool)
        return at_fixed_size(functools.partial(_encode, self.encoder), (numbers, is_real), _TEXTS_AT_ONCE)


def load_text_tower(name: Location) -> TextTower | None:
    """Returns the text tower of what `load_backbone` takes, if it has one. A converted backbone never does."""
    with find_weights(name, also=(_TOKENIZER, _TOKENIZER_CONFIG)) as path:
        if path.is_dir():
            return None
        weights = open_weights(path)
        if weights.config.get("model_type") not in TEXT_READERS:
            return None
        with following_config(weights) as config:
            tensors, architecture = TEXT_READERS[config["model_type"]](weights)
            tokenizer = _read_tokenizer(path.parent, architecture)
            encoder = nnx.eval_shape(lambda: TextEncoder(architecture, rngs=nnx.Rngs(0)))
            fill(encoder, tensors)
        return TextTower(encoder, tokenizer)


def caption(label: Any, words: str | None = None) -> str:
    """Returns the sentence that stands for a class, around its label or any words given in its place."""
    return _CAPTION.format(words or str(label).replace("_", " "))


def text_vectors(texts: Sequence[str], name: Any, backbone: Backbone) -> np.ndarray:
    """Returns unit vectors [K, E] by the text tower of the backbone that was loaded from this name.

    Of a joint backbone, the first member with a tower is used, and the others' channels are zero.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"Class names need a text tower, which a loaded backbone lacks; give its name, or {_REMEDY}.")
    parts = split_name(name)
    members = list(backbone.members) if isinstance(backbone, Joint) and len(parts) > 1 else [backbone]
    if len(members) > len(parts):
        raise InputError(f"Class names cannot be used with {name}, a part of which is itself joint; name each member.")
    widths = [member.pooled_width() for member in members]
    for index, (part, member) in enumerate(zip(parts, members, strict=True)):
        if (tower := load_text_tower(part)) is None:
            continue
        if member.facts.pooling != "embedding":
            raise InputError("Class names are compared with the backbone's own embedding; leave out pooling='mean'.")
        vectors = tower(texts)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.pad(vectors, ((0, 0), (sum(widths[:index]), sum(widths[index + 1 :]))))
    raise InputError(f"Class names need the text tower of a SigLIP or a CLIP, and {name} has none; {_REMEDY}.")


def _read_tokenizer(folder: Path, architecture: TextArchitecture) -> "Tokenizer":
    """Returns one that pads as the tower was trained, and takes a user's `</s>` for text."""
    from tokenizers import Tokenizer, normalizers

    for file in (_TOKENIZER, _TOKENIZER_CONFIG):
        if not (folder / file).is_file():
            raise InputError(f"class names need its {file}")
    try:
        tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER))
    except Exception as error:  # The library raises no narrower kind.
        raise InputError(f"its {_TOKENIZER} cannot be read: {first_line(error)}") from error
    if tokenizer.get_vocab_size() > architecture.vocabulary_size:
        raise InputError(f"its {_TOKENIZER} has more tokens than its text tower")

    padding = read_json(folder / _TOKENIZER_CONFIG)["pad_token"]
    padding = padding["content"] if isinstance(padding, dict) else padding
    tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(padding), pad_token=padding, length=architecture.length)
    tokenizer.encode_special_tokens = True
    # Every one of these towers was trained on lower case, which SigLIP 2's tokenizer leaves to its caller.
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])
    return tokenizer
