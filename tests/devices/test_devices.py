"""What must hold on a GPU, as nearly as a CPU can show it."""

import tomllib
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from swat_tf import session
from swat_tf.attacks import PGD
from swat_tf.classifiers import traces
from swat_tf.core import devices
from swat_tf.tf_compat import rewriting
from swat_tf.tuning import search
from swat_tf_cli import measuring, setup
from tests.devices import agreement
from tests.devices.graphs import host_only, step_of
from tests.support import distance_to_boundary, linear_model, linear_problem, two_replicas
from tests.training.builders import X, Y, mlp, wrap

WEIGHTS, BIASES, INPUTS, LABELS = linear_problem(count=60)
ROBUST = distance_to_boundary(WEIGHTS, BIASES, INPUTS, LABELS) > 0.03


def attacked(model, **options):
    return swat_tf.evaluate(model, INPUTS, LABELS, epsilon=0.03, attacks=[PGD(5, targets=3)], **options)


def attack_graphs():
    return list(traces._latest[0][1]._traced.values())


def test_swat_under_xla_on_two_replicas_agrees_and_makes_four_collective_calls():
    model = agreement.check_training("swat", two_replicas())
    assert agreement.compiled_gradients(model) == 2 * len(["attack", "probe", "clean", "adversarial"])
    assert agreement.collective_calls(model) == 4


def test_uint8_labels_from_a_dataset_train_on_two_replicas():
    def trained(labels):
        with two_replicas().scope():
            model = wrap(mlp(), "natural")
        return model.fit(tf.data.Dataset.from_tensor_slices((X, labels)).batch(8), verbose=0).history

    assert trained(Y.astype("uint8")) == trained(Y)


