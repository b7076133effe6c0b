import gzip
import zipfile

import numpy as np
import pytest

from swat_tf import data
from swat_tf.data import containers
from tests.data.writers import PIXELS, SCALED, assert_split, idx_bytes

LABELS = np.array([0, 1, 2, 2, 1, 0], np.uint8)


def load_npz(tmp_path, arrays, **options):
    np.savez(tmp_path / "data.npz", **arrays)
    return data.load(tmp_path / "data.npz", **options)


def test_the_sample_is_balanced_real_fashion_mnist():
    sample = data.load("Fashion-MNIST-sample")
    assert (sample.input_shape, sample.bounds, sample.public) == ((28, 28, 1), (0, 1), True)
    assert np.bincount(sample.train[1]).tolist() == [800] * 10
    assert np.bincount(sample.test[1]).tolist() == [100] * 10
    # The official splits' first labels, and the full training set's mean.
    assert sample.train[1][:5].tolist() == [9, 0, 0, 3, 0]
    assert sample.test[1][:5].tolist() == [9, 2, 1, 1, 6]
    assert sample.train[0].mean() == pytest.approx(0.286, abs=0.003)
    assert sample.class_names[9] == "Ankle boot"
    assert not {x.tobytes() for x in sample.train[0]} & {x.tobytes() for x in sample.test[0]}


def test_idx_plain_and_compressed(tmp_path):
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx_bytes(PIXELS))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx_bytes(LABELS))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(PIXELS[:2])))
    with pytest.raises(ValueError, match="no matching labels"):
        data.load(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(LABELS[:2])))
    loaded = data.load(tmp_path)
    assert_split(loaded.train, SCALED, LABELS)
    assert_split(loaded.test, SCALED[:2], LABELS[:2])
    assert (loaded.num_classes, loaded.class_names, loaded.public) == (3, None, False)
    assert data.load(tmp_path, test_only=True).train is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(idx_bytes(PIXELS))[:-20], "cut short"),
        (gzip.compress(idx_bytes(PIXELS)[:-1]), "cut short"),
        (b"<html>", "not an IDX file"),
        (gzip.compress(b"\0\0\x08\x03" + b"\0\x01\0\0" * 3), "over the limit"),
        (gzip.compress(idx_bytes(PIXELS[:5])), "5 examples but labels"),
    ],
    ids=["gzip", "content", "other", "huge", "lengths"],
)
def test_bad_idx(tmp_path, content, message):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(content)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS))
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path)


@pytest.mark.parametrize(
    "keys",
    ["x_train y_train x_test y_test", "X y X_val y_val", "train_images train_labels test_images test_labels"],
)
def test_npz_key_names(tmp_path, keys):
    loaded = load_npz(
        tmp_path, dict(zip(keys.split(), [PIXELS, LABELS, PIXELS[:2], LABELS[:2]], strict=True))
    )
    assert_split(loaded.train, SCALED, LABELS)
    assert_split(loaded.test, SCALED[:2], LABELS[:2])


@pytest.mark.parametrize(
    ("y", "names", "expected", "expected_names"),
    [
        (LABELS[:, None], None, LABELS, None),
        (np.eye(3)[LABELS], None, LABELS, None),
        (LABELS * 2.0, None, LABELS * 2, None),
        (LABELS - 1.0, None, LABELS, ("-1", "0", "1")),
        (np.array(["b", "c", "a"])[LABELS], None, (LABELS + 1) % 3, ("a", "b", "c")),
        (np.array([b"b", b"c", b"a"])[LABELS], ["z", "b", "c", "a"], LABELS + 1, ("z", "b", "c", "a")),
        (LABELS, ["x", "y", "z"], LABELS, ("x", "y", "z")),
        (LABELS, ["0", "1", "10", "2"], [0, 1, 3, 3, 1, 0], ("0", "1", "10", "2")),
    ],
)
def test_forms_of_labels(tmp_path, y, names, expected, expected_names):
    loaded = load_npz(tmp_path, {"x": PIXELS, "y": y}, class_names=names)
    assert_split(loaded.evaluation, SCALED, expected)
    assert (loaded.class_names, loaded.test) == (expected_names, None)


def test_stored_class_names_are_reordered_to_the_models(tmp_path):
    arrays = {"x": PIXELS, "y": LABELS, "class_names": ["a", "b", "c"]}
    assert_split(load_npz(tmp_path, arrays, class_names=["c", "b", "a"]).train, SCALED, 2 - LABELS)


@pytest.mark.parametrize(
    ("x", "bounds"),
    [(SCALED[..., 0], (0, 1)), (PIXELS * 1.0, (0, 1)), (SCALED[..., 0] - 0.5, None), (PIXELS[:, 0], None)],
)
def test_only_8_bit_images_are_rescaled_and_only_images_are_bounded(tmp_path, x, bounds):
    loaded = load_npz(tmp_path, {"x": x, "y": LABELS})
    assert_split(loaded.train, x, LABELS)
    assert loaded.bounds == bounds


def test_pixel_range(tmp_path):
    loaded = load_npz(tmp_path, {"x": PIXELS, "y": LABELS}, pixel_range=(0, 255))
    assert_split(loaded.train, PIXELS[..., None], LABELS)
    assert loaded.bounds == (0, 255)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": PIXELS, "b": LABELS}, "Name them x and y"),
        ({"x": PIXELS, "images": PIXELS, "y": LABELS}, "both"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "pickled"),
        ({"x": SCALED * np.nan, "y": LABELS}, "NaN"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "no examples"),
        ({"x": PIXELS, "y": LABELS / 4}, "whole"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS * 1.0, "y_test": LABELS}, "same kind"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        load_npz(tmp_path, arrays)


def test_a_huge_npz_is_refused_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for key in "xy":
            with archive.open(f"{key}.npy", "w") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (containers.MAX_VALUES, 2)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="over the limit"):
        data.load(tmp_path / "data.npz")


def test_holding_out_is_seeded_stratified_and_loses_nothing():
    y = np.repeat([0, 1, 2, 3], [600, 300, 99, 1])
    split = np.arange(1000)[:, None], y
    (x_rest, y_rest), (x_held, y_held) = data.hold_out(split, 0.1, seed=1)
    assert np.bincount(y_held).tolist() == [60, 30, 10]
    assert sorted([*x_rest[:, 0], *x_held[:, 0]]) == list(range(1000))
    assert (y[x_rest[:, 0]] == y_rest).all() and (y[x_held[:, 0]] == y_held).all()
    np.testing.assert_array_equal(data.subsample(split, 100, seed=1)[0], x_held)
    assert set(data.subsample(split, 100, seed=2)[0].flat) != set(x_held.flat)
