import concurrent.futures
import json
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf import classifiers
from swat_tf.core.threat import Threat
from swat_tf.storage.exports import Metadata
from tests.support import linear_model, linear_problem, two_replicas, without_gradient

WEIGHTS, BIASES, X, Y = linear_problem(count=20)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "export"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def logits_of(model, x=X, **options):
    classifier = classifiers.load(model, **options)
    classifier.prepare(x.shape[1:])
    return classifier.logits(x).numpy()


def run_python(code, *arguments, prefix=()):
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_the_signatures_give_the_outputs_the_logits_and_the_gradient(tmp_path, capsys):
    model = linear_model(WEIGHTS, BIASES, "softmax")
    path = swat_tf.export(model, tmp_path / "m", gradients=True)
    assert capsys.readouterr() == ("", "")
    assert path == tmp_path / "m" / "1"

    loaded = tf.saved_model.load(path)
    weights = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
    own = loaded.signatures["serving_default"](inputs=X)
    assert list(own) == ["outputs"]
    np.testing.assert_allclose(own["outputs"], model(X), atol=1e-6)
    np.testing.assert_allclose(
        loaded.signatures["logits"](inputs=X)["logits"], X @ WEIGHTS + BIASES, atol=1e-5
    )
    reply = loaded.signatures["gradients"](inputs=X, logit_weights=weights)
    np.testing.assert_allclose(reply["gradients"], weights @ WEIGHTS.T, atol=1e-5)


def test_a_default_export_has_no_gradient_signature_and_no_local_path(tmp_path):
    path = swat_tf.export(linear_model(WEIGHTS, BIASES), tmp_path)
    assert set(tf.saved_model.load(path).signatures) == {"serving_default", "logits", "swat_tf_metadata"}
    stored = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    for folder in (tmp_path, Path(swat_tf.__file__).parent, Path(keras.__file__).parent):
        assert str(folder).encode() not in stored


def test_a_wrappers_threat_and_classes_are_recorded(tmp_path):
    wrapper = swat_tf.AdversarialModel(linear_model(WEIGHTS, BIASES), 0.5, norm="l2", bounds=None)
    path = swat_tf.export(wrapper, tmp_path, class_names=list("dcba"), details={"score": 0.5})
    for model in (path, tf.saved_model.load(path)):
        metadata = classifiers.load(model).metadata
        assert (metadata.threat, metadata.class_names) == (Threat(0.5, "l2", None), tuple("dcba"))
        assert metadata.details["score"] == 0.5


def test_a_parent_folder_is_pinned_to_its_newest_version(tmp_path):
    (FIXTURE / "1").copy(tmp_path / "9")
    assert swat_tf.export(linear_model(2 * WEIGHTS, BIASES), tmp_path).name == "10"
    newest = classifiers.load(tmp_path)
    swat_tf.export(linear_model(3 * WEIGHTS, BIASES), tmp_path)

    assert newest.version == 10
    np.testing.assert_allclose(logits_of(newest), X @ (2 * WEIGHTS) + BIASES, atol=1e-5)
    np.testing.assert_allclose(logits_of(tmp_path, version=9), X @ WEIGHTS + BIASES, atol=1e-5)
    assert newest.fingerprint() == classifiers.load(tmp_path / "10").fingerprint()
    assert newest.fingerprint() != classifiers.load(tmp_path).fingerprint()


def test_the_stored_format_still_opens():
    classifier = classifiers.load(FIXTURE)
    assert classifier.metadata == Metadata(Threat(0.5, "l2", (-1, 2)), tuple("abcd"), {"method": "swat"})
    np.testing.assert_allclose(logits_of(classifier), X @ WEIGHTS + BIASES, atol=1e-5)


def test_a_newer_format_is_refused(tmp_path):
    record = (FIXTURE / "1").copy(tmp_path / "1") / "assets.extra" / "swat_tf.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade swat-tf"):
        classifiers.load(tmp_path)


