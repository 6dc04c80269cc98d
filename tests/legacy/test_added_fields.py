"""What is stored keeps its numbers in a later release, played by a copy of the library with more fields."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from tests.samples import ROOT

PLAIN_FIELD = "\n    added: float = 0.5\n"
IMPROVED_DEFAULT = """
    is_reversed: bool = static(True, formerly=False)

    def predict(self, state, features):
        logits = super().predict(state, features)
        return -logits if self.is_reversed else logits
"""


def add_to_classes(path, base):
    """Appends a field to each class with this base, and returns their names. URL's changes its answers."""
    lines = path.read_text().splitlines(keepends=True)
    classes = [node for node in ast.parse("".join(lines)).body if isinstance(node, ast.ClassDef)]
    chosen = [node for node in classes if base in map(ast.unparse, node.bases)]
    for node in reversed(chosen):
        lines.insert(node.end_lineno, IMPROVED_DEFAULT if node.name == "URL" else PLAIN_FIELD)
    path.write_text("".join(lines))
    return [node.name for node in chosen]


@pytest.mark.slow
def test_stored_things_keep_their_numbers_when_methods_and_architectures_gain_fields(tmp_path):
    for name in ("ifr_jax", "configs", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    changed = set()
    for folder, base in (("methods", "Method"), ("backbones/models", "Architecture")):
        for path in (tmp_path / "ifr_jax" / folder).glob("*.py"):
            changed.update(add_to_classes(path, base))
    assert {"NCC", "URL", "TSA", "Shortcut", "ViTArchitecture", "ResNetArchitecture", "SwinArchitecture"} <= changed

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert python("-c", "import ifr_jax; print(ifr_jax.methods.URL().is_reversed)").stdout == "True\n"
    # A new work folder gets the new default, and so other numbers.
    done = python("-m", "pytest", "-q", "tests/test_stored.py", "-k", "not in_a_new_workdir")
    assert done.returncode == 0, done.stdout[-3000:]
