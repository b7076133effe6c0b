"""One reader for each format. Each returns a `Stored`, and `swat_tf.data.loading` chooses among them."""
