import numpy as np

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(256, size=(6, 5, 4), dtype=np.uint8)
SCALED = PIXELS[..., None] / np.float32(255)


def assert_split(split, x, y):
    assert (split[0].dtype, split[1].dtype) == ("float32", "int32")
    np.testing.assert_array_equal(split[0], x, strict=False)
    assert split[0].shape == x.shape
    np.testing.assert_array_equal(split[1], y)


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
