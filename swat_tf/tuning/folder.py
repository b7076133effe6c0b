"""The layout of a search's folder."""

import dataclasses
from pathlib import Path
from typing import Any

from swat_tf.results.measurement import write_csv
from swat_tf.results.trials import SearchResult, Trial
from swat_tf.storage import documents, exports
from swat_tf.storage.workspace import Workspace

TRIALS, BEST = "trials", "best"
RESULT_FILE, TABLE_FILE, REPORT_FILE = "search.json", "trials.csv", "report.html"
CONTENTS = (TRIALS, BEST, RESULT_FILE, TABLE_FILE, REPORT_FILE)
_KIND = "search trial"


class SearchFolder(Workspace):
    def checkpoint(self, number: int) -> Path:
        return self.path / TRIALS / str(number) / "checkpoint.weights.h5"

    def training(self, number: int) -> Path:
        """Where an unfinished trial keeps its last epoch."""
        return self.path / TRIALS / str(number) / "training"

    def trial(self, number: int) -> Trial | None:
        stored = self.read(_record(number), _KIND)
        return Trial.from_dict(stored) if stored else None

    def trials(self) -> list[Trial]:
        numbers = sorted(int(path.parent.name) for path in self.path.glob(_record("[0-9]*")))
        return [trial for trial in map(self.trial, numbers) if trial]

    def record(self, trial: Trial, revision: str) -> None:
        self.write(_record(trial.number), _KIND, dataclasses.asdict(trial) | {"revision": revision})

    def outdated(self, revision: str) -> list[Trial]:
        """The trials that were scored by other attacks than today's."""
        return [
            trial
            for trial in self.trials()
            if self.checkpoint(trial.number).exists()
            and trial.measurement
            and (self.read(_record(trial.number), _KIND) or {}).get("revision") != revision
        ]

    def has_finished(self, max_trials: int | None) -> bool:
        """Whether a search of this length has run to its end here."""
        path = self.path / RESULT_FILE
        if not path.exists():
            return False
        result = SearchResult.load(path)
        return result.max_trials == max_trials and len(result.records) == len(self.trials())

    def summarize(self, result: SearchResult) -> None:
        result.save(self.path / RESULT_FILE)
        write_csv(result.trials, self.path / TABLE_FILE)

    def export_with(self, details: dict[str, Any], gradients: bool) -> Path | None:
        """The newest export, if it was made with these arguments, which name its trial."""
        versions = exports.versions(self.path / BEST) if (self.path / BEST).exists() else {}
        if not versions:
            return None
        newest = versions[max(versions)]
        stored = documents.parse(newest / exports.METADATA_FILE, exports.unstamp)
        same = documents.dumps({name: stored["details"].get(name) for name in details}) == documents.dumps(
            details
        )
        return newest if same and stored["gradients"] == gradients else None


def _record(number: int | str) -> str:
    return f"{TRIALS}/{number}/trial.json"
