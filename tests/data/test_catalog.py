"""The real Fashion-MNIST builder of tensorflow-datasets, pointed at a loopback server with a few images."""

import functools
import gzip
import http.server
import socket
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import checksums
from tensorflow_datasets.image_classification import mnist

from swat_tf import data
from swat_tf.data.readers import catalog
from tests.data.writers import idx_bytes

PIXELS = np.random.default_rng(0).integers(256, size=(9, 28, 28), dtype=np.uint8)
LABELS = np.arange(9, dtype=np.uint8)


@pytest.fixture
def point_at(tmp_path, monkeypatch):
    """Writes the four files, and gives a function that tells the builder which local port has them."""
    files = tmp_path / "files"
    files.mkdir()
    for prefix, rows in (("train", slice(6)), ("t10k", slice(6, 9))):
        (files / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(PIXELS[rows])))
        (files / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(LABELS[rows])))
    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", 6)
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", 3)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def point(port):
        url = f"http://127.0.0.1:{port}/"
        infos = {
            url + file.name: checksums.compute_url_info(tfds.core.Path(file)) for file in files.iterdir()
        }
        monkeypatch.setattr(mnist.FashionMNIST, "URL", url)
        monkeypatch.setattr(mnist.FashionMNIST, "url_infos", infos)

    return point


def test_downloads_once_and_then_needs_no_server(tmp_path, point_at, capsys):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "files")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        try:
            loaded = data.load("Fashion-MNIST", data_dir=tmp_path / "prepared")
        finally:
            server.shutdown()
    assert capsys.readouterr().out == ""
    assert (sorted(loaded.train[1]), sorted(loaded.test[1])) == ([0, 1, 2, 3, 4, 5], [6, 7, 8])
    for x, y in (loaded.train, loaded.test):
        np.testing.assert_array_equal(x, PIXELS[y, ..., None] / np.float32(255), strict=True)
    assert loaded.public
    assert loaded.class_names == data.load("fashion-mnist-sample", test_only=True).class_names

    again = data.load(
        "fashion_mnist:3.0.1", data_dir=tmp_path / "prepared", test_only=True, image_shape=(7, 9, 3)
    )
    assert (again.train, again.test[0].shape) == (None, (3, 7, 9, 3))


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_without_a_network_it_gives_up_before_the_download(tmp_path, point_at, monkeypatch, listening):
    monkeypatch.setattr(catalog, "PROBE_SECONDS", 0.2)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listening:
            dead.listen()
        point_at(dead.getsockname()[1])
        with pytest.raises(ValueError, match=r"does not answer.*fashion-mnist-sample"):
            data.load("fmnist", data_dir=tmp_path / "prepared")
    assert not (tmp_path / "prepared").exists()


def test_files_placed_by_hand_need_no_network(tmp_path, point_at):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        point_at(dead.getsockname()[1])
        (tmp_path / "downloads").mkdir()
        (tmp_path / "files").rename(tmp_path / "downloads" / "manual")
        assert sorted(data.load("fashion-mnist", data_dir=tmp_path, test_only=True).test[1]) == [6, 7, 8]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing/table.csv", "no file, folder or data set"),
        ("mnisst", "Did you mean 'mnist'"),
        ("imdb_reviews", "one array of numbers"),
        ("cats_vs_dogs", "image_shape"),
    ],
)
def test_unusable_names_are_refused_before_any_download(tmp_path, monkeypatch, source, message):
    monkeypatch.setattr(catalog, "_prepare", lambda builder: pytest.fail("It tried to download."))
    with pytest.raises(ValueError, match=message):
        data.load(source, data_dir=tmp_path)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("MNIST", "mnist"),
        ("svhn", "svhn_cropped"),
        ("CIFAR-10", "cifar10"),
        ("cifar_100", "cifar100"),
        ("iris", "iris"),
    ],
)
def test_ordinary_spellings_reach_their_builder(tmp_path, monkeypatch, source, name):
    def stop(builder):
        raise LookupError(builder.name)

    monkeypatch.setattr(catalog, "_prepare", stop)
    with pytest.raises(LookupError, match=f"^{name}$"):
        data.load(source, data_dir=tmp_path)
