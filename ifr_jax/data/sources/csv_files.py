"""Reads a file of images and labels, as people, spreadsheets and labelling tools save them.

The steps are `read_text`, `read_table` and `parse_table`. `label_lists` has the rules that users rely on, and finds
the image files that the rows name.
"""

import collections
import csv
import io
import itertools
import json
import locale
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ifr_jax.data.dataset import alike_groups, class_of_each, compose_accents, is_continuous, may_be_missing
from ifr_jax.data.images import IMAGE_EXTENSIONS, has_image_extension
from ifr_jax.data.sources.folders import in_brackets, refuse_unread_format
from ifr_jax.data.sources.options import SourceOptions, choose_split, option_hint, splits_among
from ifr_jax.errors import InputError, first_few, first_line
from ifr_jax.storage import files
from ifr_jax.text import from_text, label_key

# Headings are normalised, and in order of preference.
_FILE_HEADINGS = (
    *("path", "filepath", "imagepath", "paths", "filename", "file", "files", "imagename", "image", "images"),
    *("filepaths", "filenames", "imagefile", "imgpath", "imgname", "fname", "img", "photo", "picture"),
)
_ID_HEADINGS = ("imageid", "imgid", "idcode", "id", "name")
_LABEL_HEADINGS = (
    *("label", "class", "classname", "wnid", "category", "labels", "labelname", "classlabel", "classid"),
    *("categoryid", "target", "species", "breed", "diagnosis", "choice"),
)
_NOTE_HEADINGS = ("notes", "comment", "comments", "remark", "remarks")
_SPLIT_HEADINGS = ("set", "subset", "dataset", "usage", "partition", "phase", "stage", "mode", "fold")
_SPLIT_FLAGS = {  # For a column of 0 and 1, the split that each stands for.
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), ("train", "valid")),
    "istest": ("train", "test"),
}
_ONE_HOT_LIST = "_classes.csv"  # Roboflow's, in which a class may be called anything, `label` too.
_NAME_LISTS = ("synsets.txt", "synset_words.txt")

_DELIMITERS = ",;\t|"
_SAMPLE_LINES, _MAX_TITLE_LINES, _MAX_SPLIT_NAMES = 20, 1000, 10
_SHORT_LABEL = 2  # Case tells apart such labels as the genotypes `Aa` and `aa`.
_ONES, _ZEROS = frozenset({"1", "true"}), frozenset({"0", "false", ""})

_EXTENSION = f"(?i:{'|'.join(map(re.escape, IMAGE_EXTENSIONS))})"
_IMAGE_CELL = re.compile(rf"""[^\s,;|"]{_EXTENSION} *([,;\t|"]|$)""", re.MULTILINE)
_SPACED_ROW = re.compile(rf"([^,;|\t]+?{_EXTENSION}|[^\s,;|]+(?= +[0-9]))(?: +([^\s,;|].*))?")
_STRAY_END = re.compile(r"(?<=[^,;|])[,;|\s\0]+$")  # As when a list is saved again with another delimiter.
_LABEL_SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")
_NUMBERS = re.compile(r"[0-9]+( [0-9]+)+")
_DECIMAL = re.compile(r"-?[0-9]+([.,][0-9]+)?")


class Table(NamedTuple):
    """Headings, and the rows under them by line number, each with a cell for every heading."""

    headings: list[str]
    rows: dict[int, list[str]]

    @property
    def has_label_heading(self) -> bool:
        return bool(_columns_named(self.headings, _LABEL_HEADINGS))


class LabelRow(NamedTuple):
    """One image of a list, whose `label` is empty if it has none. Without a column of splits, `split` is None."""

    line: int
    file: str
    label: str
    split: str | None


class LabelList(NamedTuple):
    """The rows of a list that are to be used.

    Attributes:
        split: The split of these rows, if the file has a column of splits.
        note: Any unusual choice of columns or spellings, in words to append to `Dataset.layout`.
        heading: The heading of the images, if it is no usual one, and so may be an image itself.
    """

    path: str
    rows: list[LabelRow]
    split: str | None
    note: str
    heading: str

    def place(self, row: LabelRow) -> str:
        return f"Line {row.line} of {self.path}"


