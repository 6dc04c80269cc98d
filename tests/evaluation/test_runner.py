"""Few programs, tables of features on the device, and memory budgets."""

import dataclasses
import shutil
import weakref

import jax
import numpy as np
import pytest

from ifr_jax.data.sources import open_dataset
from ifr_jax.data.sources.records import read_spec
from ifr_jax.evaluation import runner, scoring
from ifr_jax.evaluation.runner import Runner
from ifr_jax.evaluation.scoring import Program, Table
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods import IFR, NCC, URL
from ifr_jax.runtime.devices import ACCELERATOR, GIGABYTE, Budget, aligned_zeros, local_mesh, replicate
from tests.samples import write_classes

LIVE = IFR(alpha=0.5, init_scale=1.0, num_steps=1, augmentations=("flip",))


def accuracies(evaluation, method="ncc"):
    return [episode.accuracy for episode in evaluation.episodes if episode.method == method]


@pytest.fixture
def as_accelerator(monkeypatch):
    return lambda: monkeypatch.setenv("IFR_JAX_POLICY", "accelerator")


@pytest.fixture
def tables(monkeypatch):
    """The bytes of each table that is sent to the device, and the bytes of it that are in use."""
    sizes, fill = [], Table.filled

    def filled(self, slab, *given):
        table = fill(self, slab, *given)
        sizes.append((table.matrix.nbytes, len(slab.images) * table.row_bytes))
        return table

    monkeypatch.setattr(Table, "filled", filled)
    return sizes


