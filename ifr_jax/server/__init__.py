"""`ifr serve`: a prediction API, and a page on which to label images.

The package has the guard, the API and the server. Its module `journal` keeps a person's labels, `learner` fits to them,
and `routes` answers the page, whose files are in `page/`.

| Request | Answer |
|---|---|
| `POST /api/predict` | For each part named `file`: its `label`, `probability`, `familiarity` and any `anomaly` |
| `GET /api/health` | `{"status": "ok"}`. It needs no key, and nor do the page's scripts and styles |
| `GET /api/model` | Its `classes`, their `sizes`, and its `backbone`, `method` and `estimate` |
| `GET /openapi.json` | The OpenAPI description |

A refusal is JSON with a sentence under `detail`. Its status is 400 for a file that is no image, 401 for a wrong key,
403 for a foreign `Host` or `Origin`, 409 while there is no classifier, 413 for more than 50 MB or 256 images, and 503
while 256 other images are waiting.
"""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response, UploadFile
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import ifr_jax
from ifr_jax.classifier.predicting import Answer, Model, label_batch, softmax
from ifr_jax.classifier.saving import Saved
from ifr_jax.data.images import check_header
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import Source
from ifr_jax.runtime.devices import num_threads
from ifr_jax.server import routes
from ifr_jax.server.learner import Learner
from ifr_jax.storage.files import cause
from ifr_jax.text import spelled_out

MAX_BYTES, MAX_WAITING = 50 * 10**6, 256

