"""Makes an 8-bit TensorFlow Lite copy of an export: python int8.py EXPORT/VERSION PHOTOS COPY.tflite"""

import sys
from pathlib import Path

import tensorflow as tf

import swat_tf

export, photos, copy = sys.argv[1:]
model = swat_tf.classifiers.load(export)
resizing = {key: value for key, value in model.metadata.details.items() if key in ("crop", "interpolation")}
data = swat_tf.data.load(photos, image_shape=model.input_shape, on_disk=True, **resizing)
# The converter chooses each layer's range from a few typical inputs.
x, _ = swat_tf.data.subsample(data.train, 200)

converter = tf.lite.TFLiteConverter.from_saved_model(export, signature_keys=["serving_default"])
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([image[None]] for image in x)
converter.inference_input_type = converter.inference_output_type = tf.int8
Path(copy).write_bytes(converter.convert())
