"""The harness of every benchmark: contenders take turns on the same weights, data and threads."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import swat_tf  # isort: skip (it turns oneDNN on, which must come before TensorFlow)

import keras
import numpy as np

FOLDER = Path(__file__).parent
CACHE = FOLDER / ".cache"
COMMAND = Path(sys.executable).with_name("swat-tf")
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
HEADER = "| Job | Contender | Seconds: median (range) | Speed | Strength |\n|---|---|---|---|---|"


def parser(description):
    """A parser with the options that all benchmarks share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data", default=os.environ.get("BENCH_DATA", "fashion-mnist"), help="Fashion-MNIST, as for --data"
    )
    parser.add_argument(
        "--peers",
        type=Path,
        default=os.environ.get("BENCH_PEERS", FOLDER.parent / ".venv-peers"),
        help="the environment that holds requirements.txt",
    )
    parser.add_argument("--rounds", type=int, default=int(os.environ.get("BENCH_ROUNDS", 3)))
    return parser


def chosen(parser, jobs):
    """The options on the command line, and those of the functions `jobs` that it names: all, by default."""
    by_name = {job.__name__: job for job in jobs}
    parser.add_argument("jobs", nargs="*", help=f"any of: {', '.join(by_name)}")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(by_name):
        parser.error(f"There is no job called {unknown.pop()}. Choose from: {', '.join(by_name)}.")
    return options, [by_name[name] for name in options.jobs or by_name]


def timed(function, *arguments, **options):
    """The seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def compare(job, contenders, rounds):
    """Runs the contenders in turn, prints a Markdown row for each, and returns their median seconds by name.

    Args:
        contenders: Maps a name to a function that returns `(seconds, strength as text)`. Speeds are relative
            to the first, so that is the peer or the floor. The strength shown is the last round's.
    """
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            runs[name].append(run())
    medians = {name: statistics.median(seconds for seconds, _ in each) for name, each in runs.items()}
    baseline = next(iter(medians.values()))
    for name, each in runs.items():
        times = [seconds for seconds, _ in each]
        timing = _rounded(medians[name])
        if len(set(times)) > 1:
            timing += f" ({_rounded(min(times))} to {_rounded(max(times))})"
        print(f"| {job} | {name} | {timing} | {baseline / medians[name]:.2f}× | {each[-1][1]} |", flush=True)
        job = ""
    return medians


def _rounded(seconds):
    return np.format_float_positional(seconds, precision=3, fractional=False, trim="-")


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
        command = [python, FOLDER / "peer_process.py", str(THREADS), sysconfig.get_path("purelib")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # It inherits TF_ENABLE_ONEDNN_OPTS, so a peer on TensorFlow has the same convolutions as we do.
        self.process = subprocess.Popen(command, env=os.environ | {"TQDM_DISABLE": "1"}, **pipes)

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


def robust_model(method, source):
    """The `.keras` file of a small CNN, trained once by the default recipe with `method` at epsilon 0.1."""
    data = swat_tf.data.load(source)
    path = CACHE / f"{method}-{len(data.train[1])}.keras"
    if not path.exists():
        preset = swat_tf.presets.get("fashion-mnist").replace(method=method)
        model = preset.build_model(data, seed=0)
        preset.fit(model, *data.train, verbose=0)
        CACHE.mkdir(exist_ok=True)
        model.classifier.save(path)
    return path
