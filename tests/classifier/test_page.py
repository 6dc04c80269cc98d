"""The page that `--report` writes."""

import base64
import io
import shutil
from pathlib import Path

import bs4
import markupsafe
import numpy as np
import pytest
from PIL import Image

from ifr_jax.classifier.page import render_page
from ifr_jax.classifier.report import Outcomes
from ifr_jax.text import spelled_out

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
AWKWARD = [  # Each label, and how it must read.
    *((text, text) for text in ["</script><script>alert(1)</script>", '"><img src=x onerror=alert(2)>', "</title>"]),
    *((text, text) for text in ["{{7*7}}", "$x^2$", "&amp;", "חולצה 1", "🧥", "two  spaces", "W" * 300]),
    (markupsafe.Markup("<u>marked</u>"), "<u>marked</u>"),
    ("a\0\n\u202e\udc80", r"a\x00\n\u202e\udc80"),
    ("", '""'),
    ("1", '"1"'),
    (1, "1"),
    (True, "True"),
    (None, "None"),
    (("a", 2), "('a', 2)"),
]


def outcomes_of(labels, given, predicted, sureness=0.9, familiarity=None, num_classes=None):
    """The classifier has the first `num_classes` labels, by default all."""
    probabilities = np.zeros((len(given), num_classes or len(labels)), np.float32)
    probabilities[np.arange(len(given)), np.array(predicted, int)] = sureness
    images = [f"photos/{labels[place]}/{row}.jpg" for row, place in enumerate(given)]
    familiarity = None if familiarity is None else np.array(familiarity)
    return Outcomes(labels, images, np.array(given, int), probabilities, familiarity)


def pets(familiarity=(0.5, 0.6, 0.05, 0.02, 0.7, 0.3, 0.3, 0.01)):
    """No image is predicted to be a fox or given as an owl, and the classifier knows no eel."""
    return outcomes_of(
        ["cat", "dog", "fox", "owl", "eel"],
        given=[0, 0, 0, 0, 1, 1, 2, 4],
        predicted=[0, 0, 0, 1, 1, 0, 1, 0],
        sureness=[0.99, 0.99, 0.7, 0.6, 0.7, 0.85, 0.95, 0.9],
        familiarity=familiarity,
        num_classes=4,
    )


def grey(row):
    return Image.new("L", (640, 480), 30 * row % 256)


def page_of(outcomes, thumbnail=grey):
    return bs4.BeautifulSoup(render_page(outcomes, "Pets", ["Other cameras may differ."], thumbnail), "html.parser")


def words(element):
    return " ".join(element.get_text().split())


def table(page, selector):
    return [[words(cell) for cell in row.select("th, td:not(.bar)")] for row in page.select(f"{selector} tr")]


def picture_in(element):
    kind, content = element["src"].split(",")
    assert kind == "data:image/jpeg;base64"
    return Image.open(io.BytesIO(base64.b64decode(content)))


def plotted(page, x, y):
    """Reads the share refused and the accuracy of a point off the axes, in percent."""
    top, *_, bottom = (float(label.text.rstrip("%")) for label in page.select(".level"))
    return float(x.rstrip("%")), round(top + (bottom - top) * float(y.rstrip("%")) / 100)


def curve(page, score):
    return [plotted(page, *point.split(",")) for point in page.select_one(f"polyline.{score}")["points"].split()]


def test_the_page_says_early_what_wrote_it():
    html = render_page(pets(), "long " * 100, [], grey)
    assert html.startswith("<!doctype html>")
    assert b'<meta name="generator" content="ifr_jax">' in html.encode()[:300]