def read_label_list(path: str, split: str, options: SourceOptions) -> LabelList:
    """Reads a list. If a column gives splits, it keeps the rows of one."""
    table = read_table(read_text(path, options.encoding), path, options)
    if not table.rows:
        raise InputError(f"{path} lists no images; add a row for each.")
    rows, heading, note = parse_table(table, path, options)
    rows, chosen = _rows_of_split(rows, split, path)
    for row in rows:
        if not row.file:
            raise InputError(f"Line {row.line} of {path} has no file name; complete or remove it.")
        if re.search(r"[\0\n\x1b]|^[\[{]['\"]", row.label) or "\n" in row.file:
            raise InputError(
                f"Line {row.line} of {path} has several lines or values, or control codes, for one name or label; "
                "give one in plain text, or look for an unclosed quote."
            )
    names = class_of_each((row.label for row in rows), options.spelling)
    if options.spelling != "exact":
        _refuse_doubtful_labels([row for row in rows if names[row.label]], path, is_loose=bool(options.spelling))
    if not any(names.values()):
        raise InputError(f"{path} gives no image a label; fill in that column.")
    respelled = [f"{label!a} as {name!a}" for label, name in names.items() if name not in ("", label)]
    notes = {"rows without a label left out": sum(not names[row.label] for row in rows), "read": first_few(respelled)}
    note += (f", in its {chosen} rows" if chosen else "") + in_brackets(notes)
    rows = _with_names([row._replace(label=names[row.label]) for row in rows], path, options)
    return LabelList(path, rows, chosen, note, heading)


def read_text(path: str, encoding: str | None = None) -> str:
    """Returns a file's text, decoded as its byte-order mark says, or else by the first encoding that fits."""
    from bs4.dammit import UnicodeDammit

    refuse_unread_format(path)
    data = files.read_or_refuse(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV.")
    if not data.strip(b"\xef\xbb\xbf\xff\xfe"):  # At most a byte-order mark.
        return ""
    encodings = [encoding] if encoding else ["utf-8", locale.getencoding(), "windows-1252"]
    # Any bytes are valid Latin-1, so with that last, Beautiful Soup never goes on to a statistical guess.
    decoded = UnicodeDammit(data, user_encodings=[*encodings, "latin-1"])
    mark = decoded.detector.sniffed_encoding
    expected = dict.fromkeys(map(decoded.find_codec, [mark] if mark else encodings))
    if decoded.unicode_markup is None or decoded.original_encoding not in expected:
        raise InputError(
            f"Cannot read {path} as {' or '.join(map(str, expected))}; save it as CSV UTF-8, or name its encoding, "
            f"as with {option_hint('encoding', 'shift_jis')}."
        )
    return compose_accents(decoded.unicode_markup)


def read_table(text: str, path: str, options: SourceOptions) -> Table:
    """Splits a file's text into headings and rows, skipping titles and empty rows."""
    lines = io.StringIO(text, newline=None).readlines()
    numbered = {number: line.strip() for number, line in enumerate(lines, start=1) if line.strip()}
    if path.lower().endswith((".json", ".jsonl")):
        return _json_table(text, numbered, path)
    spaced = {number: match for number, line in numbered.items() if (match := _SPACED_ROW.fullmatch(line))}
    header = [number for number in list(numbered)[:1] if _columns_named(numbered[number].split()[1:], _LABEL_HEADINGS)]
    if numbered.keys() <= {*spaced, *header} and any(match[2] for match in spaced.values()):
        return Table(["path", "label"], {number: list(match.groups("")) for number, match in spaced.items()})
    try:
        return _csv_table(lines, path, options)
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as CSV ({first_line(error)}); save it again as CSV.") from error


def parse_table(table: Table, path: str, options: SourceOptions) -> tuple[list[LabelRow], str, str]:
    """Finds the columns of images, labels and splits. Returns the `rows`, `heading` and `note` of a `LabelList`."""
    headings, columns = table.headings, list(zip(*table.rows.values(), strict=True))
    file = _named_column(table, options.path_column, path) if options.path_column else _file_column(table, path)
    label = _named_column(table, options.label_column, path) if options.label_column else None
    others = [column for column, heading in enumerate(headings) if heading and column not in (file, label)]
    others = [own for own in others if _normalise(headings[own]) not in _NOTE_HEADINGS or _is_binary(columns[own])]
    found = {column: own for column in others if (own := _as_splits(headings[column], columns[column]))}
    has_labels = label is not None or len(others) > 1  # Otherwise a column such as `is_valid` is the labels.
    split = next((column for column in found if has_labels or not _is_binary(columns[column])), None)
    others = [column for column in others if column != split]

    is_one_hot = len(others) > 1 and all(_is_binary(columns[column]) for column in others)
    if label is None and is_one_hot and (os.path.basename(path) == _ONE_HOT_LIST or not table.has_label_heading):
        labels, heading = _one_hot_labels(table, others, path), "the column that holds 1"
    else:
        label = _label_column(table, columns, others, path) if label is None else label
        for used in (file, label):
            if any(
                heading == headings[used] and cells != columns[used]
                for heading, cells in zip(headings, columns, strict=True)
            ):
                raise InputError(f"{path} has different columns named {headings[used]!r}; rename one.")
        labels, heading = [_STRAY_END.sub("", from_text(cell)) for cell in columns[label]], headings[label]
    splits = [None] * len(labels) if split is None else found[split]
    rows = list(map(LabelRow, table.rows, map(from_text, columns[file]), labels, splits))
    unusual = "" if _columns_named([headings[file]], _FILE_HEADINGS + _ID_HEADINGS) else headings[file]
    note = (unusual and f", under {unusual}") + ("" if _normalise(heading) == "label" else f", labelled by {heading}")
    return rows, unusual, note


def _csv_table(lines: Sequence[str], path: str, options: SourceOptions) -> Table:
    start, delimiter, headings = _find_header(lines, path, options)
    rows = _rows(lines, start, delimiter, path)
    headings = headings or next(rows)[1]
    width = max(number for number, heading in enumerate(headings, start=1) if heading)
    table, spelled = Table(headings[:width], {}), list(map(_normalise, headings[:width]))
    order: Sequence[int] = range(width)
    for number, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"Line {number} of {path} has more cells than expected; quote a name that has {delimiter!r}."
            )
        cells = cells[:width] + [""] * (width - len(cells))
        if sorted(again := list(map(_normalise, cells))) == sorted(spelled):  # The header of a file joined to this one.
            order = list(map(again.index, spelled))
        else:
            table.rows[number] = [cells[column] for column in order]
    return table


