import numpy as np
import pytest
import tensorflow as tf

from swat_tf.core.threat import Threat
from swat_tf.data import stream

ANY_INPUT = Threat(0.0, bounds=None)


def chunks_of(labels, size):
    numbers = np.arange(len(labels))
    whole = stream.Examples(numbers[:, None].astype("float32"), labels, numbers)
    return [whole.rows(slice(start, start + size)) for start in range(0, len(labels), size)]


def test_a_sample_of_sorted_data_is_stratified_and_spread():
    labels = np.repeat([0, 1, 2], [7000, 2900, 100])
    sample = stream.stratified_sample(chunks_of(labels, 100), 200, 3, seed=0)
    assert np.bincount(sample.labels).tolist() == [140, 58, 2]
    assert np.array_equal(labels[sample.indices], sample.labels)
    assert np.all(np.diff(sample.indices) > 0)
    assert sample.indices[sample.labels == 0].mean() == pytest.approx(3500, abs=500)
    assert np.array_equal(
        stream.stratified_sample(chunks_of(labels, 10_000), 200, 3, 0).indices, sample.indices
    )
    assert not np.array_equal(
        stream.stratified_sample(chunks_of(labels, 100), 200, 3, 1).indices, sample.indices
    )


def test_chunks_ignore_the_datas_batches():
    chunks = list(stream.rechunk(chunks_of(np.zeros(2500, "int32"), 333), (1,)))
    assert [len(chunk.x) for chunk in chunks] == [1024, 1024, 452]
    assert np.array_equal(stream.Examples.join(chunks).indices, np.arange(2500))


@pytest.mark.parametrize("batch", [None, 1, 4, 5])
@pytest.mark.parametrize("form", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(4)[y]])
def test_datasets_may_be_batched_or_not(batch, form):
    x, y = np.arange(40.0).reshape(10, 4), np.arange(10) % 4
    dataset = tf.data.Dataset.from_tensor_slices((x, form(y)))
    source = stream.Source(dataset.batch(batch) if batch else dataset, None, ANY_INPUT, (4,))
    read = stream.Examples.join(source.read(4, None))
    assert np.array_equal(read.x, x)
    assert np.array_equal(read.labels, y)


SORTED = tf.data.Dataset.from_tensor_slices((np.arange(100.0)[:, None], np.arange(100) // 50))


def always(x, y):
    return True


def unchanged(x, y):
    return x, y


def read_endless(dataset, limit=20):
    source = stream.Source(dataset, None, ANY_INPUT, (1,), limit)
    return stream.Examples.join(source.read(2, None))


@pytest.mark.parametrize(
    "dataset",
    [
        SORTED.repeat(),
        SORTED.batch(32).repeat().prefetch(1),
        SORTED.repeat().map(unchanged).batch(32),
    ],
)
def test_an_endless_dataset_is_read_for_one_pass(dataset):
    assert read_endless(dataset).x.ravel().tolist() == list(range(100))


def test_an_endless_dataset_of_unknown_period_must_be_shuffled():
    with pytest.raises(ValueError, match="class by class"):
        read_endless(SORTED.repeat().batch(7).unbatch())
    assert len(read_endless(SORTED.shuffle(100, seed=0).filter(always).repeat()).x) == 20
