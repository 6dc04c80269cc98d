"""The `ifr` command: its exit statuses, Ctrl-C, and the flags of every subcommand.

The flags are here, and not beside their commands, because those modules import JAX and `--help` must not wait for it.
"""

import argparse
import atexit
import contextlib
import gc
import io
import os
import pkgutil
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import ifr_jax
from ifr_jax.classifier import Settings
from ifr_jax.cli.messages import heartbeat, say, showing_messages
from ifr_jax.errors import InputError
from ifr_jax.runtime.progress import activity

GRACE_SECONDS = 3.0
"""How long a command may take to tidy up after Ctrl-C. What it stores is safe from a kill at any moment."""

_REPEAT_SECONDS = 0.05
_INTERRUPTED = 130
_BACKBONES = "fast, accurate, best, a Hub id or a path"
_PROTOCOLS = (
    "Protocols: standard, 5shot and 1shot (Meta-Dataset's), 5way5shot and the like, allway5shot and the like, "
    "and FILE.csv. Queries: balanced, dirichlet, half, few."
)
_REGISTRATION = re.compile(r'^@register\("(\w+)"\)$', re.MULTILINE)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `ifr` command and returns its exit status. Without `argv`, it takes the process for its own."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A folder's name may not suit the terminal.
    os.environ.setdefault("EPATH_USE_TF", "0")  # Or a path in a bucket would import TensorFlow, if it is there.
    owns_process = argv is None
    try:
        arguments, rest = parser().parse_known_args(argv)
        if rest and "flags" not in arguments:
            raise InputError(f"unrecognized arguments: {' '.join(rest)}; see `ifr {arguments.command} --help`.")
        arguments.flags = rest
        with _interruptible(owns_process), heartbeat(f"running {arguments.command}"), showing_messages():
            status = _import_command(arguments, owns_process)(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        say("interrupted")
        with contextlib.suppress(OSError):
            sys.stdout.flush()  # The process may end without Python's own flush.
        return _INTERRUPTED
    return status or 0


def _import_command(arguments: argparse.Namespace, owns_process: bool) -> Callable[[argparse.Namespace], int | None]:
    """Imports the user's own files, and returns the function that carries out the command."""
    with activity("importing libraries"), contextlib.ExitStack() as stack:
        if owns_process:  # Modules last for good, so the garbage collector need never go through them.
            gc.disable()
            stack.callback(gc.enable)
            stack.callback(gc.freeze)
        for path in arguments.imports:
            from ifr_jax.cli.config import import_file

            import_file(path)
        return pkgutil.resolve_name(f"ifr_jax.cli.{arguments.run}")


@contextlib.contextmanager
def _interruptible(owns_process: bool) -> Iterator[None]:
    """Makes Ctrl-C end the block promptly, with `KeyboardInterrupt`.

    Python raises that only once, in whatever code runs next. A finaliser or a library's `except` may drop it, and a
    long call into XLA puts it off. So a thread repeats the signal, and ends the process after `GRACE_SECONDS`.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # As in a background job.
        yield
        return
    is_pressed = is_over = False

    def on_signal(*_: Any) -> None:
        if not (is_over or _is_tidying_up()):
            raise KeyboardInterrupt

    def on_dropped(dropped: Any) -> None:
        if dropped.exc_type is not KeyboardInterrupt:  # It will be raised again, so needs no traceback.
            usual_hook(dropped)

    def end_if_pressed() -> None:
        if not is_pressed:
            return
        with contextlib.suppress(OSError):
            if not is_over:  # Otherwise `main` has said so.
                say("interrupted")
        os._exit(_INTERRUPTED)

    def watch() -> None:
        nonlocal is_pressed
        is_pressed = bytes([signal.SIGINT]) in iter(lambda: signals.recv(1), b"")
        if is_pressed and owns_process:
            threading.Timer(GRACE_SECONDS, end_if_pressed).start()  # A daemon, like this thread.
        while is_pressed and not is_over:
            time.sleep(_REPEAT_SECONDS)
            signal.raise_signal(signal.SIGINT)

    if owns_process:  # Python would crash as it shut down, if another thread were still compiling.
        atexit.register(end_if_pressed)
    signals, wakeup = socket.socketpair()  # Python writes each signal's number to it, even from inside a library.
    wakeup.setblocking(False)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    usual_wakeup = signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    usual_hook, sys.unraisablehook = sys.unraisablehook, on_dropped
    signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    finally:
        is_over = True  # Before any call, since signals are handled there.
        signal.set_wakeup_fd(usual_wakeup)
        wakeup.close()
        watcher.join()
        signals.close()
        sys.unraisablehook = usual_hook
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_pressed:
            raise KeyboardInterrupt


def _is_tidying_up() -> bool:
    """Tells whether this thread is in an `except`, `finally` or `__exit__` that an interrupt has led to."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    """Returns the parser. Each command sets `run` to the `module:function` of this package that carries it out."""
    methods = f"Methods: {', '.join(_method_names())}."
    top = _Parser(prog="ifr", description="Few-shot image classification in JAX.", epilog=f"{methods} {_PROTOCOLS}")
    top.add_argument("--version", action="version", version=f"ifr_jax {ifr_jax.__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, run: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", **options)
        added.set_defaults(run=run)
        own_code = "a file that registers your own method or backbone; may be repeated"
        added.add_argument(
            "--import", dest="imports", action="append", default=[], type=_local, metavar="FILE.py", help=own_code
        )
        return added

    unreadable = "Status 1 means that some images were unreadable."
    _suggest(command("suggest", "fit:suggest", "pick the images that are most worth labelling", epilog=unreadable))
    _fit(command("fit", "fit:fit", "make a classifier from a few labelled images", epilog=methods))
    _score(command("score", "fit:score", "check a classifier on other labelled images"))
    _predict(command("predict", "predict:predict", "label images, as CSV", epilog=unreadable))
    key = "It prints its address with a new key, or with $IFR_JAX_KEY."
    _serve(command("serve", "serve:serve", "label images in a browser, and answer programs over HTTP", epilog=key))
    _add(command("add", "fit:fit", "add images or classes to a classifier, without its old images"))
    _info(command("info", "fit:info", "say what a classifier holds"))
    _edit(command("edit", "fit:edit", "rename, merge or remove classes, or remove images, without the old images"))
    _export(command("export", "fit:export", "write a classifier as one ONNX file"))
    _explain(command("explain", "predict:explain", "draw where the evidence for a label lies in an image"))
    embed = "write each image's features to a file, for `evaluate` or other programs"
    _embed(command("embed", "evaluate:embed", embed))
    keys = (
        f"{methods} {_PROTOCOLS} "
        "Keys: datasets and methods (comma-separated), data_dir, backbone, weights_dir, image_size, "
        "preprocessing.FIELD, pooling, protocol, queries, names, split, num_episodes, seed, num_seeds, steps, "
        "trained_on, runs, keep_predictions, grid.METHOD.FIELD, validation, precision, batch_size, cache_dir, "
        "and METHOD.FIELD. For example: "
        "--config.datasets=photos --config.protocol=5way5shot --config.ifr.learning_rate=1"
    )
    evaluate = command("evaluate", "evaluate:evaluate", "compare methods on the same episodes", epilog=keys)
    _configured(evaluate, "demo or table1")
    train = command("train", "train:train", "train a backbone, or meta-train a method")
    _configured(train, "train_supervised_small")
    train.set_defaults(config="train")
    report = "print results as Markdown, and write them as HTML, LaTeX, CSV and plots"
    _report(command("report", "evaluate:report", report))
    convert = "save a backbone as a folder that loads offline and without PyTorch"
    _convert(command("convert", "evaluate:convert_weights", convert))
    _tokens(command("tokens", "predict:tokens", "draw the weights that FewTURE gives to the parts of some images"))
    return top


def _method_names() -> list[str]:
    """Reads the built-in methods' names from their files, since importing those would wait for JAX."""
    files = (Path(ifr_jax.__file__).parent / "methods").glob("*.py")
    return sorted(name for file in files for name in _REGISTRATION.findall(file.read_text(encoding="utf-8")))


def _fit(fit: argparse.ArgumentParser) -> None:
    _labelled_sources(fit)
    fit.add_argument("--output", type=_local, required=True, metavar="MODEL", help="a new folder, or an old classifier")
    fit.add_argument(
        "--method", default="pyramid", metavar="NAME", help="a name, or a folder of `ifr train` (%(default)s)"
    )
    fit.add_argument("--backbone", default="accurate", metavar="NAME", help=f"{_BACKBONES}; accurate by default")
    _image_size(fit)
    _pooling(fit)
    fit.add_argument("--names", action="store_true", help="let the labels' words count too; needs --backbone best")
    fit.add_argument("--seed", type=int, default=0, metavar="N", help="decides folds and augmented views (0)")
    _defects(fit, Settings._field_defaults["false_alarms"])
    _group_by(fit)
    _fitting_options(fit)
    _page(fit)
    _source_options(fit, "SOURCE")


def _add(add: argparse.ArgumentParser) -> None:
    _model(add)
    _labelled_sources(add)
    _changed_output(add)
    _defects(add, None)
    _group_by(add)
    _fitting_options(add)
    _page(add)
    _source_options(add, "SOURCE")


def _serve(serve: argparse.ArgumentParser) -> None:
    model = "a classifier, or with --images a new folder (%(default)s)"
    serve.add_argument("model", nargs="?", default="model", type=_local, metavar="MODEL", help=model)
    serve.add_argument("--images", type=_local, metavar="FOLDER", help="to label, at any depth; else it only predicts")
    serve.add_argument("--backbone", metavar="NAME", help=f"of a new classifier: {_BACKBONES}; accurate by default")
    serve.add_argument("--host", default="127.0.0.1", type=_not_empty, help="the address to listen on (%(default)s)")
    serve.add_argument("--port", type=int, metavar="N", help="0 for any free one; by default 8750, if that is free")


def _info(info: argparse.ArgumentParser) -> None:
    _model(info)
    info.add_argument("--json", action="store_true", help="print JSON, for a program")


def _edit(edit: argparse.ArgumentParser) -> None:
    _model(edit)
    rename = "onto another class, this merges the two; may be repeated"
    edit.add_argument("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help=rename)
    edit.add_argument("--remove-class", action="append", default=[], metavar="NAME", help="may be repeated")
    images = "images or folders, or the paths that they had"
    edit.add_argument("--remove", nargs="+", action="extend", default=[], type=_not_empty, metavar="PATH", help=images)
    _changed_output(edit)
    _fitting_options(edit)


def _group_by(command: argparse.ArgumentParser) -> None:
    meaning = "what tells each image's sitting, whose images are held out together; by default, their looks"
    command.add_argument("--group-by", type=_not_empty, metavar="folder|COLUMN|REGEX", help=meaning)


def _defects(command: argparse.ArgumentParser, share: float | None) -> None:
    command.add_argument("--normal", metavar="CLASS", help="the class without defects; an only class is taken as such")
    flagged = f"the share of good images that may be flagged ({share or 'as before'})"
    command.add_argument("--false-alarms", type=_share, default=share, metavar="SHARE", help=flagged)


def _changed_output(command: argparse.ArgumentParser) -> None:
    command.add_argument("--output", type=_local, metavar="MODEL", help="where the result goes; by default, MODEL")


def _fitting_options(command: argparse.ArgumentParser) -> None:
    pool = "more images, from which pyramid learns too"
    command.add_argument("--unlabelled", type=_not_empty, metavar="FOLDER", help=pool)
    either = command.add_mutually_exclusive_group()
    either.add_argument("--keep-images", action="store_true", help="save a thumbnail and the name of each image too")
    either.add_argument("--private", action="store_true", help="drop any that were kept, and put none on the page")
    lost = "replace a classifier that has other classes, or a page that ifr did not write"
    command.add_argument("--overwrite", action="store_true", help=lost)


def _score(score: argparse.ArgumentParser) -> None:
    _model(score)
    _labelled_sources(score)
    masks = "masks of the defects, as CLASS/NAME.png or NAME_mask.png; MVTec's ground_truth is found without this"
    score.add_argument("--masks", type=_not_empty, metavar="FOLDER", help=masks)
    _page(score)
    score.add_argument("--private", action="store_true", help="put no image and no file name on the page")
    _overwrite(score)
    _source_options(score, "SOURCE")


def _suggest(suggest: argparse.ArgumentParser) -> None:
    suggest.add_argument("folder", type=_not_empty, metavar="FOLDER", help="of images, at any depth")
    suggest.add_argument("--count", type=int, required=True, metavar="N", help="how many to pick")
    either = suggest.add_mutually_exclusive_group()
    either.add_argument("--model", type=_local, metavar="MODEL", help="pick what this classifier's images leave out")
    either.add_argument("--backbone", default="accurate", metavar="NAME", help=f"{_BACKBONES}; accurate by default")
    suggest.add_argument("--copy-to", type=_local, metavar="DIR", help="copy them there, to be sorted by hand")


def _export(export: argparse.ArgumentParser) -> None:
    _model(export)
    export.add_argument("--output", type=_local, required=True, metavar="FILE.onnx", help="new, or an earlier export")
    export.add_argument("--int8", action="store_true", help="round the weights to bytes: smaller, and less exact")
    _overwrite(export)


def _embed(embed: argparse.ArgumentParser) -> None:
    embed.add_argument("source", type=_not_empty, metavar="SOURCE", help="a dataset, or a folder of images")
    embed.add_argument("--output", type=_local, required=True, metavar="FILE.npz", help="new, or from `ifr embed`")
    _overwrite(embed)
    embed.add_argument("--backbone", metavar="NAME", help="a name, Hub id or path; by default, that of `evaluate`")
    _image_size(embed)
    _pooling(embed)
    fields = "mean, std, interpolation, crop_fraction or keep_aspect_ratio, as in mean=0.5,0.5,0.5; may be repeated"
    embed.add_argument("--preprocessing", action="append", default=[], metavar="FIELD=VALUE", help=fields)
    embed.add_argument("--split", choices=("test", "valid", "train"), help="of a source that has splits (test)")
    embed.add_argument("--no-labels", action="store_true", help="read every image of a folder, at any depth")
    _source_options(embed, "SOURCE")


def _predict(predict: argparse.ArgumentParser) -> None:
    _model(predict)
    paths = "an image, or a folder of any depth; or - to answer each line of standard input as it comes"
    predict.add_argument("paths", nargs="+", type=_not_empty, metavar="PATH", help=paths)
    reject = "give no label to unfamiliar images, at the cost of about this share of known ones, such as 0.05"
    predict.add_argument("--reject", type=_share, metavar="SHARE", help=reject)
    predict.add_argument("--sort-into", type=_local, metavar="DIR", help="copy each image to DIR/LABEL/")
    predict.add_argument("--heatmaps", type=_local, metavar="DIR", help="draw where each image's defects may be")
    predict.add_argument("--top-k", type=int, default=1, metavar="K", help="how many labels to give each image (1)")
    predict.add_argument("--format", choices=("csv", "jsonl"), default="csv", help="CSV (default) or JSON Lines")
    predict.add_argument("--bom", action="store_true", help="start the CSV with the mark by which Excel knows UTF-8")
    predict.add_argument("--overwrite", action="store_true", help="replace heat maps that ifr did not write")


def _explain(explain: argparse.ArgumentParser) -> None:
    _model(explain)
    explain.add_argument("image", type=_not_empty, metavar="IMAGE")
    _picture_output(explain)
    explain.add_argument("--label", metavar="NAME", help="by default, the predicted one")
    explain.add_argument("--compare", nargs="+", default=[], type=_local, metavar="MODEL", help="a row for each")


def _configured(command: argparse.ArgumentParser, examples: str) -> None:
    command.usage = "%(prog)s --config=NAME_OR_FILE [--config.KEY=VALUE ...] --workdir=DIR"
    command.set_defaults(flags=[])
    shipped = f"a Python file, or a shipped config such as {examples}"
    command.add_argument("--config", default="default", metavar="NAME_OR_FILE", help=shipped)
    workdir = "where results go, and a run resumes from"
    command.add_argument("--workdir", type=_not_empty, required=True, metavar="DIR", help=workdir)
    _overwrite(command)
    several = command.add_argument_group("several hosts", "Run the same command on each, with a shared workdir.")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--num-processes", type=int, metavar="N")
    several.add_argument("--process-id", type=int, metavar="I", help="from 0 to N - 1")
    several.add_argument("--detect-cluster", action="store_true", help="ask SLURM, Open MPI or the TPU pod instead")


def _report(report: argparse.ArgumentParser) -> None:
    report.add_argument("folders", nargs="+", type=_not_empty, metavar="DIR", help="a workdir, finished or not")
    report.add_argument("--output", type=_not_empty, metavar="DIR", help="by default, report/ inside the first DIR")
    report.add_argument("--baseline", metavar="NAME", help="the method to compare with; by default url, or the first")
    _overwrite(report)


def _convert(convert: argparse.ArgumentParser) -> None:
    convert.add_argument("checkpoint", metavar="CHECKPOINT", help=_BACKBONES)
    convert.add_argument("--output", type=_local, required=True, metavar="DIR", help="a new folder")
    _image_size(convert)


def _tokens(tokens: argparse.ArgumentParser) -> None:
    tokens.add_argument("folder", metavar="FOLDER", help="with a subfolder of images for each class")
    _picture_output(tokens)
    tokens.add_argument("--backbone", metavar="NAME", help=f"{_BACKBONES}; fast by default")
    _image_size(tokens)
    tokens.add_argument("--ways", type=int, default=5, metavar="N", help="the most classes (%(default)s)")
    tokens.add_argument("--shots", type=int, default=3, metavar="N", help="the most images of each (%(default)s)")
    tokens.add_argument("--seed", type=int, default=0, metavar="N", help="decides which they are (%(default)s)")


def _model(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", type=_local, metavar="MODEL", help="what `ifr fit` wrote")


def _labelled_sources(command: argparse.ArgumentParser) -> None:
    labelled = "a folder with a subfolder for each class, or a CSV of paths and labels"
    command.add_argument("sources", nargs="+", type=_not_empty, metavar="SOURCE", help=labelled)


def _page(command: argparse.ArgumentParser) -> None:
    command.add_argument("--report", type=_local, metavar="FILE.html", help="write a page that shows the mistakes")


def _image_size(command: argparse.ArgumentParser) -> None:
    command.add_argument("--image-size", type=int, metavar="PIXELS", help="replaces the backbone's own")


def _pooling(command: argparse.ArgumentParser) -> None:
    pooling = "what a method that pools reads: the backbone's own embedding (default), or the mean of its maps"
    command.add_argument("--pooling", choices=("embedding", "mean"), help=pooling)


def _source_options(command: argparse.ArgumentParser, source: str) -> None:
    reading = command.add_argument_group(f"where {source} can be read in several ways")
    reading.add_argument("--class-depth", type=_not_empty, metavar="N", help="the classes' level of folders, or `last`")
    reading.add_argument("--spelling", choices=("exact", "loose"), help="whether Box, box and NA are three classes")
    reading.add_argument("--path-column", type=_not_empty, metavar="NAME", help="the heading of a list's images")
    reading.add_argument("--label-column", type=_not_empty, metavar="NAME", help="the heading of its labels")
    reading.add_argument("--encoding", type=_not_empty, metavar="NAME", help="its encoding, such as shift_jis")


def _picture_output(command: argparse.ArgumentParser) -> None:
    command.add_argument("--output", type=_picture, required=True, metavar="FILE.png", help="or .jpg, .pdf or .svg")
    _overwrite(command)


def _overwrite(command: argparse.ArgumentParser) -> None:
    command.add_argument("--overwrite", action="store_true", help="replace files that ifr did not write")


def _not_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a share from 0 to below 1, such as 0.05")


def _local(text: str) -> Path:
    from ifr_jax.storage.files import local_path

    try:
        return local_path(_not_empty(text))
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def _picture(text: str) -> Path:
    path = _local(text)
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .jpg, .pdf or .svg")
    return path
