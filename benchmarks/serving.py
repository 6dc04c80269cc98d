"""Measures `ifr serve` from outside, as a process of its own on the loopback address.

    python -m benchmarks.serving label FOLDER           from a key's press to the label, and to new guesses, in Chromium
    python -m benchmarks.serving scroll NEW_FOLDER      the same among 20,000 synthetic images, which it writes there
    python -m benchmarks.serving predict MODEL FOLDER   16 clients against the loop of `ifr predict`, and memory
    python -m benchmarks.serving kill FOLDER            whether a kill loses a label that was acknowledged

`label` takes each image's class from the first folder that it is in.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

BROWSERS = ("chromium", "chromium-browser", "google-chrome")

_QUIET_FLAGS = ("background-networking", "component-update", "gpu", "quic", "sync")
_BOUNDARY = "a8f3c1d97be2"
_CLIENTS = 16
_PATIENCE = 1800

# Presses a key, and returns the milliseconds to the frame that shows the label, and to that with the new guesses.
_PRESS = """async (key) => {
  const [start, tile] = [performance.now(), document.querySelector(".tile.current")];
  const until = async (isSo) => {
    do await new Promise(requestAnimationFrame); while (!isSo());
    return performance.now() - start;
  };
  document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  const shown = await until(() => tile.matches(".labelled"));
  return [shown, await until(() => document.querySelector("#activity.done"))];
}"""

# Scrolls as a quick wheel does, and returns each frame's milliseconds.
_SCROLL = """async (count) => {
  const [grid, times] = [document.querySelector("#grid"), []];
  grid.scrollTop = grid.scrollHeight / 2;
  for (let last = await new Promise(requestAnimationFrame); times.length < count; ) {
    grid.scrollTop += 30;
    const now = await new Promise(requestAnimationFrame);
    times.push(now - last);
    last = now;
  }
  return times;
}"""


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: http.client.HTTPMessage

    def json(self) -> Any:
        return json.loads(self.body)


class Client:
    """Calls the server at the address that it printed."""

    def __init__(self, address: str) -> None:
        self.address, self.host, self.key = address, urlsplit(address).netloc, address.rpartition("=")[2]

    def request(self, method: str, path: str, body: Any = None, **headers: str) -> Reply:
        """The headers' names have _ for -."""
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        with contextlib.closing(http.client.HTTPConnection(self.host, timeout=_PATIENCE)) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {self.key}"} | named)
            response = connection.getresponse()
            return Reply(response.status, response.read(), response.headers)

    def get(self, path: str, **headers: str) -> Reply:
        return self.request("GET", path, **headers)

    def post(self, path: str, /, **fields: Any) -> Reply:
        return self.request("POST", path, json.dumps(fields), Content_Type="application/json")

    def upload(self, path: str, *files: tuple[str, bytes]) -> Reply:
        head = '--{}\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\n'
        parts = [head.format(_BOUNDARY, name).encode() + content + b"\r\n" for name, content in files]
        body = b"".join([*parts, f"--{_BOUNDARY}--\r\n".encode()])
        return self.request("POST", path, body, Content_Type=f"multipart/form-data; boundary={_BOUNDARY}")

    def state(self, is_awaited: Callable[[dict[str, Any]], Any] | None = None) -> dict[str, Any]:
        """Returns the first state that passes a test; by default, that in which all is embedded and learned."""
        state, deadline = self.get("/api/state").json(), time.monotonic() + _PATIENCE
        while not (is_awaited or _is_settled)(state):
            assert time.monotonic() < deadline and (is_awaited or not state["errors"]), state["errors"]
            state = self.get(f"/api/state?after={state['revision']}").json()
        return state


def _is_settled(state: dict[str, Any]) -> bool:
    return not (state["waiting"] or state["stale"]) and state["learned"] == state["version"]


