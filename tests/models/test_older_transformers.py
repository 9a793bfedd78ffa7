"""The `vllm` extra installs an older transformers than a plain install does. The families must work with both."""

import pytest

from tests.support.vllm import pytest_with_vllm

FILES = [
    *(f"tests/models/test_{name}.py" for name in ("video", "masks", "original_internvl")),
    "tests/models/test_families.py::test_every_family_keeps_the_contract",
    "tests/export/test_published_layout.py",
    "tests/published",
]


@pytest.mark.slow
def test_the_family_tests_pass_on_the_transformers_that_vllm_installs(tmp_path):
    assert pytest_with_vllm(tmp_path, *FILES) == 0
