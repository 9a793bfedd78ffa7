"""What a run did on the device, and which of CUDA's rules it broke.

A violation is recorded, and the run continues. An exception would show only the first violation. The trainer might
also catch the exception, because it falls back to a slower path on some CUDA errors.
"""

import sys
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field

MIXED_DEVICES = "mixed devices"
SYNC_IN_CAPTURE = "host sync in a graph capture"
SYNC_IN_WARM_UP = "host sync in a graph's warm-up"


@dataclass
class Record:
    # references/testing-cuda.md lists the names.
    counts: Counter = field(default_factory=Counter)
    # Both are keyed by "WHAT at WHERE". A violation's key starts with its kind.
    syncs: Counter = field(default_factory=Counter)
    violations: Counter = field(default_factory=Counter)

    def to_json(self):
        return {name: dict(counter) for name, counter in vars(self).items()}

    @classmethod
    def from_json(cls, values):
        return cls(**{name: Counter(counter) for name, counter in values.items()})

    def require_no_violations(self):
        if self.violations:
            lines = [f"  {text} ({times} times)" for text, times in self.violations.items()]
            raise AssertionError("\n".join(["The run broke the rules of the pretend CUDA device:", *lines]))


class Monitor:
    """The state that all modules of the pretend device share."""

    def __init__(self):
        self.record = Record()
        self.capturing = None  # the graph that is being captured
        self.sync_debug_mode = 0

    def count(self, name):
        self.record.counts[name] += 1

    def violation(self, kind, what):
        self.record.violations[f"{kind}: {what} at {_call_site()}"] += 1

    def sync(self, what):
        """Records that the host waits for the device."""
        self.record.syncs[f"{what} at {_call_site()}"] += 1
        if self.capturing:
            self.violation(SYNC_IN_CAPTURE, what)
        elif self.sync_debug_mode:
            # The trainer turns this mode on for the step before a capture, and gives up the graph on a warning.
            self.violation(SYNC_IN_WARM_UP, what)
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def is_inside_model():
    return any("/transformers/models/" in path for path, _ in _stack())


def _call_site():
    """The innermost line of vlm_grpo on the stack, and the line of transformers or peft that it called into."""
    library = ""
    for path, line in _stack():
        if "/vlm_grpo/" in path:
            return f"{path.rpartition('/vlm_grpo/')[2]}:{line}{library}"
        if not library and ("/transformers/" in path or "/peft/" in path):
            library = f", in {path.rpartition('/')[2]}:{line}"
    return f"a line outside vlm_grpo{library}"


def _stack():
    """From the innermost frame outward."""
    return ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1)))
