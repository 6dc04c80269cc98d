"""The page, in a real Chromium."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from benchmarks.serving import BROWSERS, chromium
from ifr_jax import Classifier
from tests.drawings import bar

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not any(map(shutil.which, BROWSERS)), reason="It needs Chromium.")]

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens tabs, none of which may raise an error, show an alert or ask another server for anything."""
    tabs, complaints = [], []

    def visit(address, **options):
        tabs.append(tab := browser.new_page(**options))
        tab.set_default_timeout(90_000)
        own = (address.partition("?")[0], "blob:")
        tab.on("pageerror", lambda error: complaints.append(error.stack))
        tab.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        tab.on("request", lambda request: request.url.startswith(own) or complaints.append(request.url))
        tab.goto(address)
        return tab

    yield visit
    for tab in tabs:
        tab.close()
    assert not complaints


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def rest(tab):
    expect(tab.locator("#activity")).to_have_text("All saved")


def test_from_unlabelled_images_to_a_downloaded_model_by_keyboard(serve, visit, photos, tmp_path):
    import onnxruntime

    with serve(photos) as client:
        tab = visit(client.address)
        expect(tab.locator(".tile")).to_have_count(12)
        press(tab, *"flat", "Enter", *"upright", "Enter", "Escape")
        expect(tab.locator("#classes li")).to_have_count(2)
        expect(tab.locator("#lead")).to_contain_text("press Esc")
        for _ in range(7):
            press(tab, "1" if tab.locator(".tile.current").get_attribute("title").startswith("flat") else "2")
        press(tab, "z", "s")
        rest(tab)
        for kind, count in {"own": 6, "guess": 5, "plain": 1}.items():
            expect(tab.locator(f".tile .tag.{kind}")).to_have_count(count)

        press(tab, "Enter", "e")
        expect(tab.locator("#viewer canvas")).to_be_visible()
        expect(tab.locator("#viewer-nearest img")).to_have_count(6)
        closing = tab.locator("#viewer").evaluate_handle(
            "viewer => [new Promise(resolve => viewer.addEventListener('close', resolve))]"
        )
        press(tab, "Escape")
        closing.evaluate("([closed]) => closed")  # That event comes a frame later, and moves the focus to the grid.
        expect(tab.locator("#grid")).to_be_focused()

        tab.get_by_role("link", name="Review").press("Enter")
        expect(tab.locator("#lists")).to_contain_text("Likely mistakes")
        places = tab.locator(".tile").evaluate_all("tiles => tiles.map(tile => Number(tile.ariaPosInSet))")
        assert places == list(range(1, len(places) + 1)) and len(places) > 1  # As a screen reader meets them.
        press(tab, "Control+a", "a", "]", "Control+a", "a")
        rest(tab)

        tab.get_by_role("link", name="Understand").press("Enter")
        size = int((cell := tab.locator(".matrix .right").first).inner_text())
        cell.press("Enter")
        expect(tab.locator(".tile")).to_have_count(size)

        tab.get_by_role("link", name="Use").press("Enter")
        for name in ("labels.csv", "model.onnx"):
            with tab.expect_download() as download:
                tab.get_by_role("button", name=f"Download {name}").press("Enter")
            download.value.save_as(tmp_path / name)

    rows = [line.split(",") for line in (tmp_path / "labels.csv").read_text().splitlines()[1:]]
    assert len(rows) == 11 and all(path.startswith(label) for path, label in rows)
    session, pixels = onnxruntime.InferenceSession(tmp_path / "model.onnx"), np.dstack([bar("upright")] * 3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["flat", "upright"]
    expected = Classifier.load(tmp_path / "model").predict_proba([pixels])
    np.testing.assert_allclose(session.run(["probabilities"], {"images": pixels[None]})[0], expected, atol=0.02)


def test_two_tabs_follow_each_other_and_names_stay_text(serve, teach, visit, photos, tmp_path):
    with serve(photos) as client:
        teach(client)
        # Without the page's policy, which would hide a name that became markup.
        one, other = (visit(client.address, bypass_csp=True) for _ in range(2))
        one.get_by_role("button", name="Edit flat").click()
        one.locator("#rename input").fill("UPRIGHT")
        press(one, "Enter")
        expect(one.locator("#class-error")).to_contain_text("already")
        one.locator("#rename input").fill(MARKUP)
        press(one, "Enter")
        expect(other.locator("#classes bdi")).to_have_text([MARKUP, "upright"])

        one.get_by_role("button", name="Unlabelled").click()
        one.locator(".tile[title='flat4.png']").click()
        one.locator("#classes .class", has_text=MARKUP).click()
        other.get_by_role("button", name="Labelled 7").click()
        other.locator(".tile[title='flat4.png']").click()
        press(other, "2")
        expect(one.locator("#classes small")).to_have_text(["3", "4"])
        press(one, "z")
        expect(one.locator("#toast")).to_contain_text("Undid")
        rest(one)
        expect(one.locator("#classes small")).to_have_text(["3", "4"])

        Image.fromarray(bar("flat", 9)).save(dropped := tmp_path / "<b onmouseover=alert(3)>.png")
        with one.expect_file_chooser() as chooser:
            one.get_by_role("button", name="Add images").click()
        chooser.value.set_files(dropped)
        expect(one.locator(".tile.current")).to_have_attribute("title", "added/%3Cb onmouseover=alert(3)%3E.png")
        for screen in ("Review", "Understand", "Use"):
            one.get_by_role("link", name=screen).click()
            expect(one.locator("main")).to_contain_text(MARKUP, use_inner_text=True)
        assert one.locator("body script, img[src=x]").count() == 0

    expect(other.locator("#alerts")).to_contain_text("does not answer")
    press(other, "1")
    expect(other.locator("#toast")).to_contain_text("was not done")
    expect(other.locator("#classes small")).to_have_text(["3", "4"])


def test_a_classifier_alone_has_a_page_to_try_an_image(serve, saved, visit, photos):
    with serve(model=saved) as client:
        expect(visit(client.address + "x").locator("#splash")).to_contain_text("needs its key")
        tab = visit(client.address)
        with tab.expect_file_chooser() as chooser:
            tab.locator("#try").click()
        chooser.value.set_files(photos / "upright0.png")
        expect(tab.locator("#trials b")).to_have_text("upright")
        expect(tab.locator("#downloads")).to_be_hidden()
