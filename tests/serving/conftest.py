"""One folder with two versions of a linear model, and one server for it, on loopback."""

import pytest

import swat_tf
from swat_tf.serving.server import Server
from tests.support import linear_model, linear_problem


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    """Version 1 has the weights negated and no gradients. Version 2 has gradients, and records a threat."""
    weights, biases, _, _ = linear_problem()
    folder = tmp_path_factory.mktemp("served") / "linear"
    swat_tf.export(linear_model(-weights, -biases, "softmax"), folder)
    wrapper = swat_tf.AdversarialModel(
        linear_model(weights, biases, "softmax"), 0.1, norm="l2", bounds=(-1, 2)
    )
    swat_tf.export(wrapper, folder, gradients=True, class_names=list("dcba"))
    return folder


@pytest.fixture(scope="module")
def server(versions):
    with Server(versions, rest_port=0, grpc_port=0, max_request_bytes=2**20) as running:
        yield running


@pytest.fixture(params=["rest_address", "grpc_address"])
def protocol(request):
    return request.param


@pytest.fixture
def address(server, protocol):
    return getattr(server, protocol)
