"""What the headings of a list of labels may be called, the likeliest first."""

import re
from collections.abc import Sequence

FILE_HEADINGS = ("path", "filepath", "imagepath", "paths", "filename", "file", "files", "imagename", "image", "images")
ID_HEADINGS = (
    *("filepaths", "filenames", "imagefile", "imgpath", "imgname", "fname", "img", "photo", "picture"),
    *("imageid", "imgid", "idcode", "id", "name"),
)
"""These may head the images too, but give way to a column that is seen to hold them."""

LABEL_HEADINGS = ("label", "class", "classname", "wnid", "category", "labels")
KIND_HEADINGS = ("labelname", "classlabel", "classid", "categoryid", "target", "species", "breed", "diagnosis")
"""These head the labels if there is none of the above, and only one of these."""

SPLIT_HEADINGS = ("set", "subset", "dataset", "usage", "partition", "phase", "stage", "mode", "fold")
"""These head the splits if any cell under them names one. `split` always does."""

SPLIT_FLAGS = {
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), ("train", "valid")),
    "istest": ("train", "test"),
}
"""For a column of 0 and 1, the split that each stands for."""

_SPACING = re.compile(r"[\s_\ufeff-]")


def normalise_heading(cell: str) -> str:
    """Drops case, spacing, and the byte-order mark that starts a list which was joined to another."""
    return _SPACING.sub("", cell.lower())


def columns_named(cells: Sequence[str], names: Sequence[str]) -> list[int]:
    """Returns the columns that have one of these normalised headings, in the order of the names."""
    headings = [normalise_heading(cell) for cell in cells]
    return [headings.index(name) for name in names if name in headings]
