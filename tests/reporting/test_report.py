"""`ifr report`: what is merged, the figures, when the paper is quoted, and the files."""

import csv
import html.parser
import io
import json
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from ifr_jax import evaluate
from ifr_jax.cli.config import load_config
from ifr_jax.cli.evaluate import evaluation_arguments
from ifr_jax.cli.main import main
from ifr_jax.evaluation.results import EpisodeResult
from ifr_jax.evaluation.workdir import Run
from ifr_jax.methods import IFR, NCC, TIM, URL, IFRRelease, ProtoNet
from ifr_jax.methods.registry import describe_method
from ifr_jax.reporting.plots import _draw_curves, draw
from ifr_jax.reporting.report import (
    as_html,
    as_latex,
    as_markdown,
    compose,
    escape_latex,
    escape_markdown,
    figures_csv,
    settings_csv,
    write_report,
)
from ifr_jax.reporting.sections import merge
from ifr_jax.reporting.tables import paper, published_table
from tests.samples import OneLayer

ALIGNED = {"image_size": 84, "mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "aligned"}
OTHER_EPISODES = [{"protocol": "5shot"}, {"queries": "half"}, {"names": True}, {"split": "valid"}]
EIGHT = ["ilsvrc_2012", "omniglot", "aircraft", "cu_birds", "dtd", "quickdraw", "fungi", "vgg_flower"]


def describe_methods(methods):
    return {name: describe_method(method) for name, method in methods.items()}


def make_run(scores, name="run", methods=None, records=None, images="x", weights="w", preprocessing=ALIGNED, **config):
    """`scores` has accuracies by dataset, then by method or (method, steps); None is an episode yet to run."""
    results = [
        EpisodeResult(dataset, method, episode, 5, 5, 50, accuracy, None, f"{images}{episode}", steps)
        for dataset, row in scores.items()
        for series, accuracies in row.items()
        for method, steps in [(series, None) if isinstance(series, str) else series]
        for episode, accuracy in enumerate(accuracies)
        if accuracy is not None
    ]
    methods = methods or {result.method: URL() for result in results}
    per_dataset = config.pop("per_dataset", {})
    config = {
        "methods": describe_methods(methods),
        "per_dataset": {dataset: describe_methods(own) for dataset, own in per_dataset.items()},
        "num_episodes": max(len(accuracies) for row in scores.values() for accuracies in row.values()),
        **{"backbone": "net", "image_size": 84, "protocol": "standard", "split": "test", "seed": 0, "num_seeds": 1},
        **{
            "datasets": list(scores),
            "steps": [],
            "trained_on": [],
            "queries": "balanced",
            "names": False,
            "transductive": [],
            "searches": {},
        },
        **{"precision": "highest", "head_precision": "highest", **config},
    }
    record = {"description": "flat", "classes_sha256": "c", "meta_dataset": None, "levels": None, "warning": None}
    datasets = {dataset: record | (records or {}).get(dataset, {}) for dataset in scores}
    experiment = {"config": config, "weights_sha256": weights, "preprocessing": preprocessing, "datasets": datasets}
    experiment |= {"pooled": "mean", "network": None}
    return Run(f"results/{name}", name, json.loads(json.dumps(experiment)), results)


def chapters(*runs, baseline=None):
    return compose(merge(runs), baseline)


def lines(table, *runs, baseline=None):
    return [row for row in read_csv(figures_csv(chapters(*runs, baseline=baseline))) if row["table"] == table]


def means(table, *runs):
    return {(row["dataset"], row["method"]): round(float(row["mean"]), 6) for row in lines(table, *runs)}


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def markdown_rows(text):
    """Returns each row's label, its count of episodes, then its figures."""
    rows = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in text.splitlines() if line.startswith("| ")]
    return [[label, episodes, *figures] for label, *figures, episodes in rows]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "srcset", "href")]

    def handle_data(self, data):
        self.text += data


