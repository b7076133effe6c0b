"""TensorFlow Lite and ONNX files and NumPy functions, alone and with a twin."""

import json
import warnings

import keras
import numpy as np
import onnx
import pytest
import scipy.special
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

import swat_tf
from swat_tf.attacks import FiniteDifferences, Square
from swat_tf_cli import app
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem(count=60)
EPSILON = 0.02
DISTANCES = distance_to_boundary(WEIGHTS, BIASES, X, Y)
TWIN = linear_model(WEIGHTS, BIASES)


def in_numpy(x):
    return scipy.special.softmax(np.asarray(x) @ WEIGHTS + BIASES, axis=1)


def attacked(model, x=X, y=Y, **options):
    return swat_tf.evaluate(model, x, y, **{"epsilon": EPSILON, "attacks": "quick", **options})


def write_onnx(path, shape):
    """The linear model, on examples of that shape."""
    make = onnx.helper
    nodes = [make.make_node("Flatten", ["x"], ["flat"]), make.make_node("Gemm", ["flat", "w", "b"], ["z"])]
    x, z = (make.make_tensor_value_info(*each) for each in (("x", 1, shape), ("z", 1, [shape[0], 4])))
    weights = [onnx.numpy_helper.from_array(WEIGHTS, "w"), onnx.numpy_helper.from_array(BIASES, "b")]
    graph = make.make_graph(nodes, "linear", [x], [z], weights)
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9), path)
    return path


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    """An export, and its copy with 8-bit weights, inputs and outputs."""
    folder = tmp_path_factory.mktemp("int8")
    wrapper = swat_tf.AdversarialModel(linear_model(WEIGHTS, BIASES, "softmax"), EPSILON, class_names="dcba")
    export = swat_tf.export(wrapper, folder / "export")
    converter = tf.lite.TFLiteConverter.from_saved_model(str(export), signature_keys=["serving_default"])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([row[None]] for row in np.float32([*X, [0] * 12, [1] * 12]))
    converter.inference_input_type = converter.inference_output_type = tf.int8
    (folder / "model.tflite").write_bytes(converter.convert())
    return folder / "model.tflite", export


def is_right_in_the_runtime(path, x):
    runner = Interpreter(model_path=str(path)).get_signature_runner()
    scale, zero = runner.get_input_details()["inputs"]["quantization"]
    scores = runner(inputs=np.rint(x / scale + zero).astype("int8"))["outputs"]
    return (scores >= scores[np.arange(len(Y)), Y, None]).sum(axis=1) == 1


def test_a_numpy_function_with_its_twin_gets_the_closed_form():
    result = attacked(in_numpy, transfer_from=TWIN, attacks="standard")
    assert np.array_equal(result.robust, DISTANCES > EPSILON)
    assert result.reliable and "A twin gave the gradients" in result.notes[0]


def test_without_a_twin_the_result_is_incomplete():
    result = attacked(in_numpy, attacks=[Square(50)])
    assert result.clean_accuracy == 1 and np.all(result.robust[DISTANCES > EPSILON])
    assert (result.complete, result.doubts) == (False, ["no-gradients"])


def test_a_model_that_only_agrees_on_clean_examples_is_no_twin():
    # The last feature is the same in every example, and only the deployed model minds it.
    x = np.concatenate([X, np.full((len(X), 1), 0.5, "float32")], axis=1)
    extra = np.float32([[8, -8, 8, -8]])
    blind = linear_model(np.concatenate([WEIGHTS, 0 * extra]), BIASES)
    sharp = linear_model(np.concatenate([WEIGHTS, 0.01 * extra]), BIASES - 0.005 * extra[0])
    weights, biases = np.concatenate([WEIGHTS, extra]), BIASES - 0.5 * extra[0]
    for twin in (blind, sharp):
        result = attacked(lambda x: np.asarray(x) @ weights + biases, x, transfer_from=twin)
        assert not result.complete and "no twin" in result.notes[0]


