"""Runs cases/families.py in vLLM's environment. It is a file of its own, so that it gets a core of its own."""

from pathlib import Path

import pytest

from tests.support.vllm import pytest_with_vllm


@pytest.mark.slow
def test_every_family_samples_on_the_real_vllm(tmp_path):
    assert pytest_with_vllm(tmp_path, Path(__file__).with_name("cases") / "families.py") == 0