def page(report):
    Image.new("L", (140, 1)).save(png := io.BytesIO(), "png")
    return as_html(report, {plot.name: png.getvalue() for chapter in report for plot in chapter.plots}, {})


def test_averages_ranks_and_differences_are_those_worked_out_by_hand():
    scores = {
        "a": {"ifr": [0.9, 0.5], "url": [0.8, 0.4]},
        "b": {"ifr": [0.1, 0.2], "url": [0.15, 0.15]},
        "c": {"ifr": [0.6, 0.6], "url": [0.3, 0.5]},
    }
    run = make_run(scores, records={"b": {"meta_dataset": "dtd"}}, trained_on=["a", "dtd"])
    assert markdown_rows(as_markdown(chapters(run))) == [
        ["Dataset", "Episodes", "ifr", "url"],
        ["a (seen)", "2", "**70.00 ± 27.72**", "60.00 ± 27.72"],
        ["b (seen)", "2", "**15.00 ± 6.93**", "**15.00 ± 0.00**"],
        ["c", "2", "**60.00 ± 0.00**", "40.00 ± 13.86"],
        ["Average seen (2 datasets)", "", "**42.50 ± 14.29**", "37.50 ± 13.86"],
        ["Average unseen (1 dataset)", "", "**60.00 ± 0.00**", "40.00 ± 13.86"],
        ["Average (3 datasets)", "", "**48.33 ± 9.52**", "38.33 ± 10.33"],
        ["Average rank (3 datasets)", "", "**1.17**", "1.83"],
        ["Dataset", "Episodes", "ifr - url"],
        ["a (seen)", "2", "+10.00 ± 0.00"],
        ["b (seen)", "2", "+0.00 ± 6.93"],
        ["c", "2", "+20.00 ± 13.86"],
        ["Average seen (2 datasets)", "", "+5.00 ± 3.46"],
        ["Average unseen (1 dataset)", "", "+20.00 ± 13.86"],
        ["Average (3 datasets)", "", "+10.00 ± 5.17"],
    ]


@pytest.mark.parametrize(
    ("names", "asked", "expected"), [("a url b", None, "url"), ("b a c", None, "b"), ("a url b", "b", "b")]
)
def test_each_method_is_compared_with_one_baseline(names, asked, expected):
    found = lines("difference", make_run({"d": {name: [0.5] for name in names.split()}}), baseline=asked)
    assert [(row["method"], row["baseline"]) for row in found] == [
        (n, expected) for n in names.split() if n != expected
    ]


@pytest.mark.parametrize(
    "change",
    [
        *OTHER_EPISODES,
        {"seed": 1},
        {"weights": "other"},
        {"preprocessing": ALIGNED | {"interpolation": "bilinear"}},
    ],
    ids=str,
)
def test_results_of_different_protocols_or_backbones_are_never_merged(change):
    runs = make_run({"a": {"url": [0.2]}}), make_run({"a": {"url": [0.8, 0.6]}}, "other", **change)
    assert [(row["section"], row["mean"]) for row in lines("accuracy", *runs)] == [("1", "0.2"), ("2", "0.7")]
    listed = read_csv(settings_csv(chapters(*runs)))
    first, second = ({r["value"] for r in listed if r["section"] == n and "run" not in r["setting"]} for n in "12")
    assert len(second - first) == 1


def test_every_resolved_setting_is_listed():
    run = make_run({"a": {"x": [1]}, "b": {"x": [1]}}, methods={"x": IFR()}, per_dataset={"b": {"x": IFR(alpha=3.0)}})
    for text in (write(chapters(run)) for write in (as_markdown, as_latex, page, settings_csv)):
        assert all(f"{field}=" in text.replace("\\", "") for field in describe_methods({"x": IFR()})["x"])
        assert "on b: alpha=3.0" in text