def _find_header(lines: Sequence[str], path: str, options: SourceOptions) -> tuple[int, str, list[str]]:
    """Returns the index of the table's first line, its delimiter, and headings for it if that line is no header.

    The header is the line above the first image that has the most known headings. If none has any, it is the last line
    there that has as many cells as the image's.
    """
    first = next((index for index, line in enumerate(lines) if _IMAGE_CELL.search(line)), len(lines))
    file_names = [_normalise(options.path_column)] if options.path_column else _FILE_HEADINGS + _ID_HEADINGS
    label_names = [_normalise(options.label_column)] if options.label_column else _LABEL_HEADINGS
    ranked = []
    for start, delimiter in itertools.product(range(min(first + 1, len(lines), _MAX_TITLE_LINES)), _DELIMITERS):
        cells, below = _cells(lines, start, delimiter), _cells(lines, first, delimiter)
        is_header = start < first
        known = is_header * (bool(_columns_named(cells, file_names)) + bool(_columns_named(cells, label_names)))
        fits = len(cells) == len(below) and any(map(has_image_extension, below)) and (is_header or len(cells) == 2)
        if (known or fits) and sum(map(bool, cells)) > is_header:
            ranked.append((known, is_header, start if below else -start, len(cells), start, delimiter))
    if not ranked:
        raise InputError(
            f"Cannot find the files and labels in {path}; start it with the header path,label, "
            f"or name its columns, as with {option_hint('path_column', 'NAME')}."
        )
    *_, start, delimiter = max(ranked)
    is_file_first = has_image_extension(_cells(lines, start, delimiter)[0])
    return start, delimiter, [] if start < first else ["path", "label"] if is_file_first else ["label", "path"]


