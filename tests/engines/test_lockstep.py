"""The ranks agree on their passes once, however many passes there are."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vlm_grpo.distributed.engine import Pass
from vlm_grpo.distributed.lockstep import CollectivePass, merged

from tests.support.rows import read_jsonl, row, write_jsonl

PASSES = st.builds(CollectivePass, st.sampled_from(Pass), st.booleans(), st.just(0))


@settings(derandomize=True, max_examples=50, database=None)
@given(st.lists(st.lists(PASSES, max_size=6), max_size=4))
def test_the_schedule_contains_the_passes_of_every_rank_in_order(lists):
    schedule = merged(lists)
    for own in lists:
        remaining = iter(schedule)
        assert all(one in remaining for one in own)


def test_ranks_with_unequal_work_run_as_many_passes_as_the_busiest():
    vision, language = CollectivePass(Pass.VISION, False, 0), CollectivePass(Pass.LANGUAGE, True, 0)
    assert list(merged([[language] * 3, [vision, vision, language], []])) == [vision] * 2 + [language] * 3


@pytest.mark.slow
def test_more_micro_batches_need_no_more_agreements(ranks, job, tmp_path):
    def agreements(size):
        values = job | {"per_device_train_batch_size": size, "max_steps": 1, "output_dir": tmp_path / str(size)}
        ranks.succeed("train", **values, engine="fsdp", fault=["count_agreements", str(tmp_path / f"{size}.log")])
        return len(read_jsonl(tmp_path / f"{size}.log"))

    # The reference, the update and the vision gradients each agree at their start and at their end. The pass for
    # old log-probs has no work, and agrees once.
    assert agreements(1) == agreements(8) == 2 * 7


@pytest.mark.slow
def test_equal_work_needs_no_dummy_pass_when_the_reference_shares_the_vision_modules(ranks, job, mixed, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("?", image=str(mixed.parent / "a.png"))] * 2)
    values = job | {"data_file_paths": rows, "prompts_per_step": 2, "freeze_vision_modules": True, "max_steps": 1}
    fault = ["count_dummy_passes", str(tmp_path / "dummies")]
    ranks.succeed("train", **values, engine="fsdp", output_dir=tmp_path / "run", fault=fault)
    assert not (tmp_path / "dummies").exists()
