"""Models that preprocess in `predict`, expect preprocessing, or come from a preset."""

import json
import os
import subprocess
import sys

import keras
import keras_hub
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images
from typer.testing import CliRunner

import swat_tf
from swat_tf import pretrained
from swat_tf.attacks import PGD
from swat_tf_cli import app
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=40)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3)).astype("float32")


def logits_of(model, x, **options):
    classifier = swat_tf.classifiers.load(model, **options)
    classifier.prepare(x.shape[1:])
    return np.asarray(classifier.logits(x))


def command(*arguments):
    outcome = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert outcome.exit_code == 0, (outcome.output, outcome.exception)
    return json.loads(outcome.stdout)


def write_folder(folder, images, names):
    for number, (image, name) in enumerate(zip(images, names, strict=True)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.astype("uint8")).save(folder / name / f"{number:03}.png")
    return folder


def small_task():
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter((8, 8), scale=[1 / 58, 1 / 57, 1 / 56], offset=-2.0)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor=preprocessor)


def on_images(*first):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((8, 8, 3)), *first, keras.layers.Flatten(), keras.layers.Dense(3)])


def test_a_hub_task_is_attacked_trained_and_exported_as_it_predicts(tmp_path):
    task = small_task()
    expected = task.predict(PIXELS, verbose=0)
    with pytest.raises(ValueError, match=r"ResNetImageConverter.*0 to 255"):
        swat_tf.evaluate(task, PIXELS / 255, expected.argmax(1), epsilon=0.01)
    result = swat_tf.evaluate(task, PIXELS, expected.argmax(1), epsilon=8, bounds=(0, 255), attacks=[PGD(3)])
    assert np.allclose(result.clean_logits, expected, atol=1e-5)
    assert np.allclose(result.adversarial_logits, task.predict(result.adversarial_examples), atol=1e-5)

    model = swat_tf.AdversarialModel(task, 8, bounds=(0, 255))
    model.compile()
    model.fit(PIXELS, expected.argmax(1), verbose=0, directory=tmp_path / "run")
    trained = task.predict(PIXELS, verbose=0)
    assert np.allclose(model.predict(PIXELS, verbose=0), trained, atol=1e-5)
    assert np.allclose(logits_of(swat_tf.export(model, tmp_path), PIXELS), trained, atol=1e-5)


@pytest.mark.parametrize(
    ("step", "is_refused"),
    [
        (lambda model, x: model(x - 0.5), True),
        (lambda model, x: keras.ops.argmin(model(x), axis=1), True),
        (lambda model, x: keras.ops.softmax(model(x)), False),
        (lambda model, x: keras.ops.argmax(model(x), axis=1), False),
    ],
)
def test_a_predict_that_differs_is_refused_by_name(step, is_refused, tmp_path):
    class Shifted(keras.Sequential):
        def predict_step(self, data):
            return step(self, keras.utils.unpack_x_y_sample_weight(data)[0])

    model = Shifted([keras.Input((12,)), *linear_model(WEIGHTS, BIASES).layers])
    if not is_refused:
        result = swat_tf.evaluate(model, X, Y, epsilon=0.02, attacks="quick")
        assert np.array_equal(result.robust, distance_to_boundary(WEIGHTS, BIASES, X, Y) > 0.02)
        return
    wrapper = swat_tf.AdversarialModel(model, 0.02)
    wrapper.compile()
    for call in (
        lambda: swat_tf.evaluate(model, X, Y, epsilon=0.02),
        lambda: swat_tf.export(model, tmp_path),
        lambda: wrapper.fit(X, Y),
    ):
        with pytest.raises(ValueError, match="Shifted has its own `predict_step`"):
            call()


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("resnet50", "resnet50"),
        ("caffe", "vgg16"),
        ("ResNet50V2", "resnet_v2"),
        ("mobilenet-v2", "mobilenet_v2"),
        ("DenseNet121", "densenet"),
        ("efficientnet", "efficientnet"),
        (((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "densenet"),
        ((127.5, 127.5), "xception"),
    ],
)
def test_named_preprocessing_equals_that_of_keras(name, family, tmp_path):
    model = on_images()
    expected = model(getattr(keras.applications, family).preprocess_input(PIXELS.copy()))
    pretrained.with_preprocessing(model, name).save(tmp_path / "folded.keras")
    for found in (
        logits_of(tmp_path / "folded.keras", PIXELS / 255),
        logits_of(model, PIXELS / 255, preprocessing=name),
    ):
        assert np.allclose(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("bad", ["resnet9000", (0.5, 0), (0.5,), ([0.5] * 2, 1)])
def test_bad_preprocessing_is_refused(bad):
    with pytest.raises(ValueError, match="`preprocessing`"):
        pretrained.with_preprocessing(on_images(), bad)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: keras.layers.Rescaling([1 / 255] * 3),
        lambda: keras.layers.Rescaling([1 / 58.4, 1 / 57.1, 1 / 57.4], -2),
        lambda: keras.layers.Normalization(mean=[124, 116, 104], variance=[58.0**2] * 3),
    ],
)
def test_a_model_that_takes_grey_levels_is_not_given_fractions(layer):
    model = on_images(layer())
    with pytest.raises(ValueError, match="0 to 255"):
        swat_tf.classifiers.load(model).check_default_bounds()
    swat_tf.classifiers.load(pretrained.with_preprocessing(model, "efficientnet")).check_default_bounds()


