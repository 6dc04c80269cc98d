"""Keeps the names that users chose from being read as markup."""

import re

from ifr_jax.text import spelled_out

_LATEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # At a row's start, these are arguments of \\.
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "†": r"\dag{}",
}


def markdown(text: str) -> str:
    """An underscore between two letters or digits is never emphasis, so it stays readable."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", spelled_out(text))


def latex(text: str) -> str:
    """Keeps to Latin-1, all of which pdfLaTeX can set."""
    escaped = "".join(_LATEX.get(c, c) for c in spelled_out(text, lambda c: ord(c) < 256 or c in _LATEX))
    return re.sub(r"([-<>,'])(?=\1)", r"\1{}", escaped)  # Doubled, these are ligatures.
