"""Rules of the layout that the import rules cannot state."""

import ast
import re

import pytest

from ifr_jax.backbones.registry import NETWORKS
from ifr_jax.methods.registry import KINDS
from tests.samples import ROOT

SOURCES = sorted((ROOT / "ifr_jax").rglob("*.py"))
CLASSES = {
    "methods": {cls.__name__ for cls in KINDS.values()},
    "backbones": {"Backbone", "Wrapper", *NETWORKS, *(network.architecture.__name__ for network in NETWORKS.values())},
}


def names_in(node):
    return {getattr(child, "id", None) or getattr(child, "attr", None) for child in ast.walk(node)}


def type_questions(text):
    """Returns the names in every `isinstance`, `issubclass`, class pattern and comparison with `type(...)`."""
    names = set()
    for node in ast.walk(ast.parse(text)):
        is_call = isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("isinstance", "issubclass")
        if is_call or isinstance(node, ast.MatchClass) or (isinstance(node, ast.Compare) and "type" in names_in(node)):
            names |= names_in(node)
    return names


@pytest.mark.parametrize("owner", CLASSES)
def test_only_its_own_package_asks_a_things_type(owner):
    assert {"ViT", "IFR"} <= type_questions("isinstance(x, models.ViT) or type(x) is IFR")
    outside = [path for path in SOURCES if not path.is_relative_to(ROOT / "ifr_jax" / owner)]
    assert not [path.name for path in outside if type_questions(path.read_text()) & CLASSES[owner]]


def test_the_core_names_no_method_and_no_backbone():
    names = {*CLASSES["methods"], *NETWORKS, "ResNet"}
    for path in (ROOT / "ifr_jax/core").glob("*.py"):
        without_examples = re.sub(">>> .*", "", path.read_text())
        assert not [name for name in names if name in without_examples], path.name


def test_every_package_is_shipped():
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    assert packages <= set((ROOT / "setup.cfg").read_text().split())


def private_imports(text):
    """Returns what is imported from another library by a path with a private part."""
    paths = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths += [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
    return [path for path in paths if re.search(r"\._|^(ctypes|unittest)", path) and not path.startswith("ifr_jax")]


def test_no_private_part_of_another_library_is_imported():
    assert private_imports("from jax._src import compiler\nimport ctypes") == ["jax._src.compiler", "ctypes"]
    assert not [name for path in SOURCES for name in private_imports(path.read_text())]
