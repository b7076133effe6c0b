"""Work on folders of photos: fine-tuning beside training from scratch, memory, and the cost of reading.

`fine_tuning` needs --colour-data to be a folder with train/ and test/.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import keras_hub
import numpy as np
import side_by_side
from PIL import Image
from side_by_side import timed
from sklearn.datasets import load_sample_images

import swat_tf
from swat_tf.training import feeding

PRESET = "hf://timm/resnet18.a1_in1k"


def row(name, seconds, result):
    doubts = ", ".join(result["doubts"]) or "none"
    print(
        f"| {name} | {seconds:.0f} | {result['suite']} | {result['num_examples']} | "
        f"{result['clean_accuracy']:.1%} | {result['robust_accuracy']:.1%} | {doubts} |",
        flush=True,
    )


def fine_tuning(options, folder):
    """The steps of the README, at 64 pixels and an epsilon of 4/255."""
    print("| Step | Seconds | Suite | Examples | Clean | Robust | Doubts |\n" + "|---" * 7 + "|")
    data = ("--data", options.colour_data, "--epsilon", "4/255")
    sample = ("--max-examples", options.examples)
    length = ("--train-examples", options.train_examples, "--epochs", options.epochs, "--flip")
    starts = {"pretrained": ("--model", PRESET), "scratch": ("--network", "resnet-18")}
    for name, start in starts.items():
        arguments = (*data, *sample, *length, *start, "--image-shape", "64x64", "--batch-size", 64)
        row(f"Train and attack: {name}", *timed(commands.run, "train", *arguments, "--output", folder / name))


def deploying(options, folder):
    """The README's gate and int8 copy, for what `fine_tuning` left in the folder."""
    export, sample = folder / "pretrained" / "1", ("--max-examples", options.examples)
    data = ("--data", options.colour_data, "--epsilon", "4/255", "--attacks", "quick")
    row("Gate", *timed(commands.run, "evaluate", export, *data, "--time-budget", "2m", "--fail-under", "10%"))
    convert = [sys.executable, side_by_side.FOLDER.parent / "examples" / "int8.py"]
    subprocess.run([*convert, export, options.colour_data, folder / "model.tflite"], check=True)
    twin = ("--transfer-from", export)
    seconds, result = timed(commands.run, "evaluate", folder / "model.tflite", *data, *sample, *twin)
    row("The int8 copy", seconds, result)
    print(*result["notes"], sep="\n")


def own_accuracy(options, folder):
    """The pretrained model as it is, on the 20 labelled ImageNet photos that Foolbox ships."""
    files = sorted(options.peers.glob("lib/*/site-packages/foolbox/data/imagenet_*.jpg"))
    labels = [int(file.stem.split("_")[-1]) for file in files]
    for file, label in zip(files, labels, strict=True):
        (folder / "imagenet" / str(label)).mkdir(parents=True, exist_ok=True)
        file.copy_into(folder / "imagenet" / str(label))
    (folder / "classes.txt").write_text("\n".join(f"class {number}" for number in range(1000)))
    data = ("--data", folder / "imagenet", "--class-names", folder / "classes.txt")
    seconds, result = timed(
        commands.run, "evaluate", PRESET, *data, "--epsilon", "2/255", "--attacks", "quick"
    )
    row("The preset through swat-tf", seconds, result)
    task = keras_hub.models.ImageClassifier.from_preset(PRESET)
    answers = [task.predict(np.float32(Image.open(file))[None], verbose=0).argmax() for file in files]
    print(f"Its own `predict`: {np.mean(np.equal(answers, labels)):.1%}")


def write_photos(folder, count):
    """Random pieces of scikit-learn's two photos, as JPEG files of 224×224 pixels."""
    rng = np.random.default_rng(0)
    for label, photo in enumerate(load_sample_images().images):
        (folder / str(label)).mkdir(parents=True)
        for number in range(count // 2):
            top, left = rng.integers(0, np.subtract(photo.shape[:2], 224))
            piece = photo[top : top + 224, left : left + 224]
            Image.fromarray(piece).save(folder / str(label) / f"{number}.jpg", quality=90)
    return folder


def memory(options, folder):
    print("| Photos | `train`, GB | `evaluate`, GB |\n|---|---|---|")
    for count in (500, 5000):
        data = ("--data", write_photos(folder / str(count), count), "--epsilon", "4/255", "--max-examples", 8)
        model = folder / f"model-{count}"
        peaks = [
            commands.peak_gigabytes("train", *data, "--epochs", 1, "--output", model),
            commands.peak_gigabytes("evaluate", model, *data, "--attacks", "quick"),
        ]
        print(f"| {count:,} | {peaks[0]:.2f} | {peaks[1]:.2f} |", flush=True)


def reading(options, folder):
    """Milliseconds a photo: the one decoding, each epoch's batches, and a default step of ResNet-18."""
    count, size = 1024, 32
    decoding, data = timed(swat_tf.data.load, write_photos(folder / "photos", count), on_disk=True)
    x, y = data.train
    batching, _ = timed(sum, (1 for _ in feeding.batches(feeding.Arrays(x, y, None, y), size)))
    model = swat_tf.AdversarialModel(swat_tf.pretrained.load(PRESET, 2), 4 / 255)
    model.compile()
    ends = []
    clock = swat_tf.training.progress.Reporter(lambda _: ends.append(time.perf_counter()))
    model.fit(*swat_tf.data.subsample(data.train, 4 * size), batch_size=size, callbacks=[clock], verbose=0)
    step = np.diff(ends).mean() / size
    for name, seconds in {"Decoding": decoding / count, "Batches": batching / count, "Step": step}.items():
        print(f"| {name} | {1000 * seconds:.2f} ms a photo | {seconds / step:.1%} of a step |")


if __name__ == "__main__":
    parser = side_by_side.parser(__doc__)
    parser.add_argument("--train-examples", type=int, default=4000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--examples", type=int, default=200, help="how many to attack")
    parser.add_argument("--keep", type=Path, help="a folder for the models, which are otherwise deleted")
    options, jobs = side_by_side.chosen(parser, [fine_tuning, deploying, own_accuracy, memory, reading])
    with tempfile.TemporaryDirectory() as scratch:
        for job in jobs:
            job(options, options.keep or Path(scratch))