def _cells(lines: Sequence[str], start: int, delimiter: str) -> list[str]:
    """Returns the cells of the row that begins at line `start`, up to the last that is not empty."""
    reader = csv.reader(lines[start : start + _SAMPLE_LINES], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    return cells[: max((number for number, cell in enumerate(cells, start=1) if cell), default=0)]


def _rows(lines: Sequence[str], start: int, delimiter: str, path: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row that is not empty. Refuses an unclosed quote."""
    reader = csv.reader([*lines[start:], "\n"], delimiter=delimiter, skipinitialspace=True)
    number = start + 1
    for row in reader:
        last = start + reader.line_num
        if last > number and (last > len(lines) or any(_IMAGE_CELL.search(cell.partition("\n")[2]) for cell in row)):
            raise InputError(
                f"Line {number} of {path} starts a cell that takes in other rows; mend its unclosed quote."
            )
        if any(cells := [cell.strip() for cell in row]):
            yield number, cells
        number = last + 1


def _json_table(text: str, lines: dict[int, str], path: str) -> Table:
    """Reads an object on each line, or else one array of objects, which then count as the lines."""
    whole = _parse_json(text)
    if whole is None and path.lower().endswith(".json") and not isinstance(_parse_json(text.partition("\n")[0]), dict):
        raise InputError(f"{path} is not valid JSON; look for a comment, a last comma or a missing bracket.")
    records = dict(enumerate(whole, start=1)) if isinstance(whole, list) else {n: _parse_json(lines[n]) for n in lines}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(
                f'Line {number} of {path} is not a JSON object; write each as {{"file_name": "a.jpg", "label": "cat"}}.'
            )
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    return Table(keys, {number: [_json_cell(record.get(key)) for key in keys] for number, record in records.items()})


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_float=lambda number: number.removesuffix(".0"), parse_constant=lambda name: None)
    except (ValueError, RecursionError):
        return None


def _json_cell(value: Any) -> str:
    """Spells a value as a CSV would. A list or an object takes several lines, so that it is refused as a label."""
    if value is None or value in ([], {}):
        return ""
    return compose_accents(value.strip()) if isinstance(value, str) else json.dumps(value, indent=0)


def _normalise(cell: str) -> str:
    """Drops a heading's case and spacing, and the byte-order mark that a concatenated file leaves before it."""
    return re.sub(r"[\s_\ufeff-]|;+$", "", cell.lower())


def _columns_named(cells: Sequence[str], names: Sequence[str]) -> list[int]:
    """Returns the columns that have one of these normalised headings, in the order of the names."""
    headings = [_normalise(cell) for cell in cells]
    return [headings.index(name) for name in names if name in headings]


def _named_column(table: Table, name: str, path: str) -> int:
    if name in table.headings:
        return table.headings.index(name)
    if alike := _columns_named(table.headings, [_normalise(name)]):
        return alike[0]
    raise InputError(f"{path} has no column {name!r}; choose from: {', '.join(map(repr, table.headings))}.")


def _file_column(table: Table, path: str) -> int:
    first_row = next(iter(table.rows.values()))
    seen = [column for column, cell in enumerate(first_row) if has_image_extension(cell) and "://" not in cell]
    found = (
        _columns_named(table.headings, _FILE_HEADINGS)[:1] or seen or _columns_named(table.headings, _ID_HEADINGS)[:1]
    )
    if len(found) != 1:
        raise _unclear_column(table, path, "images", "path_column")
    return found[0]


def _label_column(table: Table, columns: Sequence[Sequence[str]], others: Sequence[int], path: str) -> int:
    """Returns the column `label`; or one with a like heading, if all those agree; or the only other, if it repeats."""
    named = _columns_named(table.headings, ["label"]) or _columns_named(table.headings, _LABEL_HEADINGS)
    found = [column for column in named if column in others] or [c for c in others if len(others) == 1]
    num_classes = len(set(zip(*(columns[column] for column in found), strict=True)))
    agree = all(len(set(columns[column])) == num_classes for column in found)
    if not (found and agree and (len(named) == 1 or num_classes < len(table.rows))):
        raise _unclear_column(table, path, "labels", "label_column")
    return found[0]


def _unclear_column(table: Table, path: str, what: str, option: str) -> InputError:
    return InputError(
        f"Cannot tell which column of {path} has the {what}, among {first_few(list(map(repr, table.headings)))}; "
        f"name it with {option_hint(option, 'NAME')}."
    )


def _is_binary(cells: Sequence[str]) -> bool:
    return all(label_key(cell) in _ONES | _ZEROS for cell in set(cells))


def _one_hot_labels(table: Table, classes: Sequence[int], path: str) -> list[str]:
    """Returns for each row the heading of the one column that holds 1."""
    labels = []
    for line, cells in table.rows.items():
        marked = [table.headings[column] for column in classes if label_key(cells[column]) in _ONES]
        if len(marked) != 1:
            found = f"several labels, {first_few(list(map(repr, marked)))}" if marked else "no label"
            raise InputError(f"Line {line} of {path} has {found}; give each image one, or remove the row.")
        labels += marked
    return labels


def _as_splits(heading: str, cells: Sequence[str]) -> Sequence[str] | None:
    """Returns each row's split if this is a column of splits, by its heading or its cells; otherwise None."""
    heading, distinct = _normalise(heading), set(cells)
    if heading in _SPLIT_FLAGS and _is_binary(cells):
        return [_SPLIT_FLAGS[heading][label_key(cell) in _ONES] for cell in cells]
    splits = splits_among(distinct) if 1 < len(distinct) <= _MAX_SPLIT_NAMES and heading not in _LABEL_HEADINGS else {}
    is_headed = heading == "split" or (heading in _SPLIT_HEADINGS and splits)
    return cells if is_headed or len(set(splits.values())) > 1 else None


def _rows_of_split(rows: list[LabelRow], wanted: str, path: str) -> tuple[list[LabelRow], str | None]:
    """Returns the rows of the split to read, and its name; or all rows and None if they have no splits."""
    if not any(row.split for row in rows):
        return rows, None
    splits = splits_among({row.split for row in rows if row.split})
    if unknown := [f"line {row.line} ({row.split!r})" for row in rows if row.split not in splits]:
        raise InputError(
            f"{path} has no known split on {first_few(unknown)}; write train, val or test, or remove that column."
        )
    chosen = choose_split(set(splits.values()), wanted, path, "add such rows, or remove the column of splits")
    return [row for row in rows if splits[row.split or ""] == chosen], chosen


def _refuse_doubtful_labels(rows: Sequence[LabelRow], path: str, is_loose: bool) -> None:
    """Refuses labels that can be read in two ways, and names the first line of each."""
    lines = {row.label: row.line for row in reversed(rows)}

    def refuse(labels: Collection[str], doubt: str, otherwise: str) -> None:
        if places := [f"line {lines[label]} ({label!a})" for label in sorted(labels, key=lines.__getitem__)]:
            exact = option_hint("spelling", "exact")
            raise InputError(
                f"{path} has {doubt} on {first_few(places)}; {otherwise}, or keep each as a class with {exact}."
            )

    if not is_loose:
        refuse(list(filter(may_be_missing, lines)), "what may be no label", "leave those out with @spelling=loose")
        for group in alike_groups(lines):
            keys = set(map(label_key, group))
            is_cased = len(min(keys)) <= _SHORT_LABEL and alike_groups(group, str.lower)
            refuse(
                group if len(keys) > 1 or is_cased else [], "what may be one class", "merge them with @spelling=loose"
            )
    parts = {label: _LABEL_SEPARATOR.split(label) for label in lines}
    joined = [label for label, own in parts.items() if own[1:] and all(part in lines for part in own)]
    joined = joined or list(filter(_NUMBERS.fullmatch, lines))
    refuse(joined, "what may be several labels", "give each image one")
    if all(map(_DECIMAL.fullmatch, lines)) and is_continuous(
        collections.Counter(float(row.label.replace(",", ".")) for row in rows)
    ):
        refuse(lines, "what may be measurements", "give classes")


def _with_names(rows: list[LabelRow], path: str, options: SourceOptions) -> list[LabelRow]:
    """Replaces a text file's numbers by the lines of a `synsets.txt` beside it, counted from 0."""
    beside = [path.removesuffix(os.path.basename(path)) + name for name in _NAME_LISTS if path.lower().endswith(".txt")]
    source = next(filter(files.is_file, beside), None)
    if source is None or not any(row.label.isdigit() for row in rows):
        return rows
    lines = [line.strip() for line in read_text(source, options.encoding).splitlines()]
    names = {str(number): name for number, name in enumerate(lines) if name and lines.count(name) == 1} | {"": ""}
    if odd := [f"line {row.line} ({row.label!a})" for row in rows if row.label not in names]:
        raise InputError(f"{source} has no name of its own for {first_few(odd)} of {path}; give one a line, from 0.")
    return [row._replace(label=names[row.label]) for row in rows]
