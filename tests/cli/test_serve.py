import re
import shutil
import signal
import socket

import pytest

from benchmarks import serving
from ifr_jax import Classifier
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from tests.drawings import synthetic_vit


@pytest.fixture(scope="module")
def weights(vit, tmp_path_factory):
    write_converted(vit, folder := tmp_path_factory.mktemp("weights") / "vit")
    return folder


def test_what_cannot_be_served_is_refused_in_a_line(saved, bars, weights, tmp_path, capsys, monkeypatch):
    new, other = tmp_path / "new", tmp_path / "other"
    write_converted(synthetic_vit(), other)

    def refusal(*arguments):
        assert main(["serve", "--port", "0", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    assert "give --images" in refusal(new)
    assert "is not a folder" in refusal(new, "--images", tmp_path / "missing", "--backbone", weights)
    assert "is not a classifier" in refusal(bars, "--images", bars)
    assert "another backbone" in refusal(saved, "--backbone", other)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "try --port 0" in refusal(saved, "--port", taken.getsockname()[1])
    monkeypatch.setenv("IFR_JAX_KEY", "short")
    assert "16 or more" in refusal(saved)
    assert not new.exists()


@pytest.mark.slow
def test_it_prints_its_address_and_saves_the_last_label_when_it_is_stopped(saved, bars, tmp_path):
    model = shutil.copytree(saved, tmp_path / "model")
    with serving.server(model, "--images", bars) as (client, process):
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{32}", client.address)
        image = next(image for image, name in client.state()["images"] if name == "flat/0.png")
        client.post("/api/labels", labels={image: "upright"})
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert Classifier.load(model).info()["classes"] == {"flat": 4, "upright": 6}


@pytest.mark.slow
def test_a_kill_loses_no_acknowledged_label(bars, weights, tmp_path):
    counts = serving.kill(tmp_path / "model", bars, weights, tries=1)
    assert counts["acknowledged"] >= 10 and counts["lost"] == 0
