"""The report on one model, from results whose figures are set here. Most tests read it in Chromium."""

import base64
import copy
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import swat_tf
from swat_tf import report
from swat_tf.core.threat import Threat
from swat_tf.data import Data
from swat_tf.report import advice, plots
from swat_tf.results import Certification, Curve, Distortion, Evaluation, Gallery, ResultWarning

HOSTILE = ("<script>document.title='x'</script>", '"><img src=x> {{ 7*7 }}', r"$\frac{$ 猫", "_" + "w" * 200)
ROWS = np.arange(40)
SHARED = {"threat": Threat(0.1), "labels": ROWS % 4, "indices": ROWS + 100, "class_names": HOSTILE}
PUBLIC, PRIVATE = Data(None, None, public=True), Data(None, None)


def evaluation(shape=(8, 8, 1), **changes):
    """36 of 40 are correct and 28 robust. In the gallery, the first value goes from 0.2 to 0.3."""
    rng = np.random.default_rng(0)
    correct, robust = ROWS < 36, ROWS < 28
    broken = correct & ~robust
    logits = 5 * np.eye(4)[ROWS % 4] + rng.normal(size=(40, 4))
    clean = np.full((2, *shape), 0.2, "float32")
    attacked = clean.copy()
    attacked.reshape(2, -1)[:, 0] = 0.3
    result = Evaluation(
        **SHARED,
        suite="quick",
        accuracy_by_attack={"fgsm": 0.8, "apgd-ce": 0.7},
        correct=correct,
        robust=robust,
        predictions=ROWS % 4,
        adversarial_predictions=(ROWS + broken) % 4,
        clean_logits=logits,
        adversarial_logits=np.where(broken[:, None], np.roll(logits, 1, axis=1), logits),
        gallery=Gallery(np.array([28, 29]), clean, attacked),
    )
    return copy.replace(result, **changes)


def plain(shape=(8, 8, 1), **changes):
    """Without the logits, whose t-SNE takes a moment."""
    return evaluation(shape, clean_logits=None, **changes)


CURVE = Curve(
    **SHARED,
    epsilons=[0.1, 0.2],
    suite="quick",
    protocol="worst-case",
    correct=ROWS < 36,
    robust=ROWS[:, None] < [28, 8],
)
DISTORTION = Distortion(
    **SHARED, attack="EAD()", correct=ROWS < 36, success=ROWS < 36, distances=np.tile([9, 1.5, 0.4], (40, 1))
)
CERTIFICATION = Certification(
    **SHARED, sigma=0.25, draws=1000, alpha=0.001, predictions=ROWS % 4, radii=np.where(ROWS < 10, 0.5, 0.1)
)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("Chromium is not on PATH.")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *offline])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and checks that it asks for nothing, logs nothing and has only images that decode."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def show(*results, **options):
        address = report.write(tmp_path / "report.html", *results, **options).as_uri()
        page.goto(address)
        assert {event for event in events if not event.startswith("data:")} == {address}
        assert page.evaluate("[...document.images].every(image => image.complete && image.naturalWidth > 0)")
        return page

    yield show
    page.close()


def cells(page, table):
    rows = page.locator(f"{table} tbody tr").all()
    return [[text.split("\n")[0] for text in row.locator("th, td").all_inner_texts()] for row in rows]


