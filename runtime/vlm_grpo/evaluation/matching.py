"""Telling which row a prediction is for, from whatever both sides record."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from vlm_grpo.evaluation.predictions import Prediction

Parts = tuple[str, ...]  # of a path


@dataclass(frozen=True)
class _Marks:
    id: str | None
    images: tuple[Parts, ...]  # as the rows spell them, where that is clear
    meant: tuple[set[Parts], ...]  # for each image, those of the rows that it can be
    question: str | None
    answer: str | None
    has_boxes: bool

    @classmethod
    def of(cls, one: Prediction, meanings: dict[Parts, set[Parts]]) -> "_Marks":
        paths = [_parts(image) for image in one.images]
        meant = tuple(meanings.get(path, set()) for path in paths)
        images = tuple(min(some) if len(some) == 1 else path for path, some in zip(paths, meant, strict=True))
        question = None if one.question is None else " ".join(one.question.replace("<image>", " ").split())
        return cls(one.id, images, meant, question, one.answer, bool(one.boxes))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(path[-1] for path in self.images)


def _whole(one: _Marks) -> Hashable:
    return None if one.question is None or one.answer is None else (one.images, one.question, one.answer)


_IDENTITIES: tuple[Callable[[_Marks], Hashable], ...] = (
    lambda one: (one.images, one.question) if one.images and one.question is not None else None,
    lambda one: (one.names, one.question) if one.images and one.question is not None else None,
    lambda one: one.id,
    lambda one: one.images or None,
    lambda one: one.question,
)


def match(predictions: Sequence[Prediction], rows: Sequence[Prediction]) -> list[int | None]:
    """For each prediction, the place of its row. Order decides only where nothing speaks against it."""
    if len(predictions) == len(rows) and not any(one.id or one.images or one.question for one in predictions):
        return list(range(len(rows)))
    meanings = _meanings(_paths(predictions), _paths(rows))
    return _match([_Marks.of(one, meanings) for one in predictions], [_Marks.of(row, {}) for row in rows])


def paths_meant(path: str, known: Sequence[str]) -> set[str]:
    meant = _meanings({_parts(path)}, set(map(_parts, known))).get(_parts(path), set())
    return {one for one in known if _parts(one) in meant}


def _match(predictions: Sequence[_Marks], rows: Sequence[_Marks]) -> list[int | None]:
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


def _parts(path: str) -> Parts:
    return tuple(part for part in re.split(r"[/\\]", path) if part not in ("", ".")) or (path,)


def _paths(predictions: Iterable[Prediction]) -> set[Parts]:
    return {_parts(image) for one in predictions for image in one.images}


def _by_ending(paths: Iterable[Parts]) -> dict[Parts, set[Parts]]:
    by_ending = defaultdict(set)
    for path in paths:
        for start in range(len(path)):
            by_ending[path[start:]].add(path)
    return dict(by_ending)


def _meanings(given: set[Parts], known: set[Parts]) -> dict[Parts, set[Parts]]:
    """For each given path, the known ones that share its longest ending: the images may have been moved."""
    known_by, given_by, meanings = _by_ending(known), _by_ending(given), {}
    for path in given:
        ending = next((path[start:] for start in range(len(path)) if path[start:] in known_by), None)
        if ending is None:
            continue
        found = {ending} if ending in known else known_by[ending]
        # Where the folders above the ending differ, it must name one image on each side.
        if ending == path or len(found) == len(given_by[ending]) == 1:
            meanings[path] = found
    return meanings


def _grouped(rows: Sequence[_Marks], identity: Callable[[_Marks], Hashable]) -> dict[Hashable, list[int]]:
    grouped = defaultdict(list)
    for index, key in enumerate(map(identity, rows)):
        if key is not None:
            grouped[key].append(index)
    return dict(grouped)


def _agree(one: _Marks, row: _Marks) -> bool:
    """Ids restart in every file, so an equal id does not outweigh another image or question."""
    shorter, longer = sorted(((one.question or "").casefold(), (row.question or "").casefold()), key=len)
    if shorter not in longer:  # either may have a template around it
        return False
    if one.images and row.images:
        return len(one.images) == len(row.images) and all(map(set.__contains__, one.meant, row.images))
    return one.answer is None or row.answer is None or one.answer == row.answer or row.has_boxes


def _in_step(one: _Marks, row: _Marks) -> bool:
    """For files whose rows cannot be told apart, such as one question that is asked of unnamed images."""
    pairs = ((one.id, row.id), (one.question, row.question))
    return all(None in pair or pair[0] == pair[1] for pair in pairs) and _agree(one, row)