def test_a_slope_that_is_spread_over_a_whole_image_is_seen():
    rng, size, y = np.random.default_rng(0), 3072, np.arange(16) % 2
    x = np.float32(0.4 + 0.2 * y[:, None] + rng.normal(0, 0.002, (16, size)))
    shared, hidden = np.full(size, 80 / size), rng.permutation([-300 / size, 300 / size] * (size // 2))
    own, twins = (np.float32([0 * slope, slope]).T for slope in (shared + hidden, shared))
    biases = np.float32([0, -40])
    assert np.all(distance_to_boundary(own, biases, x, y) < 8 / 255)
    twin, few = linear_model(twins, biases), [Square(2), FiniteDifferences(8)]
    result = attacked(
        lambda x: np.asarray(x) @ own + biases, x, y, epsilon=8 / 255, attacks=few, transfer_from=twin
    )
    assert not result.complete and "changes that the other ignores" in str(result.notes)


def test_a_files_default_signature_is_used_and_its_range_is_checked(tmp_path):
    archive, spec = keras.export.ExportArchive(), [tf.TensorSpec([1, 12])]
    archive.track(TWIN)
    archive.add_endpoint("aux", lambda x: -TWIN(x), spec)
    archive.add_endpoint("serving_default", lambda x: TWIN(x), spec)
    archive.write_out(str(tmp_path / "export"), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "export"))
    (tmp_path / "two.tflite").write_bytes(converter.convert())
    for signature, sign in ((None, 1), ("aux", -1)):
        classifier = swat_tf.classifiers.load(tmp_path / "two.tflite", signature=signature)
        classifier.prepare((12,))
        assert np.allclose(classifier.logits(X), sign * (X @ WEIGHTS + BIASES), atol=1e-5)

    # A file that is made from a function has no signature.
    function = tf.function(lambda x: (x / 255) @ tf.constant(WEIGHTS)).get_concrete_function(*spec)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([np.float32([[end] * 12])] for end in (0, 255))
    converter.inference_input_type = tf.uint8
    (tmp_path / "levels.tflite").write_bytes(converter.convert())
    with pytest.raises(ValueError, match="takes inputs from 0 to 255"):
        attacked(tmp_path / "levels.tflite")


def test_every_answer_is_the_deployed_models_own():
    # It leans to class 0 by too little to stop being a twin.
    biases = BIASES + np.float32([0.03, 0, 0, 0])
    expected = distance_to_boundary(WEIGHTS, biases, X, Y) > EPSILON
    assert not np.array_equal(expected, DISTANCES > EPSILON)
    result = attacked(lambda x: np.asarray(x) @ WEIGHTS + biases, transfer_from=TWIN)
    assert result.complete and np.array_equal(result.robust, expected)


def test_an_int8_file_is_judged_by_its_runtime(int8):
    path, export = int8
    result = attacked(path, transfer_from=export)
    assert result.complete and result.class_names == tuple("dcba")
    assert np.array_equal(result.correct, is_right_in_the_runtime(path, X))
    assert np.array_equal(result.robust, is_right_in_the_runtime(path, result.adversarial_examples))
    clear = np.abs(DISTANCES - EPSILON) > 0.003  # Rounding moves the boundary a little.
    assert np.array_equal(result.robust[clear], DISTANCES[clear] > EPSILON)


def test_the_command_reads_the_data_as_the_twin_records(int8, tmp_path):
    np.savez(tmp_path / "data.npz", x_test=X, y_test=np.array(list("dcba"))[Y])
    arguments = [int8[0], "--transfer-from", int8[1], "--data", tmp_path / "data.npz", "--attacks", "quick"]
    outcome = CliRunner().invoke(app, ["evaluate", *map(str, arguments), "--json"])
    result = json.loads(outcome.stdout)
    assert result["epsilon"] == EPSILON and result["complete"]
    assert result["correct"] == list(is_right_in_the_runtime(int8[0], X))


@pytest.mark.parametrize("batch", ["any", 7])
def test_an_onnx_file_gets_the_closed_form(batch, tmp_path):
    result = attacked(write_onnx(tmp_path / "model.onnx", [batch, 12]), transfer_from=TWIN)
    assert result.complete and np.array_equal(result.robust, DISTANCES > EPSILON)


def test_images_go_to_an_onnx_file_with_the_channels_first_and_preprocessed(tmp_path):
    path, first = write_onnx(tmp_path / "model.onnx", ["any", 3, 2, 2]), X.reshape(-1, 3, 2, 2)
    mean, deviation = np.float32([0.1, 0.2, 0.3]), np.float32([0.5, 0.4, 0.3])
    pixels = np.moveaxis(first, 1, -1) * deviation + mean
    for x, options in ((first, {}), (pixels, {"preprocessing": (mean, deviation)})):
        classifier = swat_tf.classifiers.load(path, **options)
        classifier.prepare(x.shape[1:])
        assert np.allclose(classifier.logits(x), X @ WEIGHTS + BIASES, atol=1e-5)


def test_scikit_learn_and_keras_predict_work_as_functions():
    with warnings.catch_warnings(action="ignore"):
        fitted = LogisticRegression(C=1e3).fit(X, Y)
    weights, biases = fitted.coef_.T.astype("float32"), fitted.intercept_.astype("float32")
    twin = linear_model(weights, biases)
    for function in (fitted.predict_proba, lambda x: twin.predict_on_batch(x)):
        result = attacked(function, transfer_from=twin)
        assert np.array_equal(result.robust, distance_to_boundary(weights, biases, X, Y) > EPSILON)


def test_a_functions_own_error_comes_out_of_an_attack():
    def tires(x):
        if np.isin(x, X).mean() < 0.5 and len(x) > 16:
            raise LookupError("Out of order.")
        return in_numpy(x)

    with pytest.raises(LookupError, match="Out of order"):
        attacked(tires)


@pytest.mark.parametrize("name", ["model.tflite", "model.onnx"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(b"This is no model at all.")
    with pytest.raises(ValueError, match=f"Can't open .*{name} as an? (TensorFlow Lite|ONNX) model"):
        attacked(tmp_path / name)


def test_what_runs_outside_tensorflow_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="runs in TensorFlow"):
        swat_tf.export(in_numpy, tmp_path, input_shape=(12,))
