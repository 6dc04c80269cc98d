"""Folders of empty files, which are enough for a reader that decodes no image."""

import os

from ifr_jax.data.sources import locate, open_dataset


def write_tree(root, names="", lists=None):
    """Writes a file for each name in a text or a list, a folder for one that ends in a slash, and the lists."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in (
        dict.fromkeys(names.split() if isinstance(names, str) else names, "") | (lists or {})
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            (root / name).mkdir(exist_ok=True)
        else:
            (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def classes_in(source, split="train"):
    """Returns each class's images, by their names without the extensions, joined into one text."""
    dataset = open_dataset(locate(source), split)
    stems = (os.path.splitext(os.path.basename(dataset.locate(image)))[0] for image in range(dataset.num_images))
    return {label: "".join(next(stems) for _ in range(size)) for label, size in dataset.class_sizes.items()}
