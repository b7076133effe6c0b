"""The harness of every benchmark: contenders take turns on the same weights, data and threads."""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
CACHE = FOLDER / ".cache"
HEADER = "| Job | Contender | Seconds: median (range) | Speed | Strength |\n|---|---|---|---|---|"


def parser(description):
    """A parser with the options that all benchmarks share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data", default=os.environ.get("BENCH_DATA", "fashion-mnist"), help="Fashion-MNIST, as for --data"
    )
    parser.add_argument(
        "--colour-data",
        default=os.environ.get("BENCH_COLOUR_DATA", "cifar10"),
        help="32×32 colour images, such as CIFAR-10",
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


def compare(job, contenders, rounds, once=()):
    """Runs the contenders in turn, and prints a Markdown row for each.

    Args:
        contenders: Maps a name to a function that returns `(seconds, strength as text)`. Speeds are relative
            to the first, so that is the peer or the floor. The strength shown is the last round's.
        once: The names of those that are too slow to repeat.
    """
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            if not (runs[name] and name in once):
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


def _rounded(seconds):
    return np.format_float_positional(seconds, precision=3, fractional=False, trim="-")