def test_figures_and_warnings():
    page = page_of(pets())
    assert words(page.select_one(".figures")) == "Accuracy50.0% Balanced accuracy31.2%"
    assert "4 of 8 images. A test of this size places its accuracy between 21.5% and 78.5%" in words(page)
    assert words(page.select_one(".caveat")) == "Other cameras may differ."
    never, unknown = map(words, page.select(".warning"))
    assert never.startswith("1 class was never predicted, even for images that belong there: fox.")
    assert unknown.startswith("1 label is unknown to the classifier: eel. That makes 1 mistake ")
    assert "1 class with no image to test: owl." in words(page)
    assert table(page, ".recalls tbody") == [
        ["fox", "0", "1", "0%"],
        ["eel (unknown)", "0", "1", "0%"],
        ["dog", "1", "2", "50.0%"],
        ["cat", "3", "4", "75.0%"],
    ]


def test_an_unknown_label_is_a_row_of_the_matrix_and_no_column():
    page = page_of(pets())
    header, *rows = table(page, ".matrix")
    assert header[1:] == ["cat", "dog", "fox", "owl"]
    assert [" ".join(row) for row in rows] == ["cat 3 1 0 0", "dog 1 1 0 0", "fox 0 1 0 0", "eel (unknown) 1 0 0 0"]
    assert [cell.text for cell in page.select(".matrix .right")] == ["3", "1"]


def test_each_mistake_is_shown_once_with_its_own_picture():
    page = page_of(pets())
    assert [words(card) for card in page.select("#suspects figure")] == [
        "fox/6.jpg Given: fox Predicted: dog Probability: 95.0% Familiarity: 0.300",
        "dog/5.jpg Given: dog Predicted: cat Probability: 85.0% Familiarity: 0.300",
    ]
    assert [words(file) for file in page.select("#others .file")] == ["eel/7.jpg", "cat/3.jpg"]
    assert "photos/" not in words(page)
    pictures = [picture_in(element) for element in page.select("img")]
    assert [picture.getpixel((0, 0))[0] for picture in pictures] == pytest.approx([180, 150, 210, 90], abs=2)
    assert {picture.size for picture in pictures} == {(192, 144)}


def test_pictures_may_be_transparent_thin_or_missing_and_are_left_as_they_were():
    commented = Image.new("RGB", (400, 400))
    commented.info["comment"] = b"taken at home"
    page = page_of(pets(), {6: Image.new("RGBA", (5000, 1)), 5: Image.new("P", (1, 1)), 7: commented}.get)
    pictures = [picture_in(element) for element in page.select("img")]
    assert [picture.size for picture in pictures] == [(192, 1), (1, 1), (192, 192)]
    assert "comment" not in pictures[2].info
    assert (commented.size, commented.info) == ((400, 400), {"comment": b"taken at home"})
    assert words(page.select("#others figure")[1]).startswith("No picture cat/3.jpg")


def test_the_curves_refuse_equal_scores_together_and_mark_the_flag():
    page = page_of(pets())
    by_familiarity = [(0, 50), (12.5, 57), (25, 67), (37.5, 60), (62.5, 100), (75, 100), (87.5, 100)]
    assert curve(page, "familiarity") == by_familiarity
    assert curve(page, "probability") == [(0, 50), (12.5, 57), (37.5, 40), (50, 50), (62.5, 67), (75, 100)]
    mark = page.select_one(".plot .mark")
    assert plotted(page, mark["cx"], mark["cy"]) == (25, 67)
    assert "refuse 2 of 8 images (25.0%) and be right on 66.7% of the rest. It would refuse 1 of the 1 " in words(page)


def test_without_familiarity_there_is_one_curve():
    page = page_of(pets(familiarity=None))
    assert [line["class"] for line in page.select("polyline")] == [["probability"]]
    assert "familiarity" not in words(page.body).lower()
    assert "--reject" not in words(page.body)


def test_refusing_every_image_leaves_no_accuracy_to_mark():
    page = page_of(pets(familiarity=np.zeros(8)))
    assert "it would refuse 8 of 8 images (100%). " in words(page)
    assert "There is no curve for familiarity" in words(page)
    assert not page.select(".mark")


def test_one_image_of_one_class():
    page = page_of(outcomes_of(["good"], [0], [0], sureness=1, familiarity=[0.5]))
    assert "only one class" in words(page.select_one(".warning"))
    assert "made no mistakes" in words(page)
    assert not page.select("img, svg")


