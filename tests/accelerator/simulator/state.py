"""How the simulated device is set up, and what it has seen."""

import threading
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

PATIENCE = 60  # seconds until a wait counts as a hang
_HERE = str(Path(__file__).parent)


@dataclass
class Settings:
    float64: bool = True
    early_copies: bool = False  # copies on side streams run at once, and not as late as they may


@dataclass
class Record:
    syncs: list = field(default_factory=list)  # the stack of each call that made the host wait
    kernels: Counter = field(default_factory=Counter)  # the Triton kernels that have run, by name
    collectives: Counter = field(default_factory=Counter)

    def note_sync(self):
        stack = traceback.StackSummary.extract(traceback.walk_stack(None), limit=12, lookup_lines=False)
        outside = [frame for frame in stack if not frame.filename.startswith(_HERE)]
        where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in outside)
        self.syncs.append(f"{threading.current_thread().name}: {where}")

    def clear(self):
        for seen in vars(self).values():
            seen.clear()


settings, record = Settings(), Record()