_PAGE = Path(__file__).parent / "page"
_GATHER_SECONDS = 0.01  # How long a batch that is not full waits for its next image.
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Refuses a request before its body is read, unless it has the key and comes from no other site.

    The key is no cookie, which a browser would send to every other port of the machine too.
    """

    def __init__(self, app: ASGIApp, key: str, host: str) -> None:
        self._app, self._key, self._host = app, key.encode(), host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update({name: value for name, value in _HEADERS.items() if name not in headers})
            await send(message)

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host, path = request.headers.get("host", ""), request.scope["path"]
        if not is_own_host(host, self._host):
            return _refuse(403, "That Host is not this server's; use its address, or start it with --host NAME.")
        if request.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return _refuse(403, "A page from another site may not call this server; call it from a program.")
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        key = key if scheme.lower() == "bearer" else request.query_params.get("token", "")
        is_open = path == "/api/health" or path.startswith("/page/")
        if not (is_open or secrets.compare_digest(key.encode(), self._key)):
            if path == "/":  # The page says it more kindly.
                return HTMLResponse((_PAGE / "index.html").read_bytes(), 401)
            return _refuse(
                401, "The key is missing or wrong; send `Authorization: Bearer KEY`, as `ifr serve` printed."
            )
        if int(request.headers.get("content-length", 0)) > MAX_BYTES:
            return _refuse(413, f"That is more than {MAX_BYTES // 10**6} MB; send fewer or smaller images at a time.")
        return None


def is_own_host(header: str, host: str) -> bool:
    """Tells whether a `Host` header means a server that listens on `host`, and not a name that a stranger controls."""
    name = (header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]).lower()
    is_local = host in ("localhost", "::1") or host.startswith("127.")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback or not is_local
    return name in ("localhost", host.lower()) or (not is_local and name == socket.gethostname().lower())


def _refuse(status: int, detail: str) -> Response:
    return JSONResponse({"detail": spelled_out(detail)}, status)


class Prediction(pydantic.BaseModel):
    """One image's likeliest label and its calibrated probability.

    `familiarity` is the share of known images that seem stranger, or null if the classifier cannot tell. With a
    normal class there is also `anomaly`, which is above 1 for a defect.
    """

    label: Any
    probability: float
    familiarity: float | None
    anomaly: float | None = None


class Batcher:
    """Puts the images of requests that arrive together into one batch.

    A batch that is not full goes on gathering while another runs, since its padding would cost as much as images do.
    """

    def __init__(self, model: Callable[[], Model], batch_size: int) -> None:
        self._model, self._batch_size, self._num_waiting = model, batch_size, 0
        self._queue: asyncio.Queue[tuple[Source, asyncio.Future[Prediction | Exception]]] = asyncio.Queue()

    async def predict(self, uploads: list[UploadFile]) -> list[Prediction]:
        self._model()
        if len(uploads) > MAX_WAITING:
            raise HTTPException(413, f"That is more than {MAX_WAITING} images; send fewer at a time.")
        if self._num_waiting + len(uploads) > MAX_WAITING:
            raise HTTPException(503, "Too many images are waiting; try again shortly.", {"Retry-After": "1"})
        self._num_waiting += len(uploads)
        try:
            sources = await asyncio.to_thread(list, map(_checked, uploads))
            futures = [asyncio.get_running_loop().create_future() for _ in sources]
            for waiting in zip(sources, futures, strict=True):
                self._queue.put_nowait(waiting)
            answers = await asyncio.gather(*futures)
        finally:
            self._num_waiting -= len(uploads)
        if errors := [answer for answer in answers if isinstance(answer, Exception)]:
            raise errors[0]
        return answers

    async def run(self) -> None:
        running: set[asyncio.Task[None]] = set()
        while True:
            batch = [await self._queue.get()]
            while len(batch) < self._batch_size:
                try:
                    async with asyncio.timeout(_GATHER_SECONDS):
                        batch.append(await self._queue.get())
                except TimeoutError:
                    if not running:
                        break
            if len(running) >= num_threads():
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            running.add(task := asyncio.create_task(self._answer(batch)))
            task.add_done_callback(running.discard)

    async def _answer(self, batch: list[tuple[Source, asyncio.Future[Prediction | Exception]]]) -> None:
        try:
            answers = await asyncio.to_thread(_predict, self._model(), [source for source, _ in batch])
        except Exception as error:  # Each request raises it as its own.
            answers = [error] * len(batch)
        for (_, future), answer in zip(batch, answers, strict=True):
            if not future.cancelled():
                future.set_result(answer)


def _checked(upload: UploadFile) -> Source:
    """Refuses what is no image before it waits in the queue. A large upload stays on the disk meanwhile."""
    check_header(upload.file.read(), name := upload.filename or "without a name")
    upload.file.seek(0)
    return Source(name, upload.file.read)


def _predict(model: Model, sources: list[Source]) -> list[Prediction | Exception]:
    def prediction(answer: Answer) -> Prediction:
        chances = softmax(answer.logits)
        label = model.labels[chances.argmax()]
        anomaly = {} if answer.anomaly is None else {"anomaly": answer.anomaly}
        return Prediction(label=label, probability=chances.max(), familiarity=answer.familiarity, **anomaly)

    replies = label_batch(model, sources, with_pooled=True)
    return [answer if isinstance(answer, InputError) else prediction(answer) for _, answer in replies]


def make_app(served: Saved | Learner, key: str, host: str) -> FastAPI:
    """Returns the API of a classifier; or that of a learner's latest one, with the routes for labelling."""

    def current() -> Saved:
        if (saved := served.lesson.saved if isinstance(served, Learner) else served) is None:
            raise HTTPException(409, "There is no classifier yet; label images of two classes.")
        return saved

    @contextlib.asynccontextmanager
    async def batching(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(batcher.run())
        yield
        task.cancel()

    embedder = served.embedder if isinstance(served, Learner) else served.model.embedder
    embedder.is_interactive = True
    batcher = Batcher(lambda: current().model, embedder.batch_size)
    # FastAPI's pages of documentation would load their scripts from the internet.
    app = FastAPI(title="ifr serve", version=ifr_jax.__version__, docs_url=None, redoc_url=None, lifespan=batching)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BYTES)  # For a body that states no length.
    app.add_middleware(Guard, key=key, host=host)
    app.add_exception_handler(InputError, lambda _, error: _refuse(400, str(error)))
    app.mount("/page", StaticFiles(directory=_PAGE))
    keyed = [Depends(HTTPBearer(auto_error=False))]  # Only for the description, since the guard has checked the key.

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse((_PAGE / "index.html").read_bytes())

    @app.get("/api/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/api/model", dependencies=keyed)
    def model() -> dict[str, Any]:
        """Describes the classifier."""
        return routes.summary(current())

    @app.post("/api/predict", dependencies=keyed, response_model_exclude_unset=True)
    async def predict(file: list[UploadFile]) -> list[Prediction]:
        """Labels one image for each part named `file`, in order."""
        return await batcher.predict(file)

    if isinstance(served, Learner):
        app.state.learner, app.state.is_closing = served, False
        app.include_router(routes.router, dependencies=keyed)
    return app


def listen(host: str, port: int) -> socket.socket:
    """Takes a port. Port 0 is any free one."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port} ({cause(error)}); try --port 0.") from error


@contextlib.contextmanager
def serving(served: Saved | Learner, listener: socket.socket, key: str, host: str) -> Iterator[str]:
    """Answers requests on another thread, and yields the page's address."""
    options: dict[str, Any] = {"log_config": None, "access_log": False, "ws": "none", "proxy_headers": False}
    app = make_app(served, key, host)
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=1, **options))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        yield f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}/?token={key}"
    finally:
        server.should_exit = app.state.is_closing = True
        thread.join()