def test_no_image():
    assert words(page_of(outcomes_of(["cat", "dog"], [], [])).body) == (
        "Pets No image could be tested, so the accuracy is unknown. Other cameras may differ."
    )


def test_one_mistake_in_thousands_is_not_rounded_away():
    page = page_of(outcomes_of(["cat", "dog"], [0] * 5000, [0] * 4999 + [1]))
    assert page.select_one(".figures dd").text == "over 99.9%"


@pytest.mark.slow
def test_a_thousand_classes_and_100_000_images_make_a_small_page():
    given = np.arange(100_000) % 1002
    given[given == 702] = 700
    predicted = np.where(given % 2, given, given + 1) % 1000
    predicted[given == 700] = 300  # The commonest mistake.
    outcomes = outcomes_of(range(1002), given, predicted, np.linspace(0.6, 1, 100_000), num_classes=1000)
    asked = []
    page = page_of(outcomes, lambda row: asked.append(row) or grey(row))
    assert len(page.encode()) < 1_000_000
    assert asked == [int(Path(words(file)).stem) for file in page.select(".file")]
    assert len(asked) == 120
    assert f"leaves out {len(outcomes.suspects) - 60:,} more" in words(page.select_one("#suspects"))
    num_others = len(outcomes.mistakes) - len(outcomes.suspects)
    assert f"leaves out {num_others - 60:,} more" in words(page.select_one("#others"))
    assert len(table(page, ".recalls tbody")) == 1000
    assert "leaves out the 1 class with the highest recall" in words(page)
    header, *rows = table(page, ".matrix")
    assert len(header) <= 22 and len(rows) <= 21
    assert sum(int(cell.replace(",", "")) for row in rows for cell in row[1:]) == 100_000
    assert {row[0]: row for row in rows}["700"][header.index("300")] == "200"


@pytest.fixture
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        pytest.skip(f"None of {', '.join(BROWSERS)} is on PATH.")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)
        yield browser.new_page(bypass_csp=True)  # Else the page's policy would hide a name that became markup.
        browser.close()


@pytest.mark.slow
def test_awkward_labels_stay_text_in_a_browser(tab, tmp_path):
    labels, names = zip(*AWKWARD, strict=True)
    given = np.arange(len(labels))
    predicted = (given + 2) % (len(labels) - 2)
    sureness, familiarity = np.linspace(0.99, 0.6, len(labels)), np.linspace(0, 1, len(labels))
    outcomes = outcomes_of(labels, given, predicted, sureness, familiarity, num_classes=len(labels) - 1)
    title, caveat = "</title><script>alert(3)</script>", "<img src=y onerror=alert(4)> {{7*7}}"
    file = tmp_path / "page.html"
    file.write_text(render_page(outcomes, title + "\udc80", [caveat], grey), encoding="utf-8")

    complaints, requests = [], []
    tab.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(error.message))
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(file.as_uri())

    def texts(selector):
        return tab.locator(selector).all_inner_texts()

    assert [tab.title()] == texts("h1") == [title + r"\udc80"]
    assert texts(".caveat") == [caveat]
    assert texts(".recalls .name") == texts(".matrix tbody .name") == list(names)
    assert texts(".matrix thead .name") == list(names[:-1])
    assert texts(".warning .name") == list(names[-2:])
    assert texts(".gallery .name") == [names[place] for pair in zip(given, predicted, strict=True) for place in pair]
    files = [spelled_out(path.removeprefix("photos/").lstrip("/")) for path in outcomes.images]
    assert texts(".file") == files
    pictures = tab.evaluate("[...document.images].map(image => [image.naturalWidth, image.alt])")
    assert pictures == [[192, f"{file}, given as {name}"] for file, name in zip(files, names, strict=True)]
    assert tab.locator("script, u, [onerror]").count() == 0
    for width in (1280, 360):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.locator("polyline.familiarity").bounding_box()["width"] > 200
    assert complaints == []
    assert requests == [file.as_uri()]
