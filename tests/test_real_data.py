"""Real images, and the Hub's weights."""

import pytest

from ifr_jax import evaluate
from ifr_jax.data.sources import open_dataset


def test_omniglot_is_read_by_alphabet(real_data):
    description = open_dataset(str(real_data / "omniglot")).description
    assert description == "13,180 images of 659 classes in 20 groups, read as GROUP/CLASS/IMAGE"


@pytest.mark.slow
def test_accuracy_agrees_with_a_pytorch_prototype(real_data, full_compilation):
    results = evaluate(real_data / "flowers17", protocol="5way5shot", num_episodes=50).summary["results"]
    accuracy = results["flowers17"]["accuracy"]
    means = {method: 100 * accuracy[method]["mean"] for method in accuracy}
    assert means == pytest.approx({"ncc": 90.1, "url": 91.1, "ifr": 88.3}, abs=3)
    assert means["url"] > means["ncc"] > means["ifr"]
    assert accuracy["ifr"]["paths"] == {"shortcut": 50}
