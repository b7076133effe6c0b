"""The examples, the manual's snippets and its command lines work as they are written."""

import functools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import typer

import swat_tf
from swat_tf.serving.server import Server
from swat_tf_cli import app
from tests import manual, support

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "fashion"
    swat_tf.export(manual.nearest_mean_classifier(), folder, gradients=True)
    return folder


@pytest.fixture(scope="module")
def server(exported):
    with Server(exported, rest_port=0, grpc_port=0) as running:
        yield running


@pytest.fixture
def run(exported, server, tmp_path, monkeypatch):
    """Runs a page in a folder that holds the files that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    Path("saved_models").mkdir()
    for name in ("fashion", "fashion_mnist"):
        exported.copy(Path("saved_models", name))
    for name in ("loans.csv", "new.csv"):
        Path(name).write_text("id,age,income,defaulted\n1,30,900,no\n2,41,400,yes\n")
    manual.shrink(monkeypatch)
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", mock.Mock(return_value=support.two_replicas()))
    return lambda page: manual.run(ROOT / page, server)


def test_the_example_of_ones_own_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(ROOT / "examples" / "own_model.py")["result"]
    assert result.complete
    assert result.clean_accuracy > 0.6


def test_the_example_table_gains_robust_recall_at_little_cost():
    before, after = runpy.run_path(ROOT / "examples" / "tabular.py")["results"].values()
    assert before.reliable and after.reliable
    assert after.robust_recall > before.robust_recall + 0.15
    assert after.clean_accuracy > max(before.clean_accuracy - 0.05, 0.7)


def test_the_example_gate_stops_a_release(exported, tmp_path):
    def gate(*options):
        command = [ROOT / "examples" / "release_gate.sh", exported, "fashion-mnist-sample", "60%", *options]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )

    failed = gate("--epsilon", "0.9", "--attacks", "quick", "--max-examples", "2")
    assert failed.returncode == 3 and "may not be released" in failed.stdout, failed.stderr
    assert {path.name for path in tmp_path.glob("robustness/*")} == {"result.json", "report.html"}

    broken = gate("--no-such-option")
    assert broken.returncode == 2 and "nothing is known" in broken.stdout
    assert not list(tmp_path.glob("robustness/*"))


def test_snippets_of_extending(run):
    history = run("docs/extending.md")["history"]
    assert history["loss"][0] == pytest.approx(history["adversarial_loss"][0] + history["agreement_loss"][0])


def test_snippets_of_evaluation(run):
    names = run("docs/evaluation.md")
    model, x, y = names["model"], names["x"], names["y"]
    attacked = names["Momentum"]().generate(model, x, y, epsilon=0.1)
    assert np.abs(attacked - x).max() == pytest.approx(0.1)
    assert np.mean(np.argmax(model(attacked), 1) == y) < np.mean(np.argmax(model(x), 1) == y)


def test_snippets_of_presets(run):
    # Tracing a ResNet's step is slow, so this call is only held to its signature.
    with mock.patch.object(swat_tf.presets.Preset, "fit", autospec=True):
        assert run("docs/presets.md")["model"].compiled


@pytest.mark.parametrize(
    "page",
    [
        str(page.relative_to(ROOT))
        for page in PAGES
        if any(manual.blocks(page, "python")) and f"test_snippets_of_{page.stem}" not in globals()
    ],
)
def test_snippets_raise_no_error(page, run):
    run(page)


def command_lines(page):
    """The words after `swat-tf`, wherever a page gives the command with its options."""
    shell = "".join(code for _, code in manual.blocks(page, "sh|bash|console")).replace("\\\n", "")
    lines = re.findall(r"^(?:\$ )?(?:\w+=\S+ )*swat-tf (.*)", shell, re.MULTILINE)
    lines += re.findall(r"`swat-tf (\w+ [^`]*--[^`]*)`", page.read_text())
    return [shlex.split(line, comments=True) for line in lines]


def test_command_lines_parse():
    commands = typer.main.get_command(app).commands
    lines = [words for page in PAGES for words in command_lines(page)]
    assert {name for name, *_ in lines} == set(commands)
    for name, *words in lines:
        if "..." not in words:
            commands[name].make_context(name, words)


def test_the_api_page_lists_the_public_names():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    names = [name.split(".") for cell in cells for name in re.findall(r"`(\w[\w.]*)", cell)]
    assert {parts[0] for parts in names} == set(swat_tf.__all__)
    for parts in names:
        functools.reduce(getattr, parts, swat_tf)


def test_links_lead_to_pages_and_headings_that_exist():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert heading in [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