def test_datasets_and_methods_run_separately_make_one_table():
    whole = {"a": {"url": [0.1, 0.2], "ifr": [0.3, 0.5]}, "b": {"url": [0.6, 0.9], "ifr": [0.7, 0.7]}}
    parts = [make_run({d: {m: row[m]}}, f"{d}-{m}") for d, row in whole.items() for m in row]
    assert figures_csv(chapters(*parts)) == figures_csv(chapters(make_run(whole)))


def test_an_episode_counts_once_and_a_run_that_disagrees_gets_its_own_column():
    short, long = make_run({"a": {"url": [0.2]}}, "short"), make_run({"a": {"url": [0.2, 0.8]}}, "long")
    (row,) = lines("accuracy", short, long, long)
    assert (row["episodes"], row["mean"], row["warning"]) == ("2", "0.5", "")
    disputed = lines("accuracy", long, make_run({"a": {"url": [0.2, 1.0]}}, "edited"))
    assert [(row["method"], row["mean"]) for row in disputed] == [("url", "0.5"), ("url (edited)", "0.6")]
    assert "Method url has other results in edited" in disputed[0]["warning"]


def test_episodes_are_matched_by_seed_and_index_when_runs_differ_in_length():
    short = make_run({"a": {"url": [0.1, 0.5]}}, "short", num_episodes=1, num_seeds=2)
    long = make_run({"a": {"ifr": [0.2, 0.9, 0.6, 0.9]}}, "long", num_episodes=2, num_seeds=2)
    short.results[1] = short.results[1]._replace(images="x2")
    assert means("difference", short, long) == {("a", "ifr"): 0.1}


@pytest.mark.parametrize("change", [{"methods": {"m": URL(num_steps=3)}}, {"per_dataset": {"a": {"m": NCC()}}}])
def test_one_name_with_other_settings_gets_its_own_column(change):
    runs = make_run({"a": {"m": [0.2]}}), make_run({"a": {"m": [0.8]}}, "other", **change)
    assert means("accuracy", *runs) == {("a", "m"): 0.2, ("a", "m (other)"): 0.8}
    assert "Method m has other settings in other" in as_markdown(chapters(*runs))


def test_two_revisions_of_a_method_are_not_merged(monkeypatch):
    earlier = make_run({"a": {"url": [0.2]}})
    monkeypatch.setattr(URL, "revision", 2)
    runs = earlier, make_run({"a": {"url": [0.8]}}, "later")
    assert means("accuracy", *runs) == {("a", "url"): 0.2, ("a", "url (later)"): 0.8}
    assert "Method url has another revision in later" in as_markdown(chapters(*runs))


@pytest.mark.parametrize("change", [{"images": "y"}, {"records": {"a": {"classes_sha256": "d"}}}])
def test_one_name_with_other_images_is_not_paired(change):
    runs = make_run({"a": {"url": [0.2]}}), make_run({"a": {"ifr": [0.8]}}, "other", **change)
    assert means("accuracy", *runs) == {("a", "url"): 0.2, ("a (other)", "ifr"): 0.8}
    assert not means("difference", *runs)


def test_a_run_without_digests_is_paired_with_a_note_and_keeps_its_warning():
    copied = make_run({"a": {"ifr": [0.8]}}, "copied", records={"a": {"warning": "Seen."}})
    copied.results[0] = copied.results[0]._replace(images=None)
    (row,) = lines("difference", make_run({"a": {"url": [0.2]}}), copied)
    assert row["warning"].startswith("a: Seen. Run copied has no record of its images")


@pytest.mark.parametrize(("other", "seen"), [([], ["True", "False"]), (["b"], ["", ""])])
def test_trained_on_holds_unless_runs_contradict_each_other(other, seen):
    runs = make_run({"a": {"m": [1]}}, trained_on=other), make_run({"b": {"m": [1]}}, "other", trained_on=["a"])
    assert [row["seen"] for row in lines("accuracy", *runs) if row["row"] == "dataset"] == seen


