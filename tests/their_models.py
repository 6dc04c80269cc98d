"""Tiny models from the `transformers` library, in which every weight is random."""

import string

import numpy as np
import pytest
from PIL import Image

from tests.reference.synthetic_weights import synthetic_tensor

torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
transformers = pytest.importorskip("transformers", reason="transformers is in the dev extra")

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
VISION = BLOCKS | {"image_size": 32, "patch_size": 8}
TEXT = BLOCKS | {
    "hidden_size": 12,
    "vocab_size": 40,
    "max_position_embeddings": 32,
    "bos_token_id": 0,
    "eos_token_id": 33,
}


def saved_model(folder, class_name, **config):
    """Returns a model of that class, and saves it in the folder."""
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**config)).eval()
    model.load_state_dict({k: torch.tensor(synthetic_tensor(k, x.shape)) for k, x in model.state_dict().items()})
    model.save_pretrained(folder)
    return model


def channels_first(images):
    return torch.tensor(images).permute(0, 3, 1, 2)


def save_tokenizer(folder):
    """Saves and returns a tokenizer of CLIP's kind that knows only letters. Its padding is not its last token."""
    letters = [*string.ascii_lowercase, *"aeost"]
    tokens = ["<|startoftext|>", "<pad>", *letters[:26], *(f"{letter}</w>" for letter in letters[26:]), "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, merges=[], pad_token="<pad>", unk_token="z")
    tokenizer.save_pretrained(folder)
    return tokenizer


def photo(width, height):
    coarse = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved_towers(folder, class_name):
    return saved_model(folder, class_name, vision_config=VISION, text_config=TEXT), save_tokenizer(folder)