def test_the_full_report_has_the_figures_and_keeps_names_as_text(show):
    results = (CERTIFICATION, CURVE, evaluation(notes=[HOSTILE[1]]), DISTORTION)
    page = show(*results, data=PUBLIC, title=HOSTILE[0], facts={HOSTILE[1]: "a\x1b\u202e\udcff"})

    # The area is ((0.9 + 0.7) / 2 + (0.7 + 0.2) / 2) / 2.
    assert page.locator(".value").all_inner_texts() == ["70.0%", "90.0%", "62.5%", "1.5", "25.0%"]
    assert [row[:2] for row in cells(page, ".attacks")] == [
        ["Clean", "90.0%"],
        ["fgsm", "80.0%"],
        ["apgd-ce", "70.0%"],
        ["Robust", "70.0%"],
    ]
    assert cells(page, ".curve")[0] == ["0.1", "70.0%", "54.6% to 81.9%"]
    assert f"ceiling of {CERTIFICATION.max_radius:.4g}" in page.inner_text(".certification")
    assert [row[:4] for row in cells(page, ".classes")] == [
        [name, "10", "90.0%", "70.0%"] for name in HOSTILE
    ]
    assert page.locator(".evaluation .legend li").all_inner_texts() == list(HOSTILE)
    assert page.inner_text(".gallery p").startswith(f"{HOSTILE[0]} → {HOSTILE[1]}\nExample 128")
    assert page.title() == HOSTILE[0] and page.inner_text("header dd") == r"a\x1b\u202e\udcff"
    assert (page.locator("script").count(), page.locator("img").count()) == (0, 2 * 3 + 2 + 3)
    for width in (1200, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_an_incomplete_result_shows_no_robust_accuracy(show):
    page = show(
        plain(complete=False, warnings=[ResultWarning("no-gradients", "None reach the input.")]), CURVE
    )
    assert page.inner_text("#status .bad").startswith("Incomplete")
    assert page.locator(".value").first.inner_text() == "Not established"
    assert "70.0%" not in page.inner_text("#headline") and cells(page, ".attacks")[-1][0] == "Not broken"
    assert advice.WHAT_TO_DO["no-gradients"] in page.inner_text("#warnings")


@pytest.mark.parametrize(("code", "in_doubt"), [("one-step-beats-many", True), ("fgsm-gap", False)])
def test_a_masking_warning_marks_the_headline(show, code, in_doubt):
    page = show(plain(warnings=[ResultWarning(code, "A message.")]))
    assert page.locator("#status .doubt, #headline .doubt").count() == 2 * in_doubt
    assert code in page.inner_text("#warnings")


def test_a_table_shows_the_features_that_changed(show):
    data = Data(None, None, feature_names=(HOSTILE[0], "b", "c"))
    assert cells(show(plain((3,)), data=data, gallery=True), ".gallery")[0] == [
        HOSTILE[0],
        "0.2",
        "+0.1",
        "0.3",
    ]
    assert cells(show(plain((20, 2)), gallery=True), ".gallery")[0][0] == "x[0, 0]"


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, False),
        ({"data": PRIVATE}, False),
        ({"data": PUBLIC}, True),
        ({"data": PUBLIC, "gallery": False}, False),
        ({"data": PRIVATE, "gallery": True}, True),
    ],
)
def test_inputs_appear_only_if_public_or_asked_for(options, shown):
    assert ("image/png" in report.render(plain(), **options)) is shown
    assert ("x[0]" in report.render(plain((3,)), **options)) is shown


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 1), (16, 16, 3), (3, 16, 16)])
def test_the_gallery_has_the_true_pixels(shape):
    page = report.render(plain(shape, threat=Threat(0.1, bounds=(-0.2, 0.8))), gallery=True)
    clean, change, attacked = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGB"))
        for text in re.findall(r'image/png;base64,([^"]+)', page)[:3]
    )
    assert clean.shape == (16, 16, 3) and np.all(clean == 102)
    assert attacked[0, 0, 0] == pytest.approx(127.5, abs=0.5) and np.all(attacked[1:] == 102)
    assert change[0, 0, 0] > change[0, 0, 2] and len(np.unique(change[1:])) == 1


def test_results_with_nothing_to_draw_say_so(show, tmp_path):
    evaluation().save(tmp_path / "result.json")
    same = np.zeros((40, 4))
    page = show(
        swat_tf.results.load(tmp_path / "result.json"),
        evaluation(
            clean_logits=same, adversarial_logits=same, threat=Threat([0.1, 0.0], "l2", None), gallery=None
        ),
        copy.replace(DISTORTION, success=ROWS < 0),
        copy.replace(CERTIFICATION, draws=2, predictions=np.full(40, -1), radii=np.zeros(40)),
        gallery=True,
    )
    text = page.inner_text("main")
    assert all(part in text for part in ("did not keep its logits", "Not drawn", "per feature", "0 of 36"))
    assert not re.search(r"\b(nan|None|inf)\b", text)


def test_charts_keep_text_as_text_whatever_the_users_settings():
    name = r"$\frac{$ <b>猫</b>" + "\x00"
    with matplotlib.rc_context({"text.usetex": True}):
        picture = plots.accuracy_lines([plots.Line("_a", [0, 1], [1, 0])], name, "$x$", "")
        assert matplotlib.rcParams["text.usetex"]
    drawing = ElementTree.fromstring(base64.b64decode(picture.uri.split(",")[1]))
    assert {r"$\frac{$ <b>猫</b>\x00", "$x$"} <= set(drawing.itertext())
    assert picture.legend[0].name == "_a"


def test_every_documented_warning_has_advice():
    manual = (Path(__file__).parents[2] / "docs" / "warnings.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE)) == set(advice.WHAT_TO_DO)


def test_a_failure_leaves_the_old_report(tmp_path, monkeypatch):
    path = report.write(tmp_path / "report.html", plain())
    before = path.read_bytes()
    with pytest.raises(ValueError, match="takes results"):
        report.write(path, "result.json")

    def disk_full(self, contents):
        self.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(OSError, match="No space"):
        report.write(path, plain(), title="New")
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_the_package_imports_without_the_extra_and_names_it():
    code = "import sys; sys.modules.update(jinja2=None, matplotlib=None, sklearn=None); import swat_tf; "
    command = [sys.executable, "-c", code + "swat_tf.report.check_installed()"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.stderr.strip().endswith('pip install ".[report]"')
