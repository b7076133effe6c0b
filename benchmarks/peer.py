"""Calls the peers, which live in an environment of their own."""

import contextlib
import json
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import keras
import numpy as np
import side_by_side

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Peer(contextlib.AbstractContextManager):
    """A process in the peers' environment. It stays up between calls, so imports are never timed.

    ```python
    with Peer(options.peers) as peer:
        found = peer.call("evaluation_peers.autoattack", model=model, x=x, y=y, epsilon=0.1)
    ```
    """

    def __init__(self, environment):
        python = Path(environment, "bin", "python")
        if not python.exists():
            raise SystemExit(f"{python} doesn't exist. Run `make peers`, or give --peers.")
        command = [
            python,
            side_by_side.FOLDER / "peer_process.py",
            str(THREADS),
            sysconfig.get_path("purelib"),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # A peer on TensorFlow gets oneDNN's convolutions, as our own graphs do.
        environment = {"TF_ENABLE_ONEDNN_OPTS": "1", **os.environ, "TQDM_DISABLE": "1"}
        self.process = subprocess.Popen(command, env=environment, **pipes)

    def call(self, function, *, model=None, channels_last=False, **arguments):
        """Calls `module.function` of this folder, which takes and returns NumPy arrays and JSON values.

        The function returns a dictionary, and times itself. A Keras `model` reaches it as a `TorchCopy` in
        evaluation mode, whose logits on the start of the argument `x` were checked against the original's.
        Arrays arrive as they are, with channels last: `torch_copy.as_torch` turns them round.
        """
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        request = {"function": function, "plain": {k: v for k, v in arguments.items() if k not in arrays}}
        if model is not None:
            request |= {"layers": _layers(model), "channels_last": channels_last}
            arrays["model.logits"] = model(arguments["x"][:16])
            for layer in model.layers:
                arrays |= {f"model.{layer.name}.{weight.name}": weight.numpy() for weight in layer.weights}
        with tempfile.TemporaryDirectory() as folder:
            request["file"] = str(Path(folder, "arrays.npz"))
            np.savez(request["file"], **arrays)
            print(json.dumps(request), file=self.process.stdin, flush=True)
            if not (reply := self.process.stdout.readline()):
                raise SystemExit(f"The peer failed in {function}.")
            with np.load(request["file"]) as returned:
                return json.loads(reply) | dict(returned)

    def __exit__(self, *_):
        self.process.communicate()


def _layers(model):
    """The layers of a Functional model in the order in which they run, with the names of their inputs."""
    makers = {id(layer.output): layer.name for layer in model.layers}
    return [
        {
            **layer.get_config(),
            "kind": type(layer).__name__,
            "inputs": [makers[id(tensor)] for tensor in keras.tree.flatten(layer.input)],
            "output_shape": layer.output.shape[1:],
        }
        for layer in model.layers
    ]
