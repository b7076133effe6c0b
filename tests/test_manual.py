"""The examples and the manual's self-contained snippets run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("name", "least_clean"), [("own_model", 0.6), ("tabular", 0.85)])
def test_example(name, least_clean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(ROOT / "examples" / f"{name}.py")["result"]
    assert result.complete
    assert result.clean_accuracy > least_clean


def test_the_method_in_the_manual_trains(tmp_path):
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    (tmp_path / "snippet.py").write_text(snippet)
    history = runpy.run_path(tmp_path / "snippet.py")["history"]
    assert history["loss"][0] == pytest.approx(history["adversarial_loss"][0] + history["agreement_loss"][0])


def test_links_lead_to_pages_and_headings_that_exist():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert heading in [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
