import os

import pytest
from PIL import Image

from tests.drawings import bar


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """Works beside `pool/`, whose two folders of new drawings share their files' names."""
    monkeypatch.chdir(tmp_path)
    for kind in ("flat", "upright"):
        os.makedirs(f"pool/{kind}")
        for number in range(4):
            Image.fromarray(bar(kind, 200 + number)).save(f"pool/{kind}/{number}.png")
