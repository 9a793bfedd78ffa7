"""Matches predictions to rows, by the fields that both of them record."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from vlm_grpo.tools.evaluation.predictions import Prediction

Parts = tuple[str, ...]  # the components of a path


@dataclass(frozen=True)
class _RowKeys:
    id: str | None
    images: tuple[Parts, ...]  # each path as the rows write it, if it matches exactly one of their paths
    candidates: tuple[set[Parts], ...]  # for each image, the rows' image paths that it may refer to
    question: str | None
    answer: str | None
    has_boxes: bool

    @classmethod
    def of(cls, one: Prediction, path_matches: dict[Parts, set[Parts]]) -> "_RowKeys":
        paths = [_parts(image) for image in one.images]
        candidates = tuple(path_matches.get(path, set()) for path in paths)
        images = tuple(min(some) if len(some) == 1 else path for path, some in zip(paths, candidates, strict=True))
        question = None if one.question is None else " ".join(one.question.replace("<image>", " ").split())
        return cls(one.id, images, candidates, question, one.answer, bool(one.boxes))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(path[-1] for path in self.images)


def _full_identity(one: _RowKeys) -> Hashable:
    return None if one.question is None or one.answer is None else (one.images, one.question, one.answer)


_IDENTITIES: tuple[Callable[[_RowKeys], Hashable], ...] = (
    lambda one: (one.images, one.question) if one.images and one.question is not None else None,
    lambda one: (one.names, one.question) if one.images and one.question is not None else None,
    lambda one: one.id,
    lambda one: one.images or None,
    lambda one: one.question,
)


def match(predictions: Sequence[Prediction], rows: Sequence[Prediction]) -> list[int | None]:
    """For each prediction, the index of its row. Matching by order is used only if no field contradicts it."""
    if len(predictions) == len(rows) and not any(one.id or one.images or one.question for one in predictions):
        return list(range(len(rows)))
    path_matches = _match_paths(_paths(predictions), _paths(rows))
    return _match([_RowKeys.of(one, path_matches) for one in predictions], [_RowKeys.of(row, {}) for row in rows])


def matching_paths(path: str, known: Sequence[str]) -> set[str]:
    candidates = _match_paths({_parts(path)}, set(map(_parts, known))).get(_parts(path), set())
    return {one for one in known if _parts(one) in candidates}


def _match(predictions: Sequence[_RowKeys], rows: Sequence[_RowKeys]) -> list[int | None]:
    row_indices: list[int | None] = [None] * len(predictions)
    identical_rows, used = _grouped(rows, _full_identity), Counter[Hashable]()
    for index, key in enumerate(map(_full_identity, predictions)):
        if key in identical_rows:  # identical rows get their predictions in round-robin order
            row_indices[index] = identical_rows[key][used[key] % len(identical_rows[key])]
            used[key] += 1
    for identity in _IDENTITIES:
        grouped = _grouped(rows, identity)
        for index, one in enumerate(predictions):
            found = grouped.get(identity(one), []) if row_indices[index] is None else []
            if len(found) == 1 and _agree(one, rows[found[0]]):
                row_indices[index] = found[0]
    if len(predictions) == len(rows) and None in row_indices and all(map(_can_match_by_order, predictions, rows)):
        return list(range(len(rows)))
    return row_indices


def _parts(path: str) -> Parts:
    return tuple(part for part in re.split(r"[/\\]", path) if part not in ("", ".")) or (path,)


def _paths(predictions: Iterable[Prediction]) -> set[Parts]:
    return {_parts(image) for one in predictions for image in one.images}


def _by_suffix(paths: Iterable[Parts]) -> dict[Parts, set[Parts]]:
    by_suffix = defaultdict(set)
    for path in paths:
        for start in range(len(path)):
            by_suffix[path[start:]].add(path)
    return dict(by_suffix)


def _match_paths(given: set[Parts], known: set[Parts]) -> dict[Parts, set[Parts]]:
    """For each given path, the known paths with the longest common suffix. The images may have been moved."""
    known_by_suffix, given_by_suffix, path_matches = _by_suffix(known), _by_suffix(given), {}
    for path in given:
        suffix = next((path[start:] for start in range(len(path)) if path[start:] in known_by_suffix), None)
        if suffix is None:
            continue
        found = {suffix} if suffix in known else known_by_suffix[suffix]
        # If the folders before the suffix differ, the suffix must identify exactly one image on each side.
        if suffix == path or len(found) == len(given_by_suffix[suffix]) == 1:
            path_matches[path] = found
    return path_matches


def _grouped(rows: Sequence[_RowKeys], identity: Callable[[_RowKeys], Hashable]) -> dict[Hashable, list[int]]:
    grouped = defaultdict(list)
    for index, key in enumerate(map(identity, rows)):
        if key is not None:
            grouped[key].append(index)
    return dict(grouped)


def _agree(one: _RowKeys, row: _RowKeys) -> bool:
    """Whether the question, images and answer are compatible. An equal id is not enough: ids restart per file."""
    shorter, longer = sorted(((one.question or "").casefold(), (row.question or "").casefold()), key=len)
    if shorter not in longer:  # either question may be wrapped in a template
        return False
    if one.images and row.images:
        return len(one.images) == len(row.images) and all(map(set.__contains__, one.candidates, row.images))
    return one.answer is None or row.answer is None or one.answer == row.answer or row.has_boxes


def _can_match_by_order(one: _RowKeys, row: _RowKeys) -> bool:
    """For files whose rows cannot be told apart, such as rows with the same question and unnamed images."""
    pairs = ((one.id, row.id), (one.question, row.question))
    return all(None in pair or pair[0] == pair[1] for pair in pairs) and _agree(one, row)
