"""The text towers of SigLIP and CLIP against the `transformers` library."""

import numpy as np
import pytest

from ifr_jax import load_backbone
from ifr_jax.backbones.saving import write_converted
from ifr_jax.backbones.text import caption, load_text_tower
from tests.backbones.comparing import relative_error
from tests.their_models import TEXT, VISION, saved_model, saved_towers, torch, transformers

SIGLIP = "google/siglip-base-patch16-224"
TEXTS = ["a Cat", "two  dogs", "", "a", "the longest one"]


@torch.no_grad()
def their_vectors(model, tokenizer, texts):
    length = model.config.text_config.max_position_embeddings
    numbers = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt")["input_ids"]
    return model.get_text_features(numbers).pooler_output.numpy()


@pytest.mark.parametrize("class_name", ["SiglipModel", "CLIPModel"])
def test_random_weights_match_transformers(class_name, tmp_path):
    expected = their_vectors(*saved_towers(tmp_path, class_name), TEXTS)
    assert relative_error(load_text_tower(tmp_path)(TEXTS), expected) < 1e-5


@pytest.mark.slow
def test_siglips_weights_match_transformers_from_strings():
    texts = ["a photo of a Tabby cat.", "T-shirt,  long_sleeved", "café 2S1", "猫", "leaf rust"]
    theirs = transformers.AutoModel.from_pretrained(SIGLIP), transformers.AutoTokenizer.from_pretrained(SIGLIP)
    error = relative_error(load_text_tower("best")(texts), their_vectors(*theirs, texts))
    assert error < 1e-4


def test_signs_are_spelled_out_and_hyphens_are_not():
    words = {"A+": "A plus", "A-": "A minus", "C#": "C sharp", "-1.5": "minus 1 point 5", "<5%": "under 5 percent"}
    words |= {name: name for name in ("T-shirt", "St. Bernard", "001.Albatross", "B-52", "red - ripe")}
    assert list(map(caption, words)) == [f"a photo of {own}." for own in words.values()]


@pytest.mark.slow
def test_siglip_tells_grades_apart():
    plus, minus = load_text_tower("best")([caption("grade A+"), caption("grade A-")])
    assert relative_error(plus, minus) > 0.05


def test_names_that_get_the_same_tokens_are_refused(tmp_path):
    saved_towers(tmp_path, "CLIPModel")
    with pytest.raises(ValueError, match="reads 'letter a' and 'letter A' alike"):
        load_text_tower(tmp_path)(["letter a", "letter b", "letter A"])


def test_a_long_text_is_refused_and_a_special_token_is_only_text(tmp_path):
    saved_towers(tmp_path, "CLIPModel")
    tower = load_text_tower(tmp_path)
    with pytest.raises(ValueError, match=r"'aaaa.* has 52 tokens; shorten it to 32"):
        tower(["a", 50 * "a"])
    with pytest.raises(ValueError, match="not UTF-8"):
        tower(["caf\udce9"])
    assert np.count_nonzero(np.equal(tower.tokenizer.encode("a <|endoftext|> a").ids, TEXT["eos_token_id"])) == 1


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "class names need its tokenizer.json"),
        ("tokenizer.json", "{", "tokenizer.json cannot be read"),
        ("tokenizer_config.json", "{}", "no 'pad_token'"),
    ],
)
def test_a_damaged_tokenizer_troubles_only_the_names(file, content, message, tmp_path):
    saved_towers(tmp_path, "SiglipModel")
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_text(content)
    assert load_backbone(tmp_path).pooled_width() == VISION["hidden_size"]
    with pytest.raises(ValueError, match=message):
        load_text_tower(tmp_path)


def test_an_image_tower_alone_and_a_converted_backbone_have_none(tmp_path):
    saved_model(tmp_path / "alone", "SiglipVisionModel", **VISION)
    write_converted(load_backbone(tmp_path / "alone"), tmp_path / "converted")
    assert load_text_tower(tmp_path / "alone") is load_text_tower(tmp_path / "converted") is None
