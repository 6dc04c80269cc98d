"""What is fetched from a simulated Hugging Face Hub."""

import json
from unittest import mock

import huggingface_hub
import pytest

from ifr_jax import load_backbone
from ifr_jax.backbones import hub

MODEL, REVISION = "someone/model", "a" * 40
TIMM = {"config.json": "{}", "model.safetensors": "", "pytorch_model.bin": ""}
VIT = TIMM | {"config.json": '{"model_type": "vit"}', "preprocessor_config.json": '{"size": 224}'}


class Hub:
    """Holds one model, and lists the revision that each request asked for."""

    def __init__(self, cache):
        self.files, self.requests = {}, []
        self.snapshot = cache / "models--someone--model" / "snapshots" / REVISION

    def snapshot_download(self, hub_id, revision, allow_patterns):
        self.requests.append(revision)
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (refs := self.snapshot.parents[1] / "refs").mkdir(exist_ok=True)
        (refs / "main").write_text(REVISION)
        for name in self.files.keys() & allow_patterns:
            (self.snapshot / name).write_text(self.files[name])
        return str(self.snapshot)

    def fetched(self):
        return {path.name for path in self.snapshot.iterdir()}


@pytest.fixture
def remote(tmp_path, monkeypatch):
    remote = Hub(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", remote.snapshot_download)
    return remote


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


@pytest.mark.parametrize(
    ("files", "weights"),
    [(TIMM, "model.safetensors"), (VIT, "model.safetensors"), (without(VIT, "model.safetensors"), "pytorch_model.bin")],
)
def test_one_format_is_fetched_once_at_the_revision_of_the_config(remote, files, weights):
    remote.files, configs = files, []
    assert hub.download(MODEL, configs.append) == remote.snapshot / weights
    assert remote.fetched() == {weights, *without(files, *hub.WEIGHTS)}
    assert set(remote.requests[1:]) == {REVISION}
    remote.requests.clear()
    assert hub.download(MODEL, configs.append) == remote.snapshot / weights
    assert not remote.requests
    assert configs == [hub.read_json(remote.snapshot / hub.CONFIG)] * 2


def test_a_cached_model_that_lacks_its_preprocessing_is_completed(remote):
    remote.files = VIT
    remote.snapshot_download(MODEL, None, ["config.json", "pytorch_model.bin"])
    hub.download(MODEL, lambda config: None)
    assert remote.fetched() == set(without(VIT, "model.safetensors"))


def test_an_unknown_model_is_refused_before_its_weights_download(remote):
    remote.files = TIMM | {"config.json": '{"model_type": "llama"}'}
    with pytest.raises(ValueError, match=r"type 'llama'.* Supported: "):
        load_backbone(MODEL)
    assert remote.fetched() == {"config.json"}


@pytest.mark.parametrize("missing", [[hub.CONFIG], hub.WEIGHTS])
def test_a_missing_file_is_named(remote, missing):
    remote.files = without(VIT, *missing)
    with pytest.raises(ValueError, match=rf"did not supply it \(no {missing[0]}"):
        hub.download(MODEL, lambda config: None)


def test_a_revision_is_asked_for_and_a_short_name_is_pinned(remote, monkeypatch):
    remote.files = TIMM
    hub.download(f"{MODEL}@v2", lambda config: None)
    assert remote.requests[0] == "v2"
    remote.requests.clear()
    monkeypatch.setitem(hub.PINNED_REVISIONS, MODEL, "b" * 40)
    hub.download(MODEL, lambda config: None)
    assert remote.requests[0] == "b" * 40


def test_a_cache_without_the_pinned_commit_serves_offline_with_a_warning(remote, monkeypatch, caplog):
    def offline(*arguments, **options):
        raise OSError("no connection")

    remote.files = TIMM
    weights = hub.download(MODEL, lambda config: None)
    monkeypatch.setitem(hub.PINNED_REVISIONS, MODEL, "b" * 40)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    assert hub.download(MODEL, lambda config: None) == weights
    assert f"so {REVISION} is used" in caplog.text


def test_the_shards_that_an_index_lists_are_fetched(remote):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    needed = {"config.json": "{}", "model.safetensors.index.json": index, "1.safetensors": "", "2.safetensors": ""}
    remote.files = needed | {"other.safetensors": "", "pytorch_model.bin": ""}
    assert hub.download(MODEL, lambda config: None).name == "model.safetensors.index.json"
    assert remote.fetched() == set(needed)


def test_a_gated_model_names_the_remedy(remote, monkeypatch):
    def gated(*arguments, **options):
        raise huggingface_hub.errors.GatedRepoError("401", response=mock.Mock(headers={}))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", gated)
    with pytest.raises(ValueError, match=r"it is gated.*hf auth login"):
        load_backbone(MODEL)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.json", '{"model_type": "clip"}', None),
        ("config.json", '{"pretrained_cfg": {"tag": "a1_in1k"}}', True),
        ("config.json", '{"pretrained_cfg": {"tag": "laion2b"}}', None),
        ("config.json", '{"id2label": {"0": "tench, Tinca tinca"}}', True),
        ("README.md", "---\ndatasets:\n- imagenet-21k\n---\n", True),
        ("README.md", "---\ndatasets:\n- mini-imagenet\n---\nIt was tested on imagenet-1k.", None),
    ],
)
def test_weights_saw_imagenet_only_if_their_files_say_so(name, content, expected, tmp_path):
    (tmp_path / name).write_text(content)
    assert hub.states_imagenet(tmp_path) is expected
