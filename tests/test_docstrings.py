"""The docstrings from which the reference is built: every public name has its arguments, and an example that runs."""

import ast
import builtins
import dataclasses
import doctest
import inspect
import re

import pytest

import ifr_jax
from ifr_jax.fields import settings_of
from ifr_jax.methods.registry import METHODS
from tests.samples import write_classes

MEMBERS = {
    name: getattr(module, name) for module in (ifr_jax, ifr_jax.methods, ifr_jax.backbones) for name in module.__all__
}
PUBLIC = {name: member for name, member in MEMBERS.items() if not inspect.ismodule(member)}
WITHOUT_A_PAPER = ("probe", "pyramid", "pyramid_pool")


def examples_of(name):
    return doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"__name__": "__main__"}, name, None, None)


def entries_of(member):
    """Returns what the sections Args and Attributes say of each name."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", inspect.cleandoc(member.__doc__), re.MULTILINE)
    entries = re.findall(r"^ {4}\**(\w+): (.*(?:\n {8}.*)*)", "".join(sections), re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def arguments_of(member):
    if member is ifr_jax.methods.Representation:
        return set(member.__members__)
    if member is ifr_jax.methods.PyramidPool:  # It refers to Pyramid for the rest.
        return set(inspect.get_annotations(member))
    if dataclasses.is_dataclass(member):
        return {field.name for field in dataclasses.fields(member) if not field.metadata.get("weights")}
    return set(inspect.signature(member.__init__ if member is ifr_jax.backbones.Backbone else member).parameters)


def undefined_names(source):
    used, defined = set(), set(dir(builtins))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else defined).add(node.id)
        defined |= {getattr(node, attribute, None) for attribute in ("name", "asname", "arg")}
    return used - defined


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_and_an_example_that_stands_alone(name):
    assert arguments_of(PUBLIC[name]) - {"self"} <= entries_of(PUBLIC[name]).keys()
    source = "".join(example.source for example in examples_of(name).examples)
    assert "Examples:" in PUBLIC[name].__doc__ and name in source
    assert not undefined_names(source)


@pytest.mark.parametrize("name", METHODS)
def test_a_method_gives_its_name_its_paper_and_its_true_defaults(name):
    method = METHODS[name]
    assert f"`{name}`" in method.__doc__ and f"`{name}` (`{method.__name__}`)" in ifr_jax.methods.__doc__
    assert name in WITHOUT_A_PAPER or "](https://" in method.__doc__
    stated = {field: re.search("Default: `(.*)`", text)[1] for field, text in entries_of(method).items()}
    assert {field: ast.literal_eval(text) for field, text in stated.items()}.items() <= settings_of(method()).items()


@pytest.mark.slow
def test_the_examples_run(tmp_path, monkeypatch):
    """Those in `methods/` are collected as doctests. There `register` is skipped, since nothing would undo it."""
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", dict.fromkeys("abcde", 3))
    names = [name for name, member in PUBLIC.items() if not member.__module__.startswith("ifr_jax.methods.")]
    for name in [*names, "register"]:
        examples = examples_of(name)
        for example in examples.examples:
            example.options.clear()
        assert not doctest.DocTestRunner().run(examples).failed, name
    assert METHODS["gentle_url"]().learning_rate == 0.1
