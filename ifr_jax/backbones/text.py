"""The text tower of a CLIP or a SigLIP, which embeds class names. It is fetched and read only when names are used."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ifr_jax.backbones.checkpoints import fill
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.families import open_weights, transformers
from ifr_jax.backbones.hub import read_json
from ifr_jax.backbones.joint import Joint, split_name
from ifr_jax.backbones.loading import find_weights
from ifr_jax.backbones.models.layers import INIT_DEVIATION, Block, BlockDesign, layer_norm, run_block
from ifr_jax.errors import InputError, first_line
from ifr_jax.runtime.kernels import at_fixed_size
from ifr_jax.runtime.precision import callers_precision
from ifr_jax.storage.files import Location

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_CAPTION = "a photo of {}."
_SIGN_WORDS = {"+": "plus", "-": "minus", "#": "sharp", "<": "under", ">": "over", "%": "percent", ".": "point"}
_SIGN = re.compile(r"[+<>%]|(?<=\w)[#-](?!\S*\w)|(?<!\S)-(?=[0-9])|(?<=[0-9])\.(?=[0-9])")  # No hyphen or full stop.
_TEXTS_AT_ONCE = 4
_SHOWN_LETTERS = 40
_REMEDY = "use the backbone 'best', or leave the names out"

_encode = jax.jit(lambda encoder, tokens: encoder(*tokens))

# What `transformers` assumes where the config is silent.
_CLIP_DEFAULTS = transformers.CLIP_DEFAULTS | {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 49_408,
    "max_position_embeddings": 77,
}
_SIGLIP_DEFAULTS = transformers.SIGLIP_DEFAULTS | {"vocab_size": 32_000, "max_position_embeddings": 64}

_TENSOR_NAMES = {
    r"^text_model\.": "",
    r"^embeddings\.token_embedding\.weight": "token_embed",
    r"^(text_projection|head)\.": "projection.",
}


class TextArchitecture(NamedTuple):
    """All that tells one text tower from another, other than its weights.

    Attributes:
        length: The number of tokens to which every text is padded.
        is_causal: Whether attention is causal and the output is that of the text's last token, as in CLIP. Otherwise
            it is that of the last position, padding included, as in SigLIP.
    """

    design: BlockDesign
    depth: int
    vocabulary_size: int
    length: int
    projection_width: int
    projection_bias: bool
    is_causal: bool


class TextEncoder(nnx.Module):
    """Maps token numbers to vectors in the space of the image tower's embedding."""

    def __init__(self, architecture: TextArchitecture, *, rngs: nnx.Rngs) -> None:
        design, has_bias = architecture.design, architecture.projection_bias
        self.architecture = architecture
        self.token_embed = nnx.Param(INIT_DEVIATION * rngs.params.normal((architecture.vocabulary_size, design.width)))
        self.pos_embed = nnx.Param(INIT_DEVIATION * rngs.params.normal((architecture.length, design.width)))
        self.blocks = nnx.List([Block(design, rngs) for _ in range(architecture.depth)])
        self.norm = layer_norm(design.width, design.eps, rngs)
        self.projection = nnx.Linear(design.width, architecture.projection_width, use_bias=has_bias, rngs=rngs)

    @callers_precision()
    def __call__(self, numbers: jax.Array, is_real: jax.Array) -> jax.Array:
        """Returns vectors [N, E] for token numbers [N, length], and a mask that is false for their padding."""
        is_causal, length = self.architecture.is_causal, self.architecture.length
        bias = jnp.where(jnp.tri(length, dtype=bool), 0.0, -jnp.inf)[None, None] if is_causal else None
        x = self.token_embed[numbers] + self.pos_embed[...]
        for block in self.blocks:
            x = run_block(block, x, bias=bias)
        last = is_real.sum(axis=1) - 1 if is_causal else length - 1
        return self.projection(self.norm(x[jnp.arange(len(x)), last]))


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
        firsts: dict[tuple[int, ...], str] = {}
        for text, encoding in zip(texts, encodings, strict=True):
            if (first := firsts.setdefault(tuple(encoding.ids), text)) != text:
                raise InputError(f"The backbone reads {first!r} and {text!r} alike; name those in plain English words.")
        numbers = np.array([encoding.ids for encoding in encodings])
        is_real = np.array([encoding.attention_mask for encoding in encodings], bool)
        return at_fixed_size(functools.partial(_encode, self.encoder), (numbers, is_real), _TEXTS_AT_ONCE)


def caption(label: Any, words: str | None = None) -> str:
    """Returns the sentence that is embedded for a class, such as "a photo of tabby cat.". `words` replace the label.

    Signs are spelled out, as in "grade A plus", since SigLIP's tokenizer drops all punctuation.
    """
    name = words or str(label).replace("_", " ")
    spelled = _SIGN.sub(lambda sign: f" {_SIGN_WORDS[sign[0]]} ", name)
    return _CAPTION.format(" ".join(spelled.split()))


def text_vectors(texts: Sequence[str], name: Any, backbone: Backbone) -> np.ndarray:
    """Embeds texts as unit vectors [K, E], to compare with the pooled features of `backbone`.

    `name` is what the backbone was loaded from, since a loaded one holds no text tower. Of a joint backbone, the first
    member with a tower is used, and the others' channels are zero.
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


def load_text_tower(name: Location) -> TextTower | None:
    """Returns the text tower of what `load_backbone` takes, if it has one. A converted backbone never does."""
    with find_weights(name, also=(_TOKENIZER, _TOKENIZER_CONFIG)) as path:
        if path.is_dir():
            return None
        weights = open_weights(path)
        if weights.config.get("model_type") not in ("clip", "siglip"):
            return None
        with transformers.following_config(weights):
            architecture = _text_architecture(weights.config)
            tensors = transformers.in_our_names(transformers.tower_tensors(weights, "text"), _TENSOR_NAMES)
            tokenizer = _read_tokenizer(path.parent, architecture)
            encoder = nnx.eval_shape(lambda: TextEncoder(architecture, rngs=nnx.Rngs(0)))
            fill(encoder, tensors)
        return TextTower(encoder, tokenizer)


def _text_architecture(stated: transformers.Config) -> TextArchitecture:
    """Returns the text tower that a CLIP's or a SigLIP's config describes."""
    is_clip = stated["model_type"] == "clip"
    config = transformers.tower_config(stated, "text", _CLIP_DEFAULTS if is_clip else _SIGLIP_DEFAULTS)
    if is_clip:
        width = stated.get("projection_dim", transformers.CLIP_PROJECTION_WIDTH)
    else:
        width = config.get("projection_size") or config["hidden_size"]
    sizes = config["num_hidden_layers"], config["vocab_size"], config["max_position_embeddings"]
    return TextArchitecture(
        transformers.block_design(config), *sizes, width, projection_bias=not is_clip, is_causal=is_clip
    )


def _read_tokenizer(folder: Path, architecture: TextArchitecture) -> "Tokenizer":
    """Returns the folder's tokenizer, set to pad as the tower was trained, and to treat a user's `</s>` as text."""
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
