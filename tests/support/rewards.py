"""Reward files for the tests."""

import random

# SymPy takes hours over it.
ENDLESS = r"\sum_{k=1}^{10^{9}} \frac{1}{k^2+\sin k}"


def spread(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def noisy(completion_ids, **_):
    return [sum(ids) % 7 / 7 + random.random() for ids in completion_ids]


def constant(completions, **_):
    return [0.1] * len(completions)


def parity(completion_ids, solution, **_):
    """Even first tokens are right for the answer 0, and odd ones for 1."""
    return [float(str(ids[0] % 2) in answer) for ids, answer in zip(completion_ids, solution, strict=True)]


def only_two_images(completion_ids, problem, **_):
    """Of the mixed rows, only the third tells its replies apart."""
    return [sum(ids) % 7 / 7 * ("Two?" in text) for ids, text in zip(completion_ids, problem, strict=True)]
