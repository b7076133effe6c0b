"""A model behind TensorFlow Serving, and the wire formats that our client and our server share."""
