import numpy as np
import pytest

from swat_tf.core.threat import Threat
from swat_tf.storage import atomic, documents, fingerprint
from swat_tf.storage.exports import Metadata


def test_a_failed_write_leaves_the_old_file(tmp_path):
    atomic.write_bytes(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), atomic.replacing(tmp_path / "file") as scratch:
        scratch.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


def test_a_scratch_folder_in_use_is_not_cleared_by_another_writer(tmp_path):
    with atomic.scratch_folder(tmp_path) as first:
        (first / "work").touch()
        with atomic.scratch_folder(tmp_path):
            assert (first / "work").exists()
    assert not list(tmp_path.iterdir())


def test_metadata_survives_a_document(tmp_path):
    threat = Threat([0.0, 0.5], "l2", ([0, -np.inf], np.inf))
    metadata = Metadata(threat, ("<b>", "é"), {"method": "swat"})
    documents.write(tmp_path / "d.json", "export", metadata.to_dict())
    assert Metadata.from_dict(documents.read(tmp_path / "d.json", "export")) == metadata
    with pytest.raises(ValueError, match="not a swat-tf search document"):
        documents.read(tmp_path / "d.json", "search")


def test_a_fingerprint_follows_values_shapes_and_types_but_not_memory_layout():
    x = np.arange(6, dtype="int32").reshape(2, 3)
    others = [x, x + 1, x.reshape(3, 2), x.view("float32"), x.astype(str), x[:0]]
    assert len({fingerprint.of_arrays([each]) for each in others}) == len(others)
    assert fingerprint.of_arrays([np.asfortranarray(x)]) == fingerprint.of_arrays([x])
