import contextlib

import pytest
from PIL import Image

from benchmarks.serving import Client
from ifr_jax.classifier import saving
from ifr_jax.server import learner, listen, serving
from ifr_jax.storage.folders import is_vacant
from tests.drawings import bar

KEY = "the-key-of-the-tests"


@pytest.fixture
def photos(tmp_path):
    """A folder of twelve bars without labels, though their names tell their kinds."""
    (folder := tmp_path / "photos").mkdir()
    for number in range(12):
        kind = ("flat", "upright")[number % 2]
        Image.fromarray(bar(kind, 500 + number)).save(folder / f"{kind}{number // 2}.png")
    return folder


@pytest.fixture
def serve(tmp_path, vit, monkeypatch):
    """Starts a server in this process, for a `with` block. With images, its classifier is `model` in `tmp_path`."""
    monkeypatch.setattr(learner, "_QUIET_SECONDS", 0.05)

    @contextlib.contextmanager
    def serve(images=None, model=tmp_path / "model"):
        def load():
            return None if is_vacant(model) else saving.load(model)

        working = learner.Learner.working(model, images, vit, load) if images else contextlib.nullcontext(load())
        with listen("127.0.0.1", 0) as listener, working as served, serving(served, listener, KEY, "127.0.0.1") as url:
            yield Client(url)

    return serve


@pytest.fixture
def client(serve, photos):
    with serve(photos) as client:
        yield client


@pytest.fixture
def teach():
    """Labels the first few bars of each kind, and returns every image's id by its name."""

    def teach(client, shots=3):
        ids = {name.removesuffix(".png"): image for image, name in client.state()["images"]}
        for kind in ("flat", "upright"):
            client.post("/api/classes/add", name=kind)
            labels = {ids[f"{kind}{number}"]: kind for number in range(shots)}
            assert client.post("/api/labels", labels=labels).status == 200
        return ids

    return teach
