"""The undocumented parts of Keras's Muon that ours builds on."""

from collections.abc import Sequence

import keras


class OpenMuon(keras.optimizers.Muon):
    """Leaves it to a subclass to say which variables are orthogonalised, and to decay them."""

    def orthogonalises(self, variable: keras.Variable) -> bool:
        raise NotImplementedError

    @property
    def model_variables(self) -> Sequence[keras.Variable]:
        """Those that the optimizer was built on."""
        return self._trainable_variables

    def place_of(self, variable: keras.Variable) -> int:
        """In `model_variables`."""
        return self._get_variable_index(variable)

    def may_decay(self, variable: keras.Variable) -> bool:
        """False after `exclude_from_weight_decay`."""
        return self._use_weight_decay(variable)

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return not self.orthogonalises(variable)

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        pass
