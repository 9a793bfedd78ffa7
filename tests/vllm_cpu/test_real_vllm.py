"""Runs cases/ in vLLM's environment: in one process, since importing vLLM costs more than most of them.

To run only some cases: VLM_GRPO_VLLM_CASES='killed or gateway' pytest -s tests/vllm_cpu
The real SmolVLM costs a third as much as all the rest, so it runs only when named in that way.
"""

import os
from pathlib import Path

import pytest

from tests.support.vllm import pytest_with_vllm

CASES = Path(__file__).with_name("cases")


@pytest.mark.slow
def test_the_cases_pass_on_the_real_vllm(tmp_path):
    # The servers come first: they are forked, and must not inherit a colocated vLLM instance.
    files = [CASES / name for name in ("asynchronous.py", "served.py", "colocated.py")]
    assert pytest_with_vllm(tmp_path, *files, "-k", os.environ.get("VLM_GRPO_VLLM_CASES", "not smolvlm")) == 0
