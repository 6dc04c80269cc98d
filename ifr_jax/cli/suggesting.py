"""`ifr suggest`."""

import sys
from argparse import Namespace

from ifr_jax.classifier.filing import Filer
from ifr_jax.classifier.inputs import MAX_UNLABELLED, at_most, file_source, files_at
from ifr_jax.classifier.recipe import Recipe
from ifr_jax.classifier.suggestions import suggest_images
from ifr_jax.cli.messages import say
from ifr_jax.cli.predictions import print_in_utf8
from ifr_jax.errors import check_integer
from ifr_jax.runtime.caches import cache_programs
from ifr_jax.text import csv_line


def suggest(arguments: Namespace) -> int:
    check_integer("--count", arguments.count, minimum=1)
    images = at_most(map(file_source, files_at(arguments.folder)), MAX_UNLABELLED, "unlabelled")
    if len(images) == 1:
        images[0].original()  # A folder that is missing or empty is refused before the backbone loads.
    filer = None if arguments.copy_to is None else Filer(arguments.copy_to)
    cache_programs()
    recipe = Recipe(backbone=arguments.backbone)
    known = recipe.load_backbone() if arguments.model is None else Recipe.load(arguments.model)[1]
    picked, unreadable = suggest_images(images, arguments.count, known)

    paths = [images[place].name for place in picked]
    if filer is not None:
        for path in paths:
            filer.copy(path)
        say(f"{filer} Move each into a subfolder there that is named for its class.")
    print_in_utf8()
    sys.stdout.writelines(csv_line([cell]) for cell in ["path", *paths])
    for error in unreadable:
        say(str(error))
    if unreadable:
        say(f"{len(unreadable):,} of {len(images):,} could not be read; the choice is among the rest.")
    return 1 if unreadable else 0
