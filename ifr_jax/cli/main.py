"""Flags and exit statuses. Heavy imports wait until a command needs them, so that `--help` is quick."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import ifr_jax
from ifr_jax.core.errors import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `ifr` command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A folder's name may not suit the terminal.
    log = logging.getLogger(ifr_jax.__name__)
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("EPATH_USE_TF", "0")  # Or a path in a bucket would import TensorFlow, if it is there.
    try:
        parser = _parser()
        arguments, rest = parser.parse_known_args(argv)
        if arguments.command == "evaluate":
            _evaluate(arguments, rest)
        elif rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        elif arguments.command == "report":
            _report(arguments.folders, arguments.output, arguments.baseline)
        elif arguments.command == "tokens":
            _tokens(arguments)
        else:
            _convert(arguments.checkpoint, arguments.output, arguments.image_size)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print("ifr: error:", str(error).replace("\n", r"\n"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("ifr: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ifr", description="Few-shot image classification in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"ifr_jax {ifr_jax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    evaluate = commands.add_parser(
        "evaluate",
        help="compare methods on episodes of labelled images",
        usage="%(prog)s --config=NAME_OR_FILE [--config.KEY=VALUE ...] --workdir=DIR",
        description="Compare methods on the same episodes, and print their accuracies.",
        epilog="Keys: datasets and methods (comma-separated), data_dir, backbone, weights_dir, image_size, "
        "preprocessing.FIELD, protocol, split, num_episodes, seed, num_seeds, steps, trained_on, runs, "
        "batch_size, cache_dir, and METHOD.FIELD. For example: "
        "--config.datasets=photos --config.protocol=5way5shot --config.ifr.learning_rate=1",
        allow_abbrev=False,
    )
    evaluate.add_argument(
        "--config",
        default="default",
        metavar="NAME_OR_FILE",
        help="a shipped config, such as default, demo or table1, or a Python file",
    )
    evaluate.add_argument(
        "--workdir", type=_not_empty, required=True, metavar="DIR", help="where results go, and a run resumes from"
    )
    several = evaluate.add_argument_group("several hosts", "Run the same command on each, with a shared workdir.")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--num-processes", type=int, metavar="N")
    several.add_argument("--process-id", type=int, metavar="I", help="from 0 to N - 1")
    several.add_argument("--detect-cluster", action="store_true", help="ask SLURM, Open MPI or the TPU pod instead")

    report = commands.add_parser(
        "report",
        help="turn results into tables, plots and a page",
        description="Print the results as Markdown, and write them as HTML, LaTeX, CSV and plots.",
        allow_abbrev=False,
    )
    report.add_argument("folders", nargs="+", type=_not_empty, metavar="DIR", help="a workdir, finished or not")
    report.add_argument("--output", type=_not_empty, metavar="DIR", help="by default, report/ inside the first DIR")
    report.add_argument("--baseline", metavar="NAME", help="the method to compare with; by default url, or the first")

    convert = commands.add_parser(
        "convert",
        help="save weights and their preprocessing as an Orbax folder",
        description="Save a backbone as a folder that loads offline and without PyTorch.",
        allow_abbrev=False,
    )
    convert.add_argument("checkpoint", metavar="CHECKPOINT", help="a PyTorch checkpoint, safetensors file or Hub id")
    convert.add_argument("--output", type=_folder, required=True, metavar="DIR", help="a new folder")
    convert.add_argument("--image-size", type=int, metavar="PIXELS", help="replaces the backbone's own")

    tokens = commands.add_parser(
        "tokens",
        help="draw the weights that FewTURE gives to the parts of some images",
        description="Fit FewTURE to a few random images of a few classes, and lay its token weights over them.",
        allow_abbrev=False,
    )
    tokens.add_argument("folder", metavar="FOLDER", help="with a subfolder of images for each class")
    tokens.add_argument("--output", type=_picture, required=True, metavar="FILE.png", help="or .jpg, .pdf or .svg")
    tokens.add_argument("--backbone", metavar="NAME", help="a Hub id or a path, such as facebook/dinov2-small")
    tokens.add_argument("--image-size", type=int, metavar="PIXELS", help="replaces the backbone's own")
    tokens.add_argument("--ways", type=int, default=5, metavar="N", help="the most classes (%(default)s)")
    tokens.add_argument("--shots", type=int, default=3, metavar="N", help="the most images of each (%(default)s)")
    tokens.add_argument("--seed", type=int, default=0, metavar="N", help="decides which they are (%(default)s)")
    return parser


def _not_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def _folder(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is in a bucket; write to a local path, then copy it there")
    return Path(os.path.expanduser(_not_empty(text)))


def _picture(text: str) -> Path:
    path = _folder(text)
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .jpg, .pdf or .svg")
    return path


def _tokens(arguments: argparse.Namespace) -> None:
    from ifr_jax.backbones.loading import DEFAULT_BACKBONE

    name = DEFAULT_BACKBONE if arguments.backbone is None else arguments.backbone
    backbone = ifr_jax.load_backbone(name, image_size=arguments.image_size)
    figure = ifr_jax.draw_token_weights(
        arguments.folder, backbone=backbone, ways=arguments.ways, shots=arguments.shots, seed=arguments.seed
    )
    try:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(arguments.output)
    except OSError as error:
        raise InputError(f"Cannot write {arguments.output} ({error.strerror}); choose another --output.") from error
    print(f"Wrote {arguments.output}.")


def _evaluate(arguments: argparse.Namespace, flags: Sequence[str]) -> None:
    from ifr_jax.cli.evaluating import run_config
    from ifr_jax.evaluation.hosts import connect

    connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.detect_cluster)
    run_config(arguments.config, flags, arguments.workdir)


def _report(folders: Sequence[str], output: str | None, baseline: str | None) -> None:
    from ifr_jax.reporting.report import report

    print(report(folders, output, baseline))


def _convert(checkpoint: str, output: Path, image_size: int | None) -> None:
    from ifr_jax.backbones.converted import check_destination, write_converted

    check_destination(output)
    backbone = ifr_jax.load_backbone(checkpoint, image_size=image_size)
    write_converted(backbone, output)
    learned = "" if backbone.temperature is None else f", with temperature {backbone.temperature:.4g}"
    print(f"Wrote {output}: {backbone.architecture}, for {backbone.preprocessing.image_size} px images{learned}.")
