"""SavedModels, ours and others', and functions that declare their input."""

import hashlib
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from swat_tf.classifiers import base, graphs
from swat_tf.classifiers.live import LiveClassifier
from swat_tf.classifiers.local import LocalClassifier
from swat_tf.classifiers.logits import single_output
from swat_tf.pretrained.preprocessing import Preprocessing
from swat_tf.storage import documents, exports, fingerprint
from swat_tf.storage.exports import Metadata
from swat_tf.tf_compat import rewriting


class ExportedClassifier(LocalClassifier):
    """One concrete function, such as a SavedModel's signature.

    Args:
        function: It takes tensors, by position or by name.
        owner: What holds the function's variables, which TensorFlow frees with it.
        identity: What the fingerprint is made of, in place of the model's answers.
    """

    def __init__(
        self,
        function: Any,
        metadata: Metadata | None = None,
        *,
        owner: Any = None,
        identity: list[str] | None = None,
        output: str | int | None = None,
        probabilities: bool | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        arguments = function.structured_input_signature
        leaves = {
            path[-1] if isinstance(path[-1], str) else leaf.name or str(path[-1]): leaf
            for path, leaf in keras.tree.flatten_with_path(arguments)
            if isinstance(leaf, tf.TensorSpec)
        }
        self.inputs, _, self.has_input_order = base.named_inputs(leaves, metadata)
        specs = list(self.inputs.values())
        self.batch_size, input_shape = base.batch_and_example(specs[0].shape)
        super().__init__(metadata, input_shape if len(specs) == 1 else None, probabilities, preprocessing)
        self._owner, self._dtype = owner, specs[0].dtype
        self._identity = identity and [*identity, str(output)]

        def forward(*inputs: tf.Tensor) -> tf.Tensor:
            given = {id(spec): tensor for spec, tensor in zip(specs, inputs, strict=True)}
            positional, named = tf.nest.map_structure(lambda leaf: given.get(id(leaf), leaf), arguments)
            return single_output(function(*positional, **named), output)

        self._forward = forward
        if len(specs) == 1 and self._dtype == tf.uint8:
            # Rounding would swallow small steps, and the model would look robust.
            traced = tf.function(forward, autograph=False).get_concrete_function(specs[0])
            flat = rewriting.flattened(traced)
            if flat and graphs.takes_tokens(flat):
                raise ValueError(base.TOKENS)
            if on_floats := flat and graphs.with_float_input(flat):
                self._forward, self._dtype = on_floats, tf.float32

    def answer(self, inputs: Any) -> tf.Tensor:
        return self._forward(*inputs.values() if self.layout else [base.to_input_type(inputs, self._dtype)])

    def fingerprint(self) -> str:
        if not self._identity:
            return super().fingerprint()
        return fingerprint.of_arrays(
            [*self._identity, *[repr(self.preprocessing)] * bool(self.preprocessing)]
        )


def open_folder(folder: Path, *, version: int | None = None, **options: Any) -> LocalClassifier:
    """Opens a SavedModel, or one version in a parent folder: the newest unless told."""
    alone = exports.is_saved_model(folder)
    found: dict[Any, Path] = (
        {exports.version_of(folder.resolve()): folder} if alone else exports.versions(folder)
    )
    if not found:
        raise ValueError(f"{folder} holds no SavedModel: neither a saved_model.pb nor numbered versions.")
    if version is None:
        version = max(found, key=lambda number: number or 0)
    if version not in found:
        raise ValueError(f"{folder} has no version {version}. It has {sorted(filter(None, found))}.")
    path = found[version]
    record = path / exports.METADATA_FILE
    document = documents.parse(record, exports.unstamp) if record.exists() else None
    classifier = from_loaded(_load(path), document, [_digest(path)], **options)
    classifier.version = version
    return classifier


def from_loaded(
    loaded: Any,
    document: dict[str, Any] | None = None,
    identity: list[str] | None = None,
    *,
    signature: str | None = None,
    **options: Any,
) -> LocalClassifier:
    """Opens what `tf.saved_model.load` returned."""
    if not loaded.signatures and signature is None and callable(loaded):
        return LiveClassifier(loaded, **options)
    if document is None and exports.METADATA_SIGNATURE in loaded.signatures:
        reply = loaded.signatures[exports.METADATA_SIGNATURE](**{exports.UNUSED: tf.constant([""])})
        document = exports.unstamp(documents.loads(reply[exports.METADATA].numpy()[0]))
    name = base.pick_signature(loaded.signatures, signature, ours=document is not None)
    if document is not None and name == exports.LOGITS_SIGNATURE:
        options["probabilities"] = False
    metadata = Metadata.from_dict(document) if document else None
    identity = identity and [*identity, name]
    return ExportedClassifier(loaded.signatures[name], metadata, owner=loaded, identity=identity, **options)


def _load(path: Path) -> Any:
    try:
        return tf.saved_model.load(str(path))
    except (OSError, ValueError, RuntimeError, IndexError, tf.errors.OpError) as error:
        raise ValueError(f"Can't load the SavedModel in {path}: {error}") from error


def _digest(path: Path) -> str:
    digests = []
    for name in [path / "saved_model.pb", *sorted(path.glob("variables/*.*"))]:
        with name.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return fingerprint.of_arrays(digests)
