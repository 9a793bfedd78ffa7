"""A cold start, distillation and the entropy options make the same update under each engine."""

import pytest
import torch

from tests.support.engines import ENGINES, assert_same_run
from tests.support.rows import read_jsonl
from tests.support.running import exhaustive, succeed, weights_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("engine", ["fsdp", "zero3", *exhaustive("ddp", "zero2")])
def test_cold_start(ranks, job, alone, engine, tmp_path):
    changes = {"supervised": True, "reply_template": "{Answer}!", "max_steps": 2, "use_peft": engine == "zero3"}
    ranks.succeed("train", **job | changes | ENGINES[engine], output_dir=tmp_path)
    ours, theirs = (
        [step[name] for step in read_jsonl(folder / "metrics.jsonl") for name in ("loss", "grad_norm", "entropy")]
        for folder in (tmp_path, alone(**changes))
    )
    assert ours == pytest.approx(theirs, rel=2e-4)
    torch.testing.assert_close(weights_of(tmp_path), weights_of(alone(**changes)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("engine", ["fsdp", "zero3", *exhaustive("ddp", "zero2")])
def test_a_teacher_with_entropy_options_and_skipping(ranks, job, alone, tiny, engine, tmp_path):
    changes = {"teacher_model": tiny("qwen2_5_vl", 1), "entropy_coef": 0.1, "top_entropy_quantile": 0.5}
    changes |= {"skip_flat_prompts": True, "adv_estimator": "gdpo", "max_steps": 2, "use_peft": engine == "zero3"}
    ranks.succeed("train", **job | changes | ENGINES[engine], output_dir=tmp_path)
    assert_same_run(tmp_path, alone(**changes))


def test_curate_on_two_ranks_equals_one_process(ranks, job, tmp_path):
    ranks.succeed("curate", **job, output_dir=tmp_path / "two")
    succeed("curate", **job, output_dir=tmp_path / "one")
    assert read_jsonl(tmp_path / "two/rows.jsonl") == read_jsonl(tmp_path / "one/rows.jsonl") != []