@contextlib.contextmanager
def server(*arguments: object) -> Iterator[tuple[Client, "subprocess.Popen[str]"]]:
    """Runs `ifr serve` with these arguments, on a free port."""
    command = [sys.executable, "-m", "ifr_jax", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            address = process.stdout.readline().strip()
            assert address, "The server did not start."
            yield Client(address), process
        finally:
            process.terminate()


@contextlib.contextmanager
def chromium() -> Iterator[Any]:
    """Yields Playwright's handle on the Chromium that is on the PATH."""
    from playwright.sync_api import sync_playwright

    executable = next(filter(None, map(shutil.which, BROWSERS)))
    flags = ["--no-first-run", *(f"--disable-{name}" for name in _QUIET_FLAGS)]
    with sync_playwright() as driver, driver.chromium.launch(executable_path=executable, args=flags) as browser:
        yield browser


def teach(client: Client, count: int) -> list[str]:
    """Labels so many random images by their first folders, and returns the classes once they are learned."""
    images = sorted((name, image) for image, name in client.state()["images"])
    classes = sorted({name.partition("/")[0] for name, _ in images})
    for name in classes:
        client.post("/api/classes/add", name=name)
    chosen = random.Random(0).sample(images, count)
    client.post("/api/labels", labels={image: name.partition("/")[0] for name, image in chosen})
    client.state(lambda state: _is_settled(state) and state["stored"])
    return classes


def _spread(milliseconds: Sequence[float]) -> str:
    return "median {:.0f} ms, nine in ten within {:.0f} ms, longest {:.0f} ms".format(
        *np.quantile(milliseconds, [0.5, 0.9, 1])
    )


def label(folder: Path, backbone: str, presses: int, scratch: Path) -> None:
    """Labels the images that the page suggests, after 100 others, with a second's pause after each."""
    with server(scratch / "model", "--images", folder, "--backbone", backbone) as (client, _), chromium() as browser:
        classes, tab, times = teach(client, 100), browser.new_page(viewport={"width": 1280, "height": 800}), []
        tab.goto(client.address)
        for _ in range(presses):
            name = tab.wait_for_selector(".tile.current:not(.labelled)").get_attribute("title")
            time.sleep(1)
            times.append(tab.evaluate(_PRESS, str(1 + classes.index(name.partition("/")[0]))))
        print(f"{len(client.state()['images']):,} images, and {presses} labels after the first 100.")
        print(f"The label shows: {_spread([shown for shown, _ in times])}.")
        print(f"New guesses show: {_spread([guessed for _, guessed in times])}.")

        for title in ("Unlabelled", "Review"):
            tab.click(f"text={title}")
            print(f"A frame of scrolling through {title}: {_spread(tab.evaluate(_SCROLL, 240))}.")
        print(f"The page holds {tab.locator('.tile').count()} tiles.")


def write_patterns(folder: Path, count: int) -> Path:
    """Writes small images of noise, in five classes of colour. Those of an earlier run stay."""
    for number in range(count):
        if not (path := folder / f"colour{number % 5}" / f"{number}.png").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            colour = np.random.default_rng(number % 5).integers(0, 128, 3)
            Image.fromarray((np.random.default_rng(number).integers(0, 128, (8, 8, 3)) + colour).astype("u1")).save(
                path
            )
    return folder


def predict(model: Path, folder: Path, count: int) -> None:
    """Sends one image to a request. Both sides are warm, and neither uses the feature cache."""
    from ifr_jax.classifier import saving
    from ifr_jax.classifier.inputs import sources
    from ifr_jax.classifier.predicting import label_stream, softmax
    from ifr_jax.runtime.compilation import cache_programs

    cache_programs()
    found = sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png"))
    paths = list(itertools.islice(itertools.cycle(random.Random(0).sample(found, len(found))), count))
    fitted, warming, megabytes = saving.load(model).model, paths[:_CLIENTS], []

    def in_bulk(images: list[Path]) -> np.ndarray:
        replies: Any = label_stream(fitted, sources(images))
        return softmax(np.array([answer.logits for _, answer in replies]))

    in_bulk(warming)
    start = time.perf_counter()
    expected = in_bulk(paths)
    bulk_rate = count / (time.perf_counter() - start)

    with server(model) as (client, process), ThreadPoolExecutor(_CLIENTS) as clients:

        def ask(path: Path) -> dict[str, Any]:
            return client.upload("/api/predict", (path.name, path.read_bytes())).json()[0]

        ask(paths[0])
        list(clients.map(ask, warming))
        start, answers = time.perf_counter(), []
        for answer in clients.map(ask, paths):
            answers.append(answer)
            if len(answers) % (count // 5) == 0:
                megabytes.append(int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) // 1024)
        rate = count / (time.perf_counter() - start)

    same = np.sum(np.array(fitted.labels)[expected.argmax(axis=1)] == [answer["label"] for answer in answers])
    gap = np.abs(expected.max(axis=1) - [answer["probability"] for answer in answers]).max()
    print(f"In bulk {bulk_rate:.1f} images a second; {_CLIENTS} clients {rate:.1f}, which is {rate / bulk_rate:.0%}.")
    print(f"{same:,} of {count:,} labels are the same, and probabilities differ by at most {gap:.1e}.")
    print(f"Resident megabytes after each fifth of the requests: {megabytes}.")


def kill(model: Path, folder: Path, backbone: object, tries: int) -> collections.Counter[str]:
    """Labels until SIGKILL comes, and starts again. A pause first lets a save begin, which the kill may cut short."""
    rng, acknowledged, counts = random.Random(0), dict[str, str](), collections.Counter[str]()

    def label_one() -> None:
        image, name = rng.choice(state["images"])[0], rng.choice("abc")
        acknowledged.pop(image, None)  # Until the answer comes, either label may stand.
        assert client.post("/api/labels", labels={image: name}).status == 200
        acknowledged[image] = name
        counts["acknowledged"] += 1

    for is_last in [False] * tries + [True]:
        with server(model, "--images", folder, "--backbone", backbone) as (client, process):
            state, pointer = client.state(lambda state: not state["waiting"]), model / "CURRENT.ifr"
            counts["lost"] += sum(state["marks"].get(image) != [name, "label"] for image, name in acknowledged.items())
            if is_last:
                break
            before, leftovers = pointer.exists() and pointer.read_bytes(), set(model.glob(".ifr-saving-*"))
            for name in "abc":
                client.post("/api/classes/add", name=name)
            for _ in range(10):
                label_one()
            client.state()
            time.sleep(rng.uniform(1, 6))
            threading.Timer(rng.uniform(0.1, 3), process.kill).start()
            with contextlib.suppress(OSError, http.client.HTTPException):
                while True:
                    label_one()
                    time.sleep(0.02)
            process.wait()
            is_saving = set(model.glob(".ifr-saving-*")) - leftovers
            has_saved = pointer.exists() and pointer.read_bytes() != before
            counts[f"kills {'in' if is_saving else 'after' if has_saved else 'before'} a save"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("label", "scroll", "predict", "kill"))
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--backbone", default="accurate")
    parser.add_argument("--count", type=int, help="of labels (20), requests (400) or kills (20)")
    flags = parser.parse_args()
    *_, folder = flags.paths
    with tempfile.TemporaryDirectory() as scratch:
        if flags.what == "predict":
            predict(flags.paths[0], folder, flags.count or 400)
        elif flags.what == "kill":
            counts = kill(Path(scratch, "model"), folder, flags.backbone, flags.count or 20)
            print(", ".join(f"{count:,} {what}" for what, count in counts.items()))
        else:
            images = write_patterns(folder, 20_000) if flags.what == "scroll" else folder
            label(images, flags.backbone, flags.count or 20, Path(scratch))


if __name__ == "__main__":
    main()
