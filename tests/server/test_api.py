"""The guard and the prediction API."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ifr_jax import server
from ifr_jax.server import is_own_host

PREDICT = "/api/predict"


@pytest.fixture
def api(serve, saved):
    with serve(model=saved) as client:
        yield client


@pytest.fixture
def files(photos):
    return [(path.name, path.read_bytes()) for path in sorted(photos.iterdir())]


def test_it_answers_as_the_classifier_does(api, files, classifier, photos):
    expected, familiarity = classifier.predict_proba(photos), classifier.score_samples(photos)
    for count in (1, len(files)):
        answers = api.upload(PREDICT, *files[:count]).json()
        assert [answer["label"] for answer in answers] == classifier.predict(photos)[:count].tolist()
        np.testing.assert_allclose([own["probability"] for own in answers], expected.max(axis=1)[:count], atol=1e-4)
        np.testing.assert_allclose([own["familiarity"] for own in answers], familiarity[:count], atol=1e-2)


def test_requests_share_a_batch_and_a_full_queue_is_refused(api, files, monkeypatch):
    sizes, has_begun, may_end, predict = [], threading.Event(), threading.Event(), server._predict

    def held(model, sources):
        sizes.append(len(sources))
        has_begun.set()
        may_end.wait()
        return predict(model, sources)

    monkeypatch.setattr(server, "_predict", held)
    admitted, check = threading.Semaphore(0), server._checked
    monkeypatch.setattr(server, "_checked", lambda upload: (check(upload), admitted.release())[0])
    monkeypatch.setattr(server, "MAX_WAITING", 6)
    cut_short = ("cut.png", files[0][1][:100])
    with ThreadPoolExecutor(8) as clients:
        first = clients.submit(api.upload, PREDICT, files[0])
        has_begun.wait()
        others = [clients.submit(api.upload, PREDICT, file) for file in (cut_short, *files[4:8])]
        for _ in range(6):
            admitted.acquire()
        refusal = api.upload(PREDICT, files[0])
        may_end.set()
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
    assert first.result().status == 200 and sum(sizes) == 6 and len(sizes) < 4
    assert others[0].result().status == 400 and "cut.png" in others[0].result().json()["detail"]
    assert [own.result().json()[0]["label"] for own in others[1:]] == ["flat", "flat", "upright", "upright"]


def test_bad_uploads_are_refused_in_a_sentence(api, files):
    text = api.upload(PREDICT, files[0], ("notes.txt", b"no image"))
    assert text.status == 400 and "Cannot read image notes.txt" in text.json()["detail"]
    large = api.request("POST", PREDICT, Content_Length=str(10**9))  # It does not wait for the body.
    assert large.status == 413 and "50 MB" in large.json()["detail"]
    assert api.upload(PREDICT, *files[:1] * 257).status == 413
    assert api.request("POST", PREDICT).status == 422
    assert [api.request("POST", PREDICT, Content_Length=odd).status for odd in ("-1", "many")] == [400, 400]


def test_a_large_upload_that_states_no_length_is_refused(serve, saved, monkeypatch):
    monkeypatch.setattr(server, "MAX_BYTES", 100)
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + bytes(200)
    with serve(model=saved) as api:
        assert api.request("POST", PREDICT, iter([part]), Content_Type="multipart/form-data; boundary=b").status == 413


def test_every_route_but_health_needs_the_key(client):
    described = client.get("/openapi.json").json()["paths"]
    assert {"/api/predict", "/api/labels"} < set(described)
    routes = [(method.upper(), path) for path, methods in described.items() for method in methods]
    for method, path in [*routes, ("GET", "/"), ("GET", "/openapi.json")]:
        for header, query in [("", ""), (f"Bearer {client.key}x", ""), ("Bearer \xe9", ""), ("", "?token=%C3%A9")]:
            status = client.request(method, path + query, Authorization=header).status
            assert status == (200 if path == "/api/health" else 401), path
    page = client.get(f"/?token={client.key}", Authorization="")
    assert page.status == 200 and "default-src 'self'" in page.headers["Content-Security-Policy"]


def test_a_foreign_host_or_origin_gets_nowhere_even_with_the_key(client):
    port = client.host.partition(":")[2]
    for host in ("other.example", f"other.example:{port}", f"localhost.other.example:{port}", ""):
        assert client.get("/api/state", Host=host).status == client.get("/api/health", Host=host).status == 403
    for origin in ("http://other.example", "null", "http://127.0.0.1:1", f"http://{client.host}.other.example"):
        sent = client.request(
            "POST", "/api/classes/add", '{"name": "a"}', Origin=origin, Content_Type="application/json"
        )
        assert sent.status == 403 and "Access-Control-Allow-Origin" not in sent.headers
    assert client.get("/api/state", Host=f"localhost:{port}", Origin=f"http://localhost:{port}").json()["classes"] == []


@pytest.mark.parametrize(
    ("header", "host", "is_own"),
    [
        ("[::1]:80", "127.0.0.1", True),
        ("192.0.2.7:80", "127.0.0.1", False),
        ("192.0.2.7:80", "0.0.0.0", True),
        ("other.example", "0.0.0.0", False),
        ("Lab.example:80", "lab.example", True),
    ],
)
def test_which_hosts_are_its_own(header, host, is_own):
    assert is_own_host(header, host) == is_own


def test_without_images_nothing_can_be_changed(api, saved):
    assert api.get("/api/model").json()["classes"] == ["flat", "upright"]
    assert api.get("/api/state").status == api.post("/api/classes/add", name="a").status == 404
    assert not list(saved.glob(".ifr-l*"))