def test_exports_at_once_get_a_version_each(tmp_path):
    models = [linear_model(scale * WEIGHTS, BIASES) for scale in (1, 2, 3)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        paths = list(pool.map(lambda model: swat_tf.export(model, tmp_path), models))
    assert names_in(tmp_path) == ["1", "2", "3"]
    for model, path in zip(models, paths, strict=True):
        np.testing.assert_allclose(logits_of(path), model(X), atol=1e-5)


def test_an_export_that_loses_the_race_for_a_number_takes_the_next(tmp_path, monkeypatch):
    rename = Path.rename

    def after_a_rival(source, target):
        if target.name == "1":
            (FIXTURE / "1").copy(target)
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", after_a_rival)
    assert swat_tf.export(linear_model(WEIGHTS, BIASES), tmp_path).name == "2"
    assert classifiers.load(tmp_path / "1").metadata.class_names == tuple("abcd")


def test_a_killed_export_leaves_no_version_and_an_export_loads_without_this_package(tmp_path):
    (FIXTURE / "1").copy(tmp_path / "1")
    path = swat_tf.export(linear_model(WEIGHTS, BIASES), tmp_path, gradients=True)
    killed = run_python(
        """
        import os, signal, sys, tensorflow as tf
        loaded = tf.saved_model.load(sys.argv[2])
        print(loaded.signatures["logits"](inputs=tf.zeros([1, 12]))["logits"].numpy()[0].tolist(), flush=True)
        assert "swat_tf" not in sys.modules

        import swat_tf
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        swat_tf.export(loaded, sys.argv[1])
        """,
        tmp_path,
        path,
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    np.testing.assert_allclose(json.loads(killed.stdout), BIASES)
    assert list(tmp_path.glob(".partial-*/*/saved_model.pb"))
    assert classifiers.load(tmp_path).version == 2

    swat_tf.export(linear_model(WEIGHTS, BIASES), tmp_path)
    assert names_in(tmp_path) == ["1", "2", "3"]


def test_a_full_disk_leaves_the_last_version_whole(tmp_path):
    on_small_disk = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=256k none "$0" && exec "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("This system doesn't let a process make a small disk of its own.")
    finished = run_python(
        """
        import errno, os, sys, keras, pytest, swat_tf
        folder = sys.argv[1]
        model = lambda inputs: keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(4)])
        swat_tf.export(model(10), folder)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            swat_tf.export(model(100_000), folder)
        assert os.listdir(folder) == ["1"]
        assert swat_tf.classifiers.load(folder).input_shape == (10,)
        assert swat_tf.export(model(10), folder).name == "2"
        """,
        tmp_path,
        prefix=on_small_disk,
    )
    assert finished.returncode == 0, finished.stderr


def test_a_model_made_under_a_strategy_exports_its_weights_once(tmp_path):
    with two_replicas().scope():
        model = keras.Sequential(
            [keras.Input((12,)), keras.layers.BatchNormalization(), linear_model(WEIGHTS, BIASES, "softmax")]
        )
        path = swat_tf.export(model, tmp_path, gradients=True)
    np.testing.assert_allclose(logits_of(path), X / np.sqrt(1.001) @ WEIGHTS + BIASES, atol=1e-5)
    for each in (path, swat_tf.export(model, tmp_path)):
        stored = tf.train.list_variables(str(each / "variables" / "variables"))
        assert sum(np.prod(shape) for _, shape in stored if shape) == model.count_params()


def test_axes_that_the_model_leaves_open_stay_open(tmp_path):
    pooled = [keras.layers.GlobalAveragePooling1D(), linear_model(WEIGHTS, BIASES, "softmax")]
    path = swat_tf.export(keras.Sequential([keras.Input((None, 12)), *pooled]), tmp_path)
    sequences = X.reshape(4, 5, 12)
    np.testing.assert_allclose(logits_of(path, sequences), sequences.mean(1) @ WEIGHTS + BIASES, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (lambda: linear_model(WEIGHTS, BIASES), {"class_names": ["a", "b"]}, "4 different names"),
        (lambda: linear_model(WEIGHTS, BIASES), {"input_shape": (5,)}, "takes examples of shape"),
        (lambda: linear_model(WEIGHTS, BIASES), {"details": {"a": object()}}, "fit for JSON"),
        (lambda: linear_model(WEIGHTS * np.nan, BIASES), {}, "NaN"),
        (lambda: tf.square, {}, "input_shape"),
        (lambda: keras.Sequential([keras.layers.Dense(2)]), {"input_shape": (5,)}, "no weights yet"),
        (lambda: without_gradient, {"input_shape": (5,), "gradients": True}, "no gradient"),
    ],
)
def test_a_bad_export_is_refused_and_writes_nothing(model, arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        swat_tf.export(model(), tmp_path / "m", **arguments)
    assert names_in(tmp_path) == []
