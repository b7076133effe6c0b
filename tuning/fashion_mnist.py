"""Searches lambda, the training epsilon and the learning rate on Fashion-MNIST. Run it again to go on.

python tuning/fashion_mnist.py [--data FOLDER] [--max-trials 12] [--epochs 10]
"""

from common import run

import swat_tf

PRESET = swat_tf.presets.get("fashion-mnist")


def build_classifier(hp, data):
    return PRESET.build_classifier(data)


if __name__ == "__main__":
    run(PRESET, build_classifier, __doc__)