def test_an_unfinished_run_says_so_and_compares_only_shared_episodes():
    scores = {
        "a": {"url": [0.0, 0.4, None], "ifr": [None, 0.5, 1.0]},
        "b": {"url": [0.9, 0.9, 0.9], "ifr": []},
        "disjoint": {"url": [0.3], "ifr": [None, 0.3]},
        "unstarted": {"url": []},
    }
    report = chapters(make_run(scores))
    assert markdown_rows(as_markdown(report))[1:6] == [
        ["a", "1 of 3", "40.00 ± 0.00", "**50.00 ± 0.00**"],
        ["b", "3", "90.00 ± 0.00", "n/a"],
        ["disjoint", "0 of 3", "n/a", "n/a"],
        ["unstarted", "0 of 3", "n/a", "n/a"],
        ["Average (1 dataset)", "", "40.00 ± 0.00", "**50.00 ± 0.00**"],
    ]
    assert all("Run run is unfinished" in write(report) for write in (as_markdown, as_latex, page, figures_csv))
    assert "unfinished" in as_markdown(chapters(make_run({"a": {"url": []}}, methods={"url": URL()}, num_episodes=1)))


def test_a_warning_is_beside_the_figures_in_every_format():
    scores = {name: {"url": [0.5], "ifr": [0.6], ("ifr", 0): [0.4]} for name in ("net", "other")}
    report = chapters(make_run(scores, records={"net": {"warning": "Seen in training."}}))
    for text in (as_markdown(report), Page(page(report)).text, as_latex(report).replace(r"\dag{}", "†")):
        assert text.count("† net: Seen in training.") == text.count("Average (2 datasets)†") == 2
        assert text.count("net†") == 2 and "other†" not in text
    assert all(bool(row["warning"]) == (row["dataset"] != "other") for row in read_csv(figures_csv(report)))
    assert [plot.footnotes for plot in report[0].plots] == [["† net: Seen in training."]] * 2


def quoted(method, dataset="dtd", record=None, **changes):
    records = {"mine": {"meta_dataset": dataset, **(record or {})}}
    run = make_run({"mine": {"m": [0.5]}}, methods={"m": method}, records=records, **{"trained_on": EIGHT, **changes})
    return [(round(100 * float(row["mean"]), 1), row["quoted_from"]) for row in lines("published", run)]


@pytest.mark.parametrize(
    ("method", "dataset", "trained_on", "expected"),
    [
        (IFR(), "dtd", EIGHT, (76.5, "Table 1, IFR")),
        (IFR(attention="dense", learning_rate=1.0), "mnist", EIGHT, (95.2, "Table 1, IFR")),
        (URL(learning_rate=0.1), "fungi", EIGHT, (68.0, "Table 1, URL")),
        (URL(), "mscoco", EIGHT, (54.2, "Table 1, URL")),
        (URL(), "fungi", ["ilsvrc_2012"], (41.6, "Table 2, URL")),
        (IFR(alpha=1e-5), "ilsvrc_2012", EIGHT, (57.2, "Table 4, alpha=1e-5")),
        (IFR(fusion="max"), "fungi", EIGHT, (64.0, "Table 7, Max")),
        (IFR(augmentations=("flip", "crop", "grayscale")), "dtd", EIGHT, (76.0, "Table 8, w/o Colorjitter")),
        (IFR(attention="none", fusion="max"), "fungi", EIGHT, (66.3, "Table 10, MAX")),
        (IFR(), "aircraft", ["mine"], (87.9, "Table 12, IFR, Aircraft backbone")),
    ],
)
def test_the_paper_is_matched_by_settings(method, dataset, trained_on, expected):
    assert quoted(method, dataset, trained_on=trained_on) == [expected]