@pytest.fixture
def compiled():
    """The names of the programs that XLA is asked for."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("many") / "many", {f"class{k}": 4 for k in range(500)})


@pytest.mark.slow
@pytest.mark.parametrize("method", [NCC(), LIVE], ids=["vectors", "views"])
def test_a_table_ten_times_the_budget_gives_the_same_results_within_it(run, many, tables, programs, method):
    options = {"datasets": many, "protocol": "2way1shot", "num_episodes": 250, "num_seeds": 2}
    whole = run({"method": method}, **options)
    budget = max(used for _, used in tables) / 10
    tables.clear()
    assert run({"method": method}, device_memory_gb=budget / GIGABYTE, **options).episodes == whole.episodes
    assert len(tables) >= 20
    assert max(size for size, _ in tables) + programs[-1].working_bytes <= budget
    assert len({episode.accuracy for episode in whole.episodes}) > 3


def test_a_small_host_budget_changes_no_result(run, monkeypatch):
    methods, counts, rows = {"ifr": IFR(num_steps=2)}, [], FeatureStore.rows
    whole = run(methods)
    monkeypatch.setattr(FeatureStore, "rows", lambda *given: counts.append(len(given[1])) or rows(*given))
    assert run(methods, host_memory_gb=1e-6).episodes == whole.episodes
    assert max(counts) == 6  # One episode's support.


@pytest.mark.skipif(jax.default_backend() != "cpu" or jax.local_device_count() > 1, reason="needs one CPU device")
def test_a_cpu_takes_a_table_without_a_copy_and_gives_it_up_before_the_next():
    first = aligned_zeros(1000, 300)
    memory, on_device = weakref.ref(first.base), replicate(first, local_mesh())
    assert on_device.unsafe_buffer_pointer() == first.ctypes.data
    del first, on_device
    aligned_zeros(1000, 300)
    assert memory() is None


@pytest.mark.slow
def test_a_table_written_in_place_gives_the_results_of_one_that_is_sent(run, change_policy, monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_PIECE_ROWS", 5)
    in_place = run({"ifr": LIVE})
    change_policy(shares_host_memory=False)
    assert run({"ifr": LIVE}).episodes == in_place.episodes


def test_a_budget_below_one_episode_is_refused_with_one_that_serves(run):
    budget, refusals = 1e-7, []
    while len(refusals) < 3:
        try:
            episodes = run(device_memory_gb=budget).episodes
            break
        except ValueError as error:
            refusals.append(str(error))
            budget = float(refusals[-1].split()[-3])
    assert "does not fit in device_memory_gb; raise it to" in refusals[0]
    assert episodes == run().episodes


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "8", True])
@pytest.mark.parametrize("key", ["device_memory_gb", "host_memory_gb"])
def test_a_budget_must_be_a_positive_number(run, key, value):
    with pytest.raises(ValueError, match=f"{key} must be a number above 0"):
        run(**{key: value})


@pytest.mark.parametrize(
    ("allocate", "options", "message"),
    [
        (lambda: np.zeros(2**60, np.uint8), {}, r"^The host ran out of memory; lower host_memory_gb \(now 2\)\.$"),
        (lambda: jax.numpy.zeros(2**50).block_until_ready(), {}, "^The device .* lower device_memory_gb"),
        (lambda: jax.numpy.zeros(2**50).block_until_ready(), {"batch_size": 2}, "lower batch_size or device_memory_gb"),
    ],
)
@pytest.mark.parametrize("place", [(Program, "run"), (Embedder, "__call__")])
def test_running_out_of_memory_names_the_setting_to_lower(run, monkeypatch, place, allocate, options, message):
    monkeypatch.setattr(*place, lambda *given: allocate())
    with pytest.raises(ValueError, match=message):
        run(**options)


def test_on_an_accelerator_memory_decides_the_batch_size(run, as_accelerator, programs, monkeypatch):
    on_cpu = run(num_episodes=12)
    as_accelerator()
    monkeypatch.setattr(scoring, "working_bytes", lambda compiled: 10**5)
    monkeypatch.setattr(runner, "num_threads", lambda: 2)
    assert run(num_episodes=12, device_memory_gb=2e6 / GIGABYTE).episodes == on_cpu.episodes
    assert [program.batch_size for program in programs] == [12, 1, 5]  # The CPU's, the trial, and five in a quarter.


def test_the_embedding_batch_follows_the_model_and_the_memory(vit, as_accelerator):
    as_accelerator()
    roomy, tight, tighter = (Embedder(vit, budget=Budget(size, GIGABYTE)).batch_size for size in (10**10, 2**21, 2**20))
    assert roomy == 512 > tight == 2 * tighter
    assert Embedder(vit, budget=Budget(10**10, 2**20)).batch_size < roomy


def test_slabs_of_moments_cover_each_episode_once(run, monkeypatch):
    seen, specialize = [], IFR.specialize
    monkeypatch.setattr(runner, "_COPIES_OF_MOMENTS", 10**6)
    monkeypatch.setattr(IFR, "specialize", lambda *given: seen.append(given[1].features.mean) or specialize(*given))
    run({"ifr": IFR(num_steps=2)})
    assert len(seen) == 5 and len({mean.tobytes() for mean in seen}) == 4  # The first is also the forecast.


@pytest.mark.slow
def test_the_ten_real_specs_share_twelve_programs(run, real_specs, as_accelerator, compiled, tmp_path, monkeypatch):
    pictures = [path.read_bytes() for path in write_classes(tmp_path / "pictures", {"all": 97}).glob("*/*")]
    folders = []
    for path in sorted(real_specs.glob("*_dataset_spec.json")):
        folders.append(tmp_path / path.name.removesuffix("_dataset_spec.json"))
        folders[-1].mkdir()
        shutil.copy(path, folders[-1] / "dataset_spec.json")
        for name in read_spec(path, "test").class_files:
            (folders[-1] / name).write_text("never read")

    def with_pictures(*given):
        made_up = {"read": lambda image: pictures[image % 97], "stamp": lambda image: None}
        return dataclasses.replace(open_dataset(*given), **made_up)

    monkeypatch.setattr("ifr_jax.evaluation.evaluate.open_dataset", with_pictures)
    methods, options = {"url": URL(num_steps=3)}, {"protocol": "standard", "num_episodes": 14}
    on_cpu = run(methods, folders[:2], **options)  # A CPU compiles anew for each dataset.
    as_accelerator()
    run("ncc", protocol="2way1shot")  # Compiles the backbone.
    compiled.clear()
    episodes = run(methods, folders, **options).episodes[: len(on_cpu.episodes)]
    assert len(folders) == 10 and 7 <= len(compiled) <= 12
    assert [e._replace(accuracy=0) for e in episodes] == [e._replace(accuracy=0) for e in on_cpu.episodes]
    # Many of these made-up images are the same, so there are exact ties, which rounding breaks.
    assert np.mean([abs(a.accuracy - b.accuracy) for a, b in zip(episodes, on_cpu.episodes, strict=True)]) < 1e-3


def test_methods_that_differ_in_a_rate_compile_once_and_give_what_each_gives_alone(run, programs):
    methods = {str(rate): URL(learning_rate=rate, num_steps=3) for rate in (0.01, 5.0, 300.0)}
    episodes = run(methods).episodes
    assert len(programs) == 1
    for name, method in methods.items():
        assert [episode for episode in episodes if episode.method == name] == run({name: method}).episodes
    assert len({episode.accuracy for episode in episodes if episode.episode == 0}) > 1


def test_variants_that_come_to_the_same_method_run_once(run, calls):
    base = IFR(num_steps=2)
    methods = {"a": base, "b": base.replace(alpha=1e-3, num_views=2), "c": base.replace(learning_rate=1.0)}
    assert len(run(methods).episodes) == 12
    assert len(calls) == 8


def test_episodes_choose_their_own_path(run, monkeypatch):
    monkeypatch.setattr(IFR, "_attention_is_inert", lambda self, support: support.num_classes == 5)
    methods = {"auto": IFR(num_steps=2), "dense": IFR(num_steps=2, attention="dense")}
    evaluation = run({"auto": methods["auto"]}, protocol="standard", num_episodes=6)
    assert {(e.num_classes, e.path) for e in evaluation.episodes} == {(5, "shortcut"), (6, "dense")}
    dense = run({"dense": methods["dense"]}, protocol="standard", num_episodes=6)
    assert accuracies(evaluation, "auto") == accuracies(dense, "dense")


def test_the_shortcut_embeds_no_views_and_reuses_nccs_pass(run, embedded):
    run("ncc")
    evaluation = run({"ifr": IFR(num_steps=5)})
    assert evaluation.summary["results"]["shapes"]["accuracy"]["ifr"]["paths"] == {"shortcut": 4}
    assert {view for _, view in embedded} == {None}
    assert sum(embedded.values()) - len(embedded) <= 6  # The first episode's support, as maps.


def test_an_accelerators_table_is_sized_by_the_runs_largest_dataset(run, shapes, tmp_path, monkeypatch, change_policy):
    def stop(runner, groups, tables):
        rows.extend(len(table.matrix) for table in tables.values())
        raise InterruptedError

    rows = []
    change_policy(table_rows=ACCELERATOR.table_rows, fits_shapes_to_data=False)
    monkeypatch.setattr(Runner, "_compile", stop)
    write_classes(tmp_path / "larger", dict.fromkeys("abcde", 30))
    for datasets in ([shapes], [shapes, tmp_path / "larger"]):
        with pytest.raises(InterruptedError):
            run(datasets=datasets, protocol="standard")
    assert rows == [128, 512]


def test_light_episodes_share_calls_and_keep_their_results(run, monkeypatch):
    calls, original = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *given: calls.append(given[0].batch_size) or original(*given))
    together = run(num_episodes=12)
    assert calls == [12]
    assert run(num_episodes=12, batch_size=1).episodes == together.episodes
