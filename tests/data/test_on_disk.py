"""Folders that stay on disk, centre crops, and files that list the classes."""

import json
import tracemalloc

import keras
import numpy as np
import pytest
from PIL import Image

import swat_tf
from swat_tf import data
from swat_tf.attacks import PGD
from swat_tf.data import held_out
from swat_tf.data.readers import class_lists
from swat_tf.experiments.setup import for_training
from swat_tf.storage import fingerprint
from swat_tf.training import feeding


def write_photos(folder, count, shape):
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, shape if number else shape[:2], "uint8")  # The first is grey.
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{number}.bmp")
    return folder


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = write_photos(tmp_path_factory.mktemp("photos"), 40, (8, 8, 3))
    return data.load(folder).train, data.load(folder, on_disk=True).train


def network():
    keras.utils.set_random_seed(0)
    return swat_tf.networks.mlp((8, 8, 3), 2, units=())


def test_samples_held_out_sides_and_fingerprints_are_those_of_the_arrays(both):
    def parts(split):
        sides = held_out.divide(split, *held_out.rule_for(split))
        return [split, *sides, *data.hold_out(split), data.subsample(split, 7)]

    for arrays, on_disk in zip(*map(parts, both), strict=True):
        assert isinstance(on_disk[0], data.ImagesOnDisk) and np.array_equal(arrays[0], on_disk[0])
        assert fingerprint.of_arrays(arrays) == fingerprint.of_arrays(on_disk)


def test_training_and_evaluation_give_what_the_arrays_do(both, tmp_path):
    found = []
    for split in both:
        model = swat_tf.AdversarialModel(network(), 0.01, seed=0)
        model.compile()
        model.fit(*split, epochs=2, batch_size=8, validation_split=0.2, class_weight="balanced", verbose=0)
        # One folder, which would refuse other data or other weights.
        options = {"attacks": [PGD(2)], "max_examples": 9, "directory": tmp_path}
        found.append(swat_tf.evaluate(model, *split, epsilon=0.01, **options))
    assert np.array_equal(*(result.adversarial_examples for result in found))


def test_memory_does_not_grow_with_the_folder(tmp_path):
    count, shape = 600, (96, 96, 3)
    write_photos(tmp_path, count, shape)
    tracemalloc.start()
    try:
        x, y = for_training(data=str(tmp_path), epsilon=0.01).train
        fingerprint.of_arrays([x])
        seen = sum(len(labels) for _, labels in feeding.batches(feeding.Arrays(x, y, None, y), 16))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert seen == len(y) > 400
    assert peak < 0.4 * 4 * count * np.prod(shape)


def test_images_that_are_read_in_another_way_may_be_training_examples(tmp_path):
    photos = write_photos(tmp_path / "photos", 40, (12, 12, 3))
    job = for_training(data=str(photos), epsilon=0.01, image_shape=(8, 8), crop=0.9)
    export = swat_tf.export(network(), tmp_path / "export", details=job.details)
    for crop in (0.9, None):
        examples = data.load(photos, image_shape=(8, 8), crop=crop).train
        result = swat_tf.evaluate(export, *examples, epsilon=0.0, attacks="quick")
        assert ("training-examples" in result.doubts) == (crop is None)


def test_unbounded_images_are_standardised(tmp_path):
    job = for_training(data=str(write_photos(tmp_path, 40, (8, 8, 3))), epsilon=0.01, bounds=None)
    assert np.allclose(job.build_classifier().layers[1].mean, np.mean(np.asarray(job.train[0]), (0, 1, 2)))


def test_running_out_of_memory_is_explained(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr(data.ImagesOnDisk, "__array__", fail)
    with pytest.raises(ValueError, match=r"doesn't fit in this machine's memory.*on_disk"):
        data.load(write_photos(tmp_path, 2, (4, 4, 3)))


@pytest.mark.parametrize("shape", [(37, 90, 3), (64, 21, 3)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_centre_crop_is_that_of_keras(shape, interpolation, tmp_path):
    whole = data.load(write_photos(tmp_path, 2, shape)).train[0]
    resize = keras.layers.Resizing(12, 16, interpolation, crop_to_aspect_ratio=True)
    found = data.load(tmp_path, image_shape=(12, 16), crop=1, interpolation=interpolation).train[0]
    assert np.abs(found - np.clip(resize(whole), 0, 1)).max() < 0.51 / 255


def test_a_smaller_crop_keeps_that_share_of_each_side(tmp_path):
    whole = data.load(write_photos(tmp_path, 2, (16, 24, 3))).train[0]
    assert np.array_equal(data.load(tmp_path, image_shape=(8, 8), crop=0.5).train[0], whole[:, 4:12, 8:16])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.txt", "tench\r\ngreat white shark\r\ncrane\r\ncrane\r\n"),
        (
            "synsets.txt",
            "n00000001 tench, Tinca\nn00000002 great white shark\nn00000003 crane\nn00000004 crane",
        ),
        ("numbered.txt", "0 tench\n1 great white shark\n2 crane\n3 crane\n"),
        ("list.json", json.dumps(["tench", "great white shark", "crane", "crane"])),
        (
            "config.json",
            json.dumps({"id2label": dict(enumerate(["tench", "great white shark"] + ["crane"] * 2))}),
        ),
        (
            "index.json",
            json.dumps(
                {3: ["d", "crane"], 2: ["c", "crane"], 1: ["b", "great_white_shark"], 0: ["a", "tench"]}
            ),
        ),
    ],
)
def test_a_list_of_classes_is_matched_with_a_few_folders(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    names = class_lists.read(tmp_path / name, ["test", "Great_White_Shark", "003"])
    assert names == ("tench", "Great_White_Shark", "crane (2)", "003")
    with pytest.raises(ValueError, match=r"'crane' could be any of the classes \[2, 3\]"):
        class_lists.read(tmp_path / name, ["crane"])