def test_preprocessing_is_for_fractions_only():
    with pytest.raises(ValueError, match="takes pixels from 0 to 1"):
        swat_tf.evaluate(on_images(), PIXELS, [0] * 12, epsilon=8, bounds=(0, 255), preprocessing="tf")


def test_accuracy_near_chance_fails_the_gate():
    model = linear_model(WEIGHTS, BIASES)
    result = swat_tf.evaluate(model, X / 255, Y, epsilon=1e-5, attacks="quick")
    assert "near-chance" in result.doubts and "`preprocessing`" in result.gate(0.0).reason
    assert not result.gate(0.0) and swat_tf.evaluate(model, X, Y, epsilon=1e-5, attacks="quick").gate(0.9)


def test_the_command_fine_tunes_a_local_preset(tmp_path):
    task = small_task()
    task.save_to_preset(str(tmp_path / "preset"))
    photos = np.concatenate([PIXELS, PIXELS[:, ::-1]], axis=2)
    for part in ("train", "test"):
        write_folder(tmp_path / "photos" / part, photos, ["cat", "cat", "dog"] * 4)
    found = command(
        *(
            "train",
            "--data",
            tmp_path / "photos",
            "--model",
            tmp_path / "preset",
            "--output",
            tmp_path / "out",
        ),
        *("--epsilon", "2/255", "--epochs", 2, "--freeze", 1, "--class-weight", "balanced", "--keep-best"),
    )
    assert len(found["history"]["val_robust_accuracy"]) == 2
    export = swat_tf.classifiers.load(found["path"])
    assert export.metadata.details["crop"] == 1 and export.metadata.class_names == ("cat", "dog")
    # With the backbone frozen, the export's logits are linear in the task's own features.
    many = np.random.default_rng(1).integers(0, 256, (90, 8, 8, 3)).astype("float32")
    features = np.asarray(task.pooler(task.backbone(task.preprocessor(many))))
    features, logits = np.c_[features, np.ones(90)], logits_of(export, many / 255)
    assert np.allclose(features @ np.linalg.lstsq(features, logits)[0], logits, atol=1e-4)


def test_the_command_folds_preprocessing_in_and_imports_custom_layers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    code = "import keras\nclass Tenth(keras.Layer):\n    def call(self, x):\n        return x / 10\n"
    (tmp_path / "my_layers.py").write_text(code)
    model = on_images(__import__("my_layers").Tenth())
    model.save("mine.keras")
    for part in ("train", "test"):
        write_folder(tmp_path / "photos" / part, PIXELS, "abc" * 4)
    arguments = [
        "train",
        "--data",
        "photos",
        "--model",
        "mine.keras",
        "--epsilon",
        "2/255",
        "--output",
        "out",
    ]
    assert "--import" in CliRunner().invoke(app, arguments).stderr
    own = ("--import", "my_layers", "--preprocessing", "vgg16")
    found = command(*arguments, *own, "--epochs", 1, "--learning-rate", 0)
    expected = model(keras.applications.vgg16.preprocess_input(PIXELS.copy()))
    assert np.allclose(logits_of(found["path"], PIXELS / 255), expected, atol=1e-3)