@pytest.mark.parametrize(
    "change",
    [
        *OTHER_EPISODES,
        {"dataset": None},
        {"dataset": "ilsvrc_2012_v2"},
        {"dataset": "mnist"},
        {"record": {"warning": "Seen."}},
        {"preprocessing": ALIGNED | {"image_size": 168}},
        {"preprocessing": ALIGNED | {"interpolation": "bilinear"}},
        {"trained_on": []},
        {"trained_on": EIGHT[:7]},
        {"method": IFR(num_steps=40)},
        {"method": IFRRelease()},
        {"method": URL()},
        {"method": IFR(num_views=2), "dataset": "fungi"},
        {"method": IFR(num_views=2), "trained_on": ["dtd"]},
        {"per_dataset": {"mine": {"m": IFR(learning_rate=1.0)}}},
    ],
    ids=lambda change: "+".join(change),
)
def test_the_paper_is_not_quoted_for_another_experiment(change):
    assert quoted(**{"method": IFR(), **change}) == []


def test_the_quoted_columns_are_whole_and_give_table_1s_averages():
    figures = [column["figures"].split() for column in paper()["columns"]]
    assert all(len(column) == 13 and all(re.fullmatch(r"\d+\.\d±\d\.\d|-", f) for f in column) for column in figures)

    names = paper()["datasets"]
    run = make_run(
        {name: {"m": [0.5]} for name in names},
        methods={"m": IFR()},
        records={name: {"meta_dataset": name} for name in names},
        per_dataset={name: {"m": IFR(learning_rate=1.0)} for name in ("traffic_sign", "mnist")},
        trained_on=EIGHT,
    )
    rows = markdown_rows(as_markdown(chapters(run)))
    assert ["Dataset", "Episodes", "m", "m (quoted)"] in rows
    assert [row[2:] for row in rows[-3:]] == [["50.00 ± 0.00", average] for average in ("79.8", "70.9", "76.4")]


def test_the_shipped_configs_are_given_every_quoted_figure():
    names, found = paper()["datasets"], set()
    for config in ("table1", "ablations", "table12"):
        for settings in load_config(config, []).values():
            given = evaluation_arguments(settings)
            run = make_run(
                {name: {method: [0.5] for method in given["methods"]} for name in names},
                records={name: {"meta_dataset": name} for name in names},
                **{key: given[key] for key in ("methods", "per_dataset", "trained_on", "protocol", "split")},
            )
            found |= {
                (row["quoted_from"], row["dataset"]) for row in lines("published", run) if row["row"] == "dataset"
            }
    assert len(found) == sum(column["figures"].count("±") for column in paper()["columns"])


def test_backbones_share_a_plot_and_protocols_do_not():
    scores = {"a": {"url": [0.1], "ifr": [0.2]}}
    runs = [make_run(scores, name, weights=name) for name in ("birds", "fungi")]
    sweep = make_run({"a": {**scores["a"], "ncc": [0.3]}}, "sweep", protocol="5shot")
    plots = [[panel.title for panel in plot.panels] for chapter in chapters(*runs, sweep) for plot in chapter.plots]
    assert plots == [["1. birds: ifr - url", "2. fungi: ifr - url"], ["ifr - url", "ncc - url"]]


def test_a_curve_ends_at_the_methods_own_steps_and_stays_out_of_the_tables():
    scores = {"a": {"url": [0.6, 0.8], ("url", 0): [0.2, None], ("url", 10): [0.4, 0.5], "ncc": [0.2, 0.3]}}
    run = make_run(scores, methods={"url": URL(), "ncc": NCC()}, steps=[0, 10])
    points = {(row["method"], row["steps"]): row["mean"] for row in lines("steps", run)}
    assert points == {("url", "0"): "0.2", ("url", "10"): "0.4", ("url", "40"): "0.6", ("ncc", ""): "0.2"}
    assert means("accuracy", run) == {("a", "url"): 0.7, ("a", "ncc"): 0.25}


