"""Every use of a private name of TensorFlow, Keras or Keras Tuner. Each has a test in tests/tf_compat."""