@pytest.mark.parametrize("obstacle", ["none", "nearest", "text labels"])
def test_where_keras_turns_xla_on_it_stays_only_if_it_works(obstacle, monkeypatch):
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda _: True)
    resizing = keras.layers.Resizing(4, 5, "nearest" if obstacle == "nearest" else "bilinear")
    classifier = mlp(keras.layers.Reshape((2, 4, 1)), resizing, keras.layers.Flatten())
    model = wrap(classifier, options={"class_names": list("abc")})
    labels = np.array(list("abc"))[Y] if obstacle == "text labels" else Y
    history = model.fit(tf.data.Dataset.from_tensor_slices((X, labels)).batch(33), verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert model.jit_compile == (obstacle == "none")


def test_on_a_gpu_attacks_use_xla_and_larger_batches_unless_xla_fails(monkeypatch):
    def is_compiled():
        graphs = (each.graph.as_graph_def() for each in attack_graphs())
        return any(node.attr["_XlaMustCompile"].b for graph in graphs for node in rewriting.all_nodes(graph))

    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    assert attacked(linear_model(WEIGHTS, BIASES)).robust.tolist() == ROBUST.tolist()
    assert is_compiled()
    assert traces._latest[0][1].clear_lead == pytest.approx(2e-4)
    resizing = [
        keras.layers.Reshape((3, 4, 1)),
        keras.layers.Resizing(3, 4, "nearest"),
        keras.layers.Flatten(),
    ]
    unsuited = keras.Sequential([keras.Input((12,)), *resizing, linear_model(WEIGHTS, BIASES)])
    assert attacked(unsuited).robust.tolist() == ROBUST.tolist()
    assert not is_compiled()
    with pytest.raises(ValueError, match="XLA can't run"):
        attacked(unsuited, jit_compile=True)
    assert [session.default_batch_size((224, 224, 3), on_gpu) for on_gpu in (False, True)] == [8, 64]


def test_the_switch_reaches_the_model_and_a_saved_model_keeps_the_choice(tmp_path):
    mlp().save(tmp_path / "plain.keras")
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    for given in (True, False):
        request = measuring.Request(model=str(tmp_path / "plain.keras"), data="", xla=given)
        assert measuring.open_model(request).jit_compile is given
        job = setup.prepare(setup.Request(data=str(tmp_path / "data.npz"), epsilon="0.1", xla=given))
        assert job.preset.build_model(job.data).jit_compile is given
    wrap(mlp()).save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").xla_choice == "auto"


def test_batches_are_halved_until_they_fit_in_memory():
    sizes = []

    def small_memory(x):
        sizes.append(len(x))
        if len(x) > 16:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return x @ WEIGHTS + BIASES

    attacks = [swat_tf.attacks.FiniteDifferences(100, max_cells=12)]
    expected = swat_tf.evaluate(
        lambda x: np.asarray(x) @ WEIGHTS + BIASES, INPUTS, LABELS, epsilon=0.03, attacks=attacks
    )
    result = swat_tf.evaluate(
        lambda x: small_memory(np.asarray(x)), INPUTS, LABELS, epsilon=0.03, attacks=attacks
    )
    assert max(sizes) > 16 >= sizes[-1]
    assert result.robust.tolist() == expected.robust.tolist()


def test_certify_fills_its_batches_and_gives_the_same_votes():
    def run(batch_size):
        sizes = []

        def model(x):
            sizes.append(len(np.asarray(x)))
            return x @ WEIGHTS + BIASES

        found = swat_tf.certify(model, INPUTS[:5], LABELS[:5], sigma=0.1, draws=1500, batch_size=batch_size)
        return max(sizes), found.radii.tolist()

    (small, radii), (large, same) = run(300), run(4096)
    assert (small, large, same) == (300, 4096, radii)


def test_an_evaluation_multiplies_in_full_float32_and_leaves_the_setting_as_it_was():
    seen = set()
    is_on = tf.config.experimental.tensor_float_32_execution_enabled
    attacked(linear_model(WEIGHTS, BIASES), progress=lambda *_: seen.add(is_on()))
    assert (seen, is_on()) == ({False}, True)
    # As when two threads overlap.
    first, second = devices.full_float32(), devices.full_float32()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not is_on()
    second.__exit__(None, None, None)
    assert is_on()


def test_every_operation_of_a_step_and_of_the_standard_suite_has_a_gpu_kernel():
    probe = tf.function(lambda x: tf.argmax(x)).get_concrete_function
    if host_only([probe(tf.TensorSpec([2]))]):
        pytest.skip("This build of TensorFlow lists no GPU kernels.")
    assert host_only([probe(tf.TensorSpec([2], tf.int32))])
    model = swat_tf.AdversarialModel(mlp(keras.layers.BatchNormalization()), 0.1)
    model.compile()
    steps = [step_of(model, X, Y, name) for name in ("train_step", "test_step")]
    swat_tf.evaluate(linear_model(WEIGHTS, BIASES), INPUTS, LABELS, epsilon=0.03)
    assert host_only([*steps, *attack_graphs()]) == {}


@pytest.mark.parametrize(("role", "hidden"), [("chief", [([], "GPU")]), ("tuner0", [])])
def test_only_a_searchs_chief_gives_up_the_gpus(role, hidden, monkeypatch):
    for name, value in {"ORACLE_IP": "127.0.0.1", "ORACLE_PORT": "1", "TUNER_ID": role}.items():
        monkeypatch.setenv(f"KERASTUNER_{name}", value)
    calls = []
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *arguments: calls.append(arguments))
    assert (search.take_role(), calls) == (role, hidden)


def test_a_job_names_its_device_and_the_extra_that_installs_cuda(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["cuda"] == ["tensorflow[and-cuda]"]
    monkeypatch.setattr(devices.shutil, "which", lambda _: "nvidia-smi")
    assert ".[cuda]" in devices.describe()
    monkeypatch.setattr(
        tf.config, "get_visible_devices", lambda _: [tf.config.PhysicalDevice("a", "GPU")] * 2
    )
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"device_name": "H100"})
    assert devices.describe() == "2 GPUs: H100."
