"""What a wrapper or an export records about its classifier."""

import dataclasses
import enum
from typing import Any

from swat_tf.formats import documents
from swat_tf.threat import Threat


class Default(enum.Enum):
    """Marks an argument left to the model's record, where `None` already means something."""

    RECORDED = "recorded"


RECORDED = Default.RECORDED


@dataclasses.dataclass(frozen=True)
class Metadata:
    """The training threat, the class order and free-form details such as the method. All are optional."""

    threat: Threat | None = None
    class_names: tuple[str, ...] | None = None
    details: dict[str, Any] = dataclasses.field(default_factory=dict)

    def threat_at(self, epsilon: Any, norm: str | None = None, bounds: Any = RECORDED) -> Threat:
        """The threat to test under: what the user says, else what is recorded, else L-infinity in (0, 1)."""
        recorded = self.threat or Threat(0.0)
        return Threat(epsilon, norm or recorded.norm, recorded.bounds if bounds is RECORDED else bounds)

    def to_dict(self) -> dict[str, Any]:
        threat = self.threat and self.threat.to_dict()
        return {"threat": threat, "class_names": self.class_names, "details": self.details}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Metadata:
        threat, names = stored["threat"], stored["class_names"]
        return cls(threat and Threat(**threat), names and tuple(names), stored["details"])


def check_details(details: dict[str, Any] | None) -> None:
    try:
        documents.dumps(details)
    except TypeError as error:
        raise ValueError(f"`details` must be fit for JSON: {error}") from None
