"""Telling which row a prediction is for, from whatever both sides record."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from vlm_grpo.evaluation.predictions import Prediction


def _images(one: Prediction) -> tuple[str, ...] | None:
    return tuple(map(os.path.basename, one.images)) or None


def _question(one: Prediction) -> str | None:
    return None if one.question is None else one.question.replace("<image>", "").strip()


def _whole(one: Prediction) -> Hashable:
    return None if one.question is None or one.answer is None else (_images(one), _question(one), one.answer)


def _asked(one: Prediction) -> Hashable:
    return (_images(one), _question(one)) if one.images and one.question is not None else None


_IDENTITIES: tuple[Callable[[Prediction], Hashable], ...] = (_asked, lambda one: one.id, _images, _question)


def match(predictions: Sequence[Prediction], rows: Sequence[Prediction]) -> list[int | None]:
    """For each prediction, the place of its row. Only predictions that name nothing are matched by their order."""
    if len(predictions) == len(rows) and not any(one.id or one.images or one.question for one in predictions):
        return list(range(len(rows)))
    places: list[int | None] = [None] * len(predictions)
    twins, used = _grouped(rows, _whole), Counter[Hashable]()
    for index, key in enumerate(map(_whole, predictions)):
        if key in twins:  # rows that are alike in everything take turns
            places[index] = twins[key][used[key] % len(twins[key])]
            used[key] += 1
    for identity in _IDENTITIES:
        grouped = _grouped(rows, identity)
        for index, one in enumerate(predictions):
            found = grouped.get(identity(one), []) if places[index] is None else []
            if len(found) == 1 and _agree(one, rows[found[0]]):
                places[index] = found[0]
    if len(predictions) == len(rows) and None in places and all(map(_in_step, predictions, rows)):
        return list(range(len(rows)))
    return places


def _grouped(rows: Sequence[Prediction], identity: Callable[[Prediction], Hashable]) -> dict[Hashable, list[int]]:
    grouped = defaultdict(list)
    for index, key in enumerate(map(identity, rows)):
        if key is not None:
            grouped[key].append(index)
    return dict(grouped)


def _agree(one: Prediction, row: Prediction) -> bool:
    """Ids restart in every file, so an equal id does not outweigh another image."""
    if one.images and row.images:
        return _images(one) == _images(row)
    return one.answer is None or row.answer is None or one.answer == row.answer or bool(row.boxes)


def _in_step(one: Prediction, row: Prediction) -> bool:
    """For files whose rows cannot be told apart, such as one question that is asked of unnamed images."""
    return all(None in (key(one), key(row)) or key(one) == key(row) for key in _IDENTITIES) and _agree(one, row)