def test_curves_and_level_lines_have_their_intervals():
    scores = {"a": {"url": [0.6, 0.8], ("url", 0): [0.2, 0.6], "ncc": [0.2, 0.3]}}
    (chapter,) = chapters(make_run(scores, methods={"url": URL(), "ncc": NCC()}, steps=[0]))
    _draw_curves(axes := Figure().add_subplot(), chapter.plots[-1].panels[0])
    (band,), (level,) = axes.collections, axes.patches
    corners = np.unique(band.get_paths()[0].vertices, axis=0)
    np.testing.assert_allclose(corners, [(0, 12.28), (0, 67.72), (40, 56.14), (40, 83.86)], atol=0.01)
    np.testing.assert_allclose(level.get_bbox().intervaly, (18.07, 31.93), atol=0.01)


def test_an_image_has_a_source_for_readers_that_know_no_srcset():
    report = chapters(make_run({"a": {"url": [0.6, 0.8], "ncc": [0.2, 0.3]}}))
    assert re.search(r'<img src="data:image/png;base64,[^"]+" width="100"', page(report))


@pytest.mark.filterwarnings("error")  # matplotlib warns of a missing glyph, and of a layout that does not fit.
@pytest.mark.slow
def test_names_stay_text():
    names = ["<script>alert(1)</script>", "=1+1|[a](b)\n_c_", r"$\nonsense{$ 鳥" + "\udcff", "_" + "long" * 40]
    scores = {dataset: {key: [0.5] for name in names for key in (name, (name, 0))} for dataset in names[2:]}
    report = chapters(make_run(scores, names[0], records={names[2]: {"warning": names[2]}}, backbone=names[1]))

    shown = Page(page(report))
    assert "script" not in shown.tags and names[0] in shown.text
    assert r"| =1+1\|\[a\](b)\\n_c\_ " in re.sub(" +", " ", as_markdown(report))
    assert r"\$\textbackslash{}nonsense\{\$ \textbackslash{}u9ce5" in as_latex(report)
    for text in (figures_csv(report), settings_csv(report)):
        cells = [cell for row in csv.reader(io.StringIO(text.encode().decode())) for cell in row]
        assert r"'=1+1|[a](b)\n_c_" in cells and not any(cell.startswith("=") for cell in cells)
    for plot in report[0].plots:
        assert draw(plot, 4, ["png"])[0].startswith(b"\x89PNG")


def test_ordinary_names_stay_readable():
    assert escape_markdown("traffic_sign été 鳥") == "traffic_sign été 鳥"
    assert escape_latex("[a]--été_50%") == r"{[}a{]}-{}-été\_50\%"


def test_latex_cuts_a_wide_table_and_loses_no_column():
    scores = {"a": {f"m{k}": [k / 20] for k in range(16)}}
    accuracy = as_latex(chapters(make_run(scores))).split("Paired differences")[0]
    assert re.findall(r"\\begin\{tabular\}\{lr(r+)\}", accuracy) == ["r" * 6, "r" * 6, "r" * 4]
    assert [float(f) for f in re.findall(r"([\d.]+) ±", accuracy)] == list(5 * np.arange(16))


def test_tables_mark_transductive_methods_and_keep_kinds_of_queries_apart(run, tmp_path):
    for shots, queries in ((2, "balanced"), (1, "balanced"), (1, "half")):
        options = {"protocol": f"3way{shots}shot", "queries": queries}
        evaluation = run({"t_m": TIM(num_steps=1), "url": URL()}, **options, workdir=tmp_path / f"out/{queries}{shots}")
    assert "t_m*" in str(evaluation) and "* Transductive" in str(evaluation) and "half queries" in str(evaluation)
    markdown = write_report([tmp_path / "out"])
    assert markdown.count("## 3.") == 1 and r"t_m\* - url" in markdown

    balanced, half = (tmp_path / "out/report/methods.tex").read_text().split(r"\begin{table}")[1:]
    assert r"\multicolumn{2}{c}{shapes}" in balanced and r"Method & 1-shot & 2-shot \\" in balanced
    cells = [evaluation.summary["average"]["accuracy"][name] for name in ("url", "t_m")]
    url, tim = (f"{100 * cell['mean']:.1f} ± {100 * cell['ci95']:.1f}" for cell in cells)
    assert f"url & {url} \\\\\n\\midrule\nt\\_m{{*}} & {tim} \\\\" in half


