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
    try:
        parser = _parser()
        arguments, rest = parser.parse_known_args(argv)
        if arguments.command == "evaluate":
            _evaluate(arguments.config, rest, arguments.workdir)
        elif rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        else:
            _convert(arguments.checkpoint, arguments.output, arguments.image_size)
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
        epilog="Keys: datasets and methods (comma-separated), backbone, image_size, protocol, num_episodes, seed, "
        "batch_size, cache_dir, and METHOD.FIELD. For example: "
        "--config.datasets=photos --config.protocol=5way5shot --config.ifr.learning_rate=1",
        allow_abbrev=False,
    )
    evaluate.add_argument(
        "--config",
        default="default",
        metavar="NAME_OR_FILE",
        help="default, demo, attention, or a Python file",
    )
    evaluate.add_argument(
        "--workdir", type=_folder, required=True, metavar="DIR", help="where episodes.csv and summary.json go"
    )

    convert = commands.add_parser(
        "convert",
        help="save weights and their preprocessing as an Orbax folder",
        description="Save a backbone as a folder that loads offline and without PyTorch.",
        allow_abbrev=False,
    )
    convert.add_argument("checkpoint", metavar="CHECKPOINT", help="a PyTorch checkpoint, safetensors file or Hub id")
    convert.add_argument("--output", type=_folder, required=True, metavar="DIR", help="a new folder")
    convert.add_argument("--image-size", type=int, metavar="PIXELS", help="replaces the backbone's own")
    return parser


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def _evaluate(name: str, flags: Sequence[str], workdir: Path) -> None:
    import jax

    from ifr_jax.cli.arguments import evaluation_arguments
    from ifr_jax.cli.config import load_config
    from ifr_jax.features.cache import cache_folder

    arguments = evaluation_arguments(load_config(name, flags))
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(arguments["cache_dir"]) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    log = logging.getLogger(ifr_jax.__name__)
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    print(ifr_jax.evaluate(**arguments, workdir=workdir))


def _convert(checkpoint: str, output: Path, image_size: int | None) -> None:
    from ifr_jax.backbones.converted import check_destination, write_converted

    check_destination(output)
    backbone = ifr_jax.load_backbone(checkpoint, image_size=image_size)
    write_converted(backbone, output)
    learned = "" if backbone.temperature is None else f", with temperature {backbone.temperature:.4g}"
    print(f"Wrote {output}: {backbone.architecture}, for {backbone.preprocessing.image_size} px images{learned}.")
