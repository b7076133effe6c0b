"""Keeps the first layers of a network as they are."""

import keras


def freeze(model: keras.Model, share: float = 1.0) -> keras.Model:
    """Stops training the first `share` of the layers that have trainable weights. Returns `model`.

    The last such layer, the head, always goes on learning. Call this before `compile`.
    """
    if isinstance(share, bool) or not 0 <= share <= 1:
        raise ValueError(f"`freeze` takes a share of the layers, from 0 to 1. Received: {share!r}.")
    body = _learning_layers(model)[:-1]
    for layer in body[: round(share * len(body))]:
        layer.trainable = False
    return model


def _learning_layers(layer: keras.Layer) -> list[keras.Layer]:
    if not isinstance(layer, keras.Model):
        return [layer] if layer.trainable_weights else []
    return [inner for child in layer.layers for inner in _learning_layers(child)]
