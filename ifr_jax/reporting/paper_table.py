"""The table that a paper prints: methods down the side, and datasets by protocol across."""

import collections
import re
from collections.abc import Sequence

from ifr_jax.evaluation.text_tables import TRANSDUCTIVE_NOTE, format_backbone, format_estimate, format_method
from ifr_jax.reporting.chapters import Chapter
from ifr_jax.reporting.escaping import latex
from ifr_jax.reporting.sections import Section
from ifr_jax.reporting.tabulation import Column, Row, footnotes

_Columns = dict[str, list[tuple[Section, Row]]]


def methods_latex(chapters: Sequence[Chapter]) -> str:
    """Returns a `table` for each set of sections that differ only in their protocol. It needs `booktabs`."""
    alike = collections.defaultdict(list)
    for chapter in chapters:
        alike[chapter.section.conditions].append(chapter)
    return "\n".join(_table(sorted(own, key=_protocol_order)) for own in alike.values())


def _table(chapters: Sequence[Chapter]) -> str:
    sections = [chapter.section for chapter in chapters]
    datasets: _Columns = collections.defaultdict(list)
    for chapter in chapters:
        for row in chapter.tables[0].rows:
            if row.kind != "rank":
                datasets[row.label].append((chapter.section, row))
    datasets = dict(sorted(datasets.items(), key=lambda item: item[1][0][1].kind == "average"))
    columns = [column for own in datasets.values() for column in own]

    transductive = set[str]().union(*(section.transductive for section in sections))
    methods = dict.fromkeys(method for section in sections for method in section.methods)
    groups = [group for flag in (False, True) if (group := [m for m in methods if (m in transductive) == flag])]
    body = []
    for group in groups:
        body.append(r"\midrule")
        for method in group:
            name = format_method(method, transductive)
            body.append(_line([latex(name), *(_cell(row, method, group) for _, row in columns)]))

    opening = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex(_caption(sections, columns, bool(transductive)))}}}",
    ]
    tabular = [rf"\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule", *_header(datasets, sections), *body]
    return "\n".join([*opening, *tabular, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _header(datasets: _Columns, sections: Sequence[Section]) -> list[str]:
    """Calls a protocol by its shots alone, if all have the same ways."""
    ways = {re.sub(r"\d+shot", "", section.config["protocol"]) for section in sections}
    spans, rules, protocols, start = [], [], [], 2
    for label, own in datasets.items():
        spans.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{latex(label)}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + len(own) - 1}}}")
        protocols += [section.config["protocol"] for section, _ in own]
        start += len(own)
    if len(ways) == 1:
        protocols = [re.sub(r".*?(\d+)shot", r"\1-shot", protocol) for protocol in protocols]
    return [_line(["", *spans]), " ".join(rules), _line(["Method", *map(latex, protocols)])]


def _cell(row: Row, method: str, rivals: Sequence[str]) -> str:
    """The best of the methods that read the same images is bold."""
    cells = {name: row.cells[Column(name)] for name in rivals if Column(name) in row.cells}
    if method not in cells:
        return "n/a"
    figure, best = format_estimate(*cells[method][:2], decimals=1), max(cell.mean for cell in cells.values())
    is_best = len(cells) > 1 and figure.split()[0] == format_estimate(best, None, decimals=1)
    return rf"\textbf{{{figure}}}" if is_best else figure


def _caption(sections: Sequence[Section], columns: Sequence[tuple[Section, Row]], has_transductive: bool) -> str:
    config = sections[0].config
    counts = " or ".join(map(str, sorted({row.episodes for _, row in columns if row.episodes})))
    protocols = ", ".join(section.config["protocol"] for section in sections)
    sentences = [
        f"Accuracy (%) with 95% intervals over {counts or 'no'} episodes ({protocols}) with {config['queries']} "
        f"queries, on {format_backbone(config)}.",
        *([TRANSDUCTIVE_NOTE] if has_transductive else []),
        *(f"{section.config['protocol']}, {one}" for section in sections for one in section.searches.values()),
        *footnotes([row for _, row in columns]),
        *(note for section in sections for note in section.notes),
    ]
    if differing := _with_several_settings(sections):
        sentences.append(f"The settings of {', '.join(differing)} differ between protocols.")
    return " ".join(sentences)


def _with_several_settings(sections: Sequence[Section]) -> list[str]:
    settings = collections.defaultdict(set)
    for section in sections:
        for method, fields in section.methods.items():
            settings[method].add(repr(fields))
    return [method for method, own in settings.items() if len(own) > 1]


def _protocol_order(chapter: Chapter) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", chapter.section.config["protocol"])]


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