@pytest.mark.slow
def test_the_command_reports_on_a_real_run(shapes, tmp_path, capsys):
    workdir, methods = tmp_path / "work", {"ncc": NCC(), "url": URL(num_steps=1)}
    evaluate(shapes, methods, backbone=OneLayer(), protocol="5way1shot", num_episodes=2, steps=[0], workdir=workdir)
    capsys.readouterr()

    output = workdir / "report"
    output.mkdir()
    for name in ("differences-7.png", "mine.png"):
        (output / name).touch()
    assert main(["report", str(workdir), str(workdir), "--baseline", "ncc"]) == 0
    printed = capsys.readouterr()
    assert printed.out == (output / "report.md").read_text(encoding="utf-8") and str(output) in printed.err
    assert "url - ncc" in printed.out and "unfinished" not in printed.out
    assert {path.name for path in output.iterdir()} == {
        *("report.md", "report.tex", "report.html", "report.csv", "settings.csv", "methods.tex", "mine.png"),
        *("differences-1.png", "differences-1.pdf", "steps-1.png", "steps-1.pdf", "differences-7.png", ".ifr-written"),
    }
    summary = json.loads((workdir / "summary.json").read_text())["results"]["shapes"]["accuracy"]
    for row in read_csv((output / "report.csv").read_text())[:2]:
        assert [float(row[key]) for key in ("mean", "ci95")] == list(summary[row["method"]].values())[:2]
    addresses = Page((output / "report.html").read_text(encoding="utf-8")).addresses
    assert sum(a.startswith("data:image/png") for a in addresses) == 2 and all(a.startswith("data:") for a in addresses)

    for arguments, cause in [
        ([workdir, "--baseline", "nc"], "Did you mean 'ncc'"),
        ([workdir, "--output", output / "mine.png"], "choose another --output"),
        ([workdir, tmp_path / "missing"], "missing"),
        ([shapes], "shapes"),
        ([], "DIR"),
    ]:
        assert main(["report", *map(str, arguments)]) == 2
        printed = capsys.readouterr()
        assert cause in printed.err and printed.err.count("\n") == 1 and not printed.out


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 0.96),
        ({"protocol": "5way5shot"}, 0.997),
        ({"protocol": "10way1shot"}, None),
        ({"split": "valid"}, None),
        ({"grey": False}, None),
        ({"rotations": 2}, None),
        ({"method": ProtoNet(scale=2.0)}, None),
    ],
)
def test_a_reproduction_is_set_beside_its_source_only_under_its_conditions(changes, expected):
    changes = dict(changes)
    network = {"module": "Conv4", "architecture": {"widths": [64] * 4, "grey": changes.pop("grey", True)}}
    layout = f"read as the test split of Vinyals et al., at {changes.pop('rotations', 4)} rotations"
    method = describe_method(changes.pop("method", ProtoNet()))
    run = make_run({"omniglot": {"ncc": [0.9, 1.0]}}, records={"omniglot": {"description": layout}})
    run.experiment["config"] |= {"protocol": "20way1shot", "methods": {"ncc": method}} | changes
    run.experiment.update(network=network, preprocessing={"image_size": 28})
    rows = published_table(*merge([run])).rows
    quoted = [cell for row in rows for column, cell in row.cells.items() if column.quoted]
    assert [(cell.mean, cell.source[:5]) for cell in quoted] == (
        [(pytest.approx(expected), "Snell")] if expected else []
    )
