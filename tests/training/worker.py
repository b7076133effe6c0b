"""One process of the multi-worker test."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import swat_tf
from tests.training.builders import X, Y, fit, mlp, noiseless_swat, wrap


def train(folder, strategy=None):
    with (strategy or tf.distribute.get_strategy()).scope():
        model = wrap(mlp(), noiseless_swat(), keras.optimizers.SGD(0.1, momentum=0.9))
    callbacks = [
        keras.callbacks.ModelCheckpoint(folder / "model.keras"),
        keras.callbacks.BackupAndRestore(folder / "backup"),
    ]
    fit(model, epochs=2, batch_size=8, validation_data=(X, Y), callbacks=callbacks, directory=folder / "run")
    swat_tf.export(model, folder / "export")
    return model


if __name__ == "__main__":
    trained = train(Path(sys.argv[1]), tf.distribute.MultiWorkerMirroredStrategy())
    np.save(f"{sys.argv[1]}.npy", trained.classifier.get_weights()[0])