def test_resnet_18_from_hugging_face_answers_as_it_does_itself(tmp_path):
    preset = "hf://timm/resnet18.a1_in1k"
    photos = load_sample_images().images
    expected = keras_hub.models.ImageClassifier.from_preset(preset).predict(np.float32(photos), verbose=0)
    second_best = np.argsort(expected[1])[-2]
    names = [f"n{number:08} thing {number}, item {number}" for number in range(1000)]
    (tmp_path / "classes.txt").write_text("\n".join(names))
    write_folder(tmp_path / "photos", photos, [f"Item_{expected[0].argmax()}", f"n{second_best:08}"])
    found = command(
        *("evaluate", preset, "--data", tmp_path / "photos", "--class-names", tmp_path / "classes.txt"),
        *("--epsilon", 0, "--attacks", "quick", "--top-k", 2, "--labels"),
    )
    assert found["predictions"] == list(expected.argmax(axis=1))
    assert (found["clean_accuracy"], found["top_k_accuracy"]) == (0.5, 1)


def test_freezing_goes_by_share_and_spares_the_head():
    inner = keras.Sequential([keras.layers.Dense(2) for _ in range(4)])
    model = keras.Sequential([keras.Input((2,)), inner, keras.layers.Dense(2)])
    assert [layer.trainable for layer in pretrained.freeze(model, 0.5).layers[0].layers] == [0, 0, 1, 1]
    assert pretrained.freeze(model).trainable_weights == model.layers[-1].weights


def test_another_back_end_is_named():
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    code = "import keras; keras.backend.backend = lambda: 'jax'; import swat_tf"
    failed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "set to jax. Set KERAS_BACKEND=tensorflow" in failed.stderr


def with_trained_kernel(size):
    """Its inner kernel has one large singular value, as random draws don't."""
    layers = [keras.layers.Dense(12, use_bias=False), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input((12,)), *layers])
    kernel = 1 + np.random.default_rng(0).normal(0, 0.5, (12, 12))
    model.set_weights([size * kernel, WEIGHTS / size, BIASES])
    return model


def test_a_pretrained_network_gets_its_own_defaults_and_a_folder_keeps_them(tmp_path):
    def settings(model):
        return model.method.warmup, model.method.clean_weight

    preset = swat_tf.presets.Preset(name="test", data=None, epsilon=0.02, epochs=4, batch_size=10)
    data = swat_tf.data.Data((X, Y), None)
    for _ in range(2):
        model = preset.build_model(data, with_trained_kernel(1))
        preset.fit(model, X, Y, directory=tmp_path, verbose=0)
        assert settings(model) == (0.5, 0.5) and model.progress.warmup_steps.numpy() == 8
    assert settings(preset.replace(network="mlp").build_model(data)) == (0.05, 0)
    given = swat_tf.methods.SWAT(warmup=0.05)
    assert settings(swat_tf.AdversarialModel(with_trained_kernel(1), 0.02, method=given)) == (0.05, 0.5)


def test_a_pretrained_kernel_moves_in_proportion_to_its_size():
    moves = []
    for size in (1, 10):
        model = swat_tf.AdversarialModel(with_trained_kernel(size), 0.02, method="natural")
        before = model.classifier.get_weights()[0]
        model.compile()
        model.fit(X, Y, verbose=0)
        moves.append(np.linalg.norm(model.classifier.get_weights()[0] - before) / np.linalg.norm(before))
    assert moves[0] == pytest.approx(moves[1], rel=0.05) and 0.003 < moves[0] < 0.03
