"""Tiny models from the `transformers` library, in which every weight is random."""

import pytest

from tests.reference.synthetic_weights import synthetic_tensor

torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
transformers = pytest.importorskip("transformers", reason="transformers is in the dev extra")

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
VISION = BLOCKS | {"image_size": 32, "patch_size": 8}
TEXT = BLOCKS | {"hidden_size": 12, "vocab_size": 40, "max_position_embeddings": 12, "bos_token_id": 0}


def saved_model(folder, class_name, **config):
    """Returns a model of that class, and saves it in the folder."""
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**config)).eval()
    model.load_state_dict({k: torch.tensor(synthetic_tensor(k, x.shape)) for k, x in model.state_dict().items()})
    model.save_pretrained(folder)
    return model


def channels_first(images):
    return torch.tensor(images).permute(0, 3, 1, 2)
