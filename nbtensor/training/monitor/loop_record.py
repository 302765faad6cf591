"""The readings and findings of a loop of the user's own."""

from dataclasses import replace

from nbtensor.training.monitor.data_checks import DataFacts
from nbtensor.training.monitor.findings import diagnose
from nbtensor.training.monitor.probes import Snapshots
from nbtensor.training.monitor.readings import Finding, Reading
from nbtensor.training.run import Run


class LoopRecord:
    """The readings of a loop. Unlike `LoopHealth`, it holds no model."""

    def __init__(self, total: int | None, data: DataFacts) -> None:
        self.snapshots: Snapshots[Reading] = Snapshots(total)
        self._data = data

    def readings(self, run: Run) -> list[Reading]:
        return [reading for _, reading in self.snapshots.items]

    def findings(self, run: Run) -> list[Finding]:
        return diagnose(run, self.readings(run), self._data)

    def record(self, run: Run) -> tuple[list[Reading], list[Finding]]:
        return self.readings(run), self.findings(run)

    def judged(self, run: Run, reading: Reading | None) -> Reading | None:
        """A new reading, with what the run has shown up to it."""
        if reading is None:
            return None
        earlier = [one for one in self.readings(run) if one.step < reading.step]
        return replace(reading, findings=tuple(diagnose(run, [*earlier, reading], self._data)))

    def conclude(self, run: Run) -> None:
        """The last reading also gets what only the run's end has shown."""
        if self.snapshots.items:
            step, reading = self.snapshots.items[-1]
            self.snapshots.add(step, replace(reading, findings=tuple(self.findings(run))))
