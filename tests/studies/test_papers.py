"""The papers' commands, on a toy problem."""

import copy

import numpy as np
import pytest
from typer.testing import CliRunner

import swat_tf
from studies import budgets, command, distance_times, sat_poster, swat_attacks, swat_paper
from swat_tf.evaluation import suites
from swat_tf.storage import fingerprint


def test_the_commands_write_their_pages_share_a_model_and_resume(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    y = random.integers(0, 3, 320)
    x = np.eye(3)[y] + random.normal(0, 0.1, (320, 3))
    np.savez(tmp_path / "toy.npz", x_train=x[:64], y_train=y[:64], x_test=x[64:], y_test=y[64:])
    few = dict.fromkeys(("test_examples", "cw_examples", "ead_examples", "certified_examples", "draws"), 12)
    tiny = copy.replace(budgets.BUDGETS["two-core"], epochs=4, embedded_examples=6, **few)
    monkeypatch.setitem(budgets.BUDGETS, "two-core", tiny)
    # Tracing each attack is most of the time.
    monkeypatch.setitem(suites.SUITES, "quick", lambda: [suites.Stage(sat_poster.TEST_PGD.build(), "all")])
    monkeypatch.setattr(swat_attacks, "CONSTANTS", (1.0, 10.0))
    monkeypatch.setattr(swat_attacks, "EAD", lambda: swat_tf.attacks.EAD(20, search_steps=1, constant=10))

    def page(module):
        arguments = ["--data", tmp_path / "toy.npz", "--output", tmp_path / "out", "--network", "mlp"]
        arguments += ["--methods", "swat-paper"]
        result = CliRunner().invoke(command.application(module.run), list(map(str, arguments)))
        assert result.exit_code == 0, result.exception
        return result.stdout

    preset = swat_tf.presets.get("swat-paper-fashion-mnist")
    monkeypatch.setattr(sat_poster, "entries", lambda warmup: swat_paper.entries(preset, warmup))
    first = page(swat_paper)
    assert "| Epochs | 4 | 50 |" in first
    assert "| Draws for each certificate | 12 | 100,000 |" in first
    assert "| SWAT | 4 | 100.0 |" in first
    assert "| PGD-10, to 0.2 | PGD-10, to 0.375 | Worst case, to 0.2 |" in page(sat_poster)
    assert len(list(tmp_path.glob("out/models/*/runs/*/seed-0"))) == 1
    assert len(list(tmp_path.glob("out/*.png"))) == 6

    monkeypatch.delattr(swat_tf.classifiers, "load")
    assert page(swat_paper) == first
    assert "| Sliced |" in page(distance_times)


@pytest.mark.parametrize(("preset", "weight", "steps"), [("cifar10", 1.0, 7), ("fashion-mnist", 0.5, 40)])
def test_the_methods_follow_the_preset_and_the_papers_share_their_baselines(preset, weight, steps):
    published = swat_tf.presets.get(f"swat-paper-{preset}")
    full = swat_paper.entries(budgets.FULL.applied_to(published), 0.2)
    assert full["swat-paper"].method.weight == full["swat-star-paper"].method.weight == weight
    assert full["pgd"].method.attack.steps == steps
    reduced = swat_paper.entries(budgets.BUDGETS["two-core"].applied_to(published), 0.2)
    theirs, ours = (
        {fingerprint.of_config(method): name for name, (_, method) in entries.items()}
        for entries in (sat_poster.entries(0.2), reduced)
    )
    assert {ours[shared] for shared in theirs.keys() & ours.keys()} == {"natural", "pgd"}
