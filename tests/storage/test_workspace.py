"""What a folder remembers, what it gives away, and what the last release left in one."""

import json
import stat
from pathlib import Path

import numpy as np
import pytest

import swat_tf
from swat_tf.presets import Preset, WarmCosineAdam
from swat_tf.results.measurement import Measurement
from swat_tf.storage import fingerprint
from swat_tf.storage.workspace import MANIFEST, Workspace
from tests.storage import kinds
from tests.storage.kinds import KINDS, X, Y, watching
from tests.tuning import problem
from tests.tuning.problem import EPSILON, build, snapshot

RELEASED = Path(__file__).parents[1] / "fixtures" / "released"


def test_a_folder_keeps_its_first_defaults_and_refuses_other_work(tmp_path):
    def begin(seed, kind="search", data=(1, 2)):
        workspace = Workspace(tmp_path)
        workspace.default("seed", seed)
        with workspace.claimed(kind, {"data": data}):
            return workspace.default("seed", seed)

    assert begin(1) == begin(2) == 1
    for value in (3, 4):  # A default that the folder has never been asked for is recorded too.
        workspace = Workspace(tmp_path)
        assert workspace.default("later", value) == 3
        with workspace.claimed("search", {"data": (1, 2)}):
            pass
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="differs in data"):
        begin(1, data=(1, 3))
    with pytest.raises(ValueError, match=r"other work \(search\)"):
        begin(1, "comparison")
    assert snapshot(tmp_path) == before
    (tmp_path / MANIFEST).write_text(json.dumps({"format": "search", "format_version": 5}))
    with pytest.raises(ValueError, match="Upgrade swat-tf"):
        begin(1)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("kind", ["training", "evaluation"])
def test_only_the_owner_can_read_the_work(kind, is_shared, tmp_path):
    tmp_path.chmod(0o755)
    others = [tmp_path / "notes.txt"] * is_shared
    for path in others:
        path.touch()
    KINDS[kind](tmp_path)
    # A folder that holds other files is the user's own affair.
    assert stat.S_IMODE(tmp_path.stat().st_mode) == (0o755 if is_shared else 0o700)
    ours = [path for path in tmp_path.rglob("*") if path not in others and path.stat().st_size]
    assert len(ours) >= 3 and not any(path.stat().st_mode & 0o077 for path in ours)


@pytest.mark.parametrize("kind", ["evaluation", "distortion", "generation"])
def test_a_finished_folder_holds_no_inputs(kind, tmp_path):
    def inputs():
        arrays = (
            array
            for path in tmp_path.rglob("*.npz")
            if path.stat().st_size
            for array in np.load(path).values()
        )
        return sum(len(array) for array in arrays if array.shape[1:] == X.shape[1:])

    seen, finish = [], Workspace.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "finish", lambda self: (seen.append(inputs()), finish(self)))
        KINDS[kind](tmp_path)
    assert seen[0] >= len(X) and inputs() == 0


def test_other_attacks_than_the_folders_do_their_work_again(tmp_path, monkeypatch):
    with watching() as first:
        result = KINDS["curve"](tmp_path)
    with watching() as replayed:
        assert KINDS["curve"](tmp_path) == result
    monkeypatch.setattr(fingerprint, "of_attacks", lambda: "stronger")
    with watching() as again:
        assert KINDS["curve"](tmp_path) == result
    # All but the manifest and the data's digest.
    assert (len(replayed), len(again)) == (0, len(first) - 2)


def test_any_edit_to_an_attack_changes_the_fingerprint(tmp_path, monkeypatch):
    package = Path(swat_tf.__file__).parent.copy(tmp_path / "swat_tf")
    monkeypatch.setattr(fingerprint, "__file__", str(package / "storage" / "fingerprint.py"))
    digests = {fingerprint.of_attacks.__wrapped__()}
    assert digests == {fingerprint.of_attacks()}
    for name in ("attacks/apgd", "classifiers/straight_through", "core/ball", "evaluation/suites", "session"):
        with (package / f"{name}.py").open("a") as file:
            file.write("#")
        digests.add(fingerprint.of_attacks.__wrapped__())
    assert len(digests) == 6


def released_search(folder, **options):
    return swat_tf.tune(build, X, Y, epsilon=EPSILON, epochs=1, method="natural", directory=folder, **options)


def released_comparison(folder):
    options = {
        "epochs": 1,
        "methods": ["natural"],
        "attacks": "quick",
        "curve": False,
        "directory": folder,
        "seed": None,
    }
    return swat_tf.compare(
        build, X, Y, test_data=(problem.X[200:220], problem.Y[200:220]), epsilon=EPSILON, **options
    )


@pytest.mark.parametrize("kind", ["search", "comparison"])
def test_released_models_are_attacked_again_once_and_not_trained_again(kind, tmp_path, monkeypatch):
    folder, clean = (RELEASED / kind).copy(tmp_path / kind), []

    def stronger(model, test, *_):
        clean.append(problem.exact_accuracy(model, *test, 0))
        return Measurement(clean_accuracy=0.5, fgsm_accuracy=0.5, robust_accuracy=0.125)

    monkeypatch.setattr("swat_tf.experiments.measuring.measure", stronger)
    stored = swat_tf.results.load(folder / f"{kind}.json").records[0].measurement
    weights = {name: file for name, file in snapshot(folder).items() if name.endswith(".h5")}
    for _ in range(2):
        result = released_search(folder, max_trials=1) if kind == "search" else released_comparison(folder)
        assert result.records[0].measurement.robust_accuracy == 0.125
    assert clean == [stored.clean_accuracy] and weights.items() <= snapshot(folder).items()
    assert swat_tf.results.load(folder / f"{kind}.json").records == result.records


@kinds.closed_form()
def test_a_search_goes_on_with_the_defaults_that_it_began_with(tmp_path, monkeypatch):
    def first_rate(folder, **options):
        return (
            released_search(folder, **{"max_trials": 1} | options).records[0].hyperparameters["learning_rate"]
        )

    old = (RELEASED / "search").copy(tmp_path / "old")
    with pytest.raises(ValueError, match="differs in optimizer"):
        first_rate(old, learning_rate=0.006)
    assert first_rate(old, max_trials=2) == 0.003
    assert first_rate(tmp_path / "new") == 0.01

    later = WarmCosineAdam(0.02)
    monkeypatch.setattr(Preset, "optimizer", later)
    monkeypatch.setitem(Preset.__init__.__kwdefaults__, "optimizer", later)
    assert first_rate(tmp_path / "new") == 0.01


def test_a_released_run_of_the_default_recipe_goes_on_at_its_own_rate(tmp_path):
    def train(folder, **changes):
        data = swat_tf.data.Data((X, Y), None, bounds=(0.0, 1.0))
        preset = swat_tf.presets.default(data, EPSILON).replace(epochs=2, method="natural", **changes)
        model = preset.build_model(data, build(), seed=0)
        epochs = model.fit(X, Y, 128, 2, verbose=0, directory=(RELEASED / "training").copy(folder)).epoch
        return epochs, model.classifier.get_weights()[0].tolist()

    resumed = train(tmp_path / "default")
    assert resumed[0] == [1] and resumed == train(tmp_path / "stated", learning_rate=0.003)
    with pytest.raises(ValueError, match="differs in optimizer"):
        train(tmp_path / "other", learning_rate=0.006)
