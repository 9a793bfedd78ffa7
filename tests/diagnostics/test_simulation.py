"""Compares the verdicts of simulated runs with their known true behaviour."""

import pytest

from tests.diagnostics import simulation
from tests.support.running import ROOT


@pytest.mark.slow
def test_at_most_2_percent_are_confidently_wrong_and_long_runs_are_decided():
    counts = simulation.tally(seed=77, runs=25)
    wrong = sum(simulation.wrong(truth, verdicts) for (truth, _), verdicts in counts.items())
    assert wrong <= 0.02 * 25 * len(counts)
    for truth, right in simulation.RIGHT.items():  # "cannot tell" alone would never be wrong
        assert sum(counts[truth, "long"][verdict] for verdict in right) > 25 / 2, truth


@pytest.mark.exhaustive
def test_the_table_in_the_manual_is_current():
    page = (ROOT / "sub-skills/training-workflows/references/diagnosis-accuracy.md").read_text()
    assert simulation.table(simulation.tally(simulation.SEED, simulation.RUNS)) in page
