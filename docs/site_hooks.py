"""Fills in the reference as MkDocs builds it. A line `{{ NAME ARGUMENT }}` becomes what that generator returns."""

import argparse
import ast
import importlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ifr_jax.backbones.registry import trainable_architectures
from ifr_jax.cli.main import parser
from ifr_jax.cli.train import OBJECTIVES
from ifr_jax.core.method import Method
from ifr_jax.fields import settings_of
from ifr_jax.methods.registry import METHODS, kind_of

_ROOT = Path(__file__).parents[1]
_PLACEHOLDER = re.compile(r"^\{\{ (\w+) ?([\w.]*) \}\}$", re.MULTILINE)
_LAUNCHERS = ("local.sh", "slurm.sh", "tpu_pod.sh")
_HELP_WIDTH = 88


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Returns the page with its placeholders replaced."""
    return _PLACEHOLDER.sub(_generate, markdown)


def _generate(placeholder: re.Match[str]) -> str:
    name, *arguments = filter(None, placeholder.groups())
    return "\n\n".join(_GENERATORS[name](*arguments))


def _members(package: str) -> Iterator[str]:
    module = importlib.import_module(package)
    for name in sorted(module.__all__, key=str.lower):
        if not inspect.ismodule(getattr(module, name)):
            yield _directive(f"{package}.{name}", heading_level=2)


def _object(path: str) -> Iterator[str]:
    yield _directive(path, heading_level=3)


def _directive(path: str, heading_level: int) -> str:
    shown = "members: null, show_root_heading: true, show_root_full_path: false"
    return f"::: {path}\n    options: {{{shown}, heading_level: {heading_level}}}"


def _commands() -> Iterator[str]:
    top = parser()
    (commands,) = (action for action in top._actions if isinstance(action, argparse._SubParsersAction))
    for command in commands.choices.values():
        command.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=_HELP_WIDTH)
        command.color = False  # From Python 3.14 on, help is coloured on a terminal.
        yield f"## {command.prog}"
        yield _verbatim(command.format_help())


def _launchers() -> Iterator[str]:
    for name in _LAUNCHERS:
        _, *lines = (_ROOT / "launch" / name).read_text(encoding="utf-8").splitlines()
        comment = itertools.takewhile(lambda line: line.startswith("#"), lines)
        yield f"### {name}"
        yield _verbatim("\n".join(line[2:] for line in comment))


def _evaluation_keys() -> Iterator[str]:
    yield _defaults({key: value for key, value in _config("default").items() if key not in METHODS})


def _training_keys() -> Iterator[str]:
    yield _defaults(_config("train"))
    sections = {name: objective() for name, objective in OBJECTIVES.items()} | trainable_architectures()
    for name, section in sections.items():
        yield f"### {name}"
        yield f"::: {type(section).__module__}.{type(section).__qualname__}\n    options: {{separate_signature: false}}"
        yield _defaults({f"{name}.{field}": value for field, value in settings_of(section).items()})


def _configs() -> Iterator[str]:
    for path in sorted((_ROOT / "configs").glob("[!_]*.py")):
        yield f"**`{path.stem}`**"
        docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
        for paragraph in docstring.split("\n\n"):
            yield _verbatim(paragraph) if paragraph.startswith("ifr ") else paragraph


def _config(name: str) -> dict[str, Any]:
    return importlib.import_module(f"ifr_jax.configs.{name}").get_config().to_dict()


def _defaults(values: Mapping[str, Any]) -> str:
    rows = [f"| `{key}` | {_as_typed(value)} |" for key, value in values.items()]
    return "\n".join(["| Key | Default |", "|---|---|", *rows])


def _as_typed(value: Any) -> str:
    """Returns a value as a flag would give it."""
    if value in (None, "", (), {}):
        return "not set"
    if isinstance(value, Method):
        return f"`{kind_of(value)}`"
    return f"`{','.join(map(str, value)) if isinstance(value, tuple) else value}`"


def _verbatim(text: str) -> str:
    return f"```text\n{text.strip()}\n```"


_GENERATORS: dict[str, Callable[..., Iterator[str]]] = {
    "members": _members,
    "object": _object,
    "commands": _commands,
    "launchers": _launchers,
    "evaluation_keys": _evaluation_keys,
    "training_keys": _training_keys,
    "configs": _configs,
}
