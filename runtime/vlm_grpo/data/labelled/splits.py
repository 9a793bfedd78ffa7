"""The names of the splits of a YOLO data set or of class folders."""

from collections.abc import Sequence

from vlm_grpo.core.findings import InputError

_TRAINING = ("train", "training")
_VALIDATION = ("validation", "val", "valid", "dev", "eval")
_TEST = ("test", "testing")


def is_split(name: str) -> bool:
    return name.lower() in _TRAINING + _VALIDATION + _TEST


def chosen_split(present: Sequence[str], split: str | None, held_out: bool, source: str) -> str:
    """A named split is also found under its other names: Roboflow's `valid` is Ultralytics' `val`."""
    wanted: Sequence[str] = _VALIDATION + _TEST if held_out else _TRAINING
    if split:
        synonyms = next((names for names in (_TRAINING, _VALIDATION, _TEST) if split.lower() in names), ())
        wanted = (split.lower(), *synonyms)
    by_name = {name.lower(): name for name in present}
    if chosen := next((by_name[name] for name in wanted if name in by_name), None):
        return chosen
    fix = f"Write PATH@SPLIT with one of its splits: {', '.join(present) or 'none'}."
    fix += " Or hold out part of the training rows with --val_split_ratio." if held_out else ""
    raise InputError("no-rows", f"The data set has no split {wanted[0]!r}.", fix, source)
