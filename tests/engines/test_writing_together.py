"""Checkpoints and rollouts that the ranks write together, in the background."""

import re

import pytest
import torch
from vlm_grpo.training.checkpoints.manifest import open_checkpoint, write_manifest
from vlm_grpo.training.checkpoints.shard_files import Piece, StoredTensors, write_pieces

from tests.engines.test_checkpoints import rewound
from tests.support.engines import ENGINES, assert_same_run
from tests.support.exports import logits
from tests.support.rows import read_jsonl, read_rollout
from tests.support.running import ROOT, command, optimizer_state_of, succeed, weights_of


def test_any_rows_are_read_from_the_pieces_and_a_missing_piece_is_an_error(tmp_path):
    whole = torch.arange(21.0).view(7, 3)
    write_pieces(tmp_path, {"a": Piece(whole[:3]), "step": Piece(torch.tensor(5.0))}, 0)
    (middle,) = write_pieces(tmp_path, {"a": Piece(whole[3:6], 3)}, 1)
    write_pieces(tmp_path, {"a": Piece(whole[6:], 6)}, 2)
    stored = StoredTensors(tmp_path)
    assert stored["a"].equal(whole) and stored.rows("a", range(2, 7)).equal(whole[2:]) and stored["step"] == 5
    assert stored.rows("a", range(8, 8)).shape == (0, 3)
    middle.unlink()
    with pytest.raises(ValueError, match="each row of a"):
        StoredTensors(tmp_path)["a"]


@pytest.mark.slow
def test_training_goes_on_during_a_save_and_the_checkpoint_is_of_its_own_step(ranks, job, alone, tmp_path):
    fault = ["slow_writer", 1, [str(tmp_path / "metrics.jsonl"), 2]]
    ranks.succeed("train", **job | ENGINES["fsdp"], save_steps=1, output_dir=tmp_path, fault=fault)
    saved, expected = (folder / "checkpoint-1" for folder in (tmp_path, alone(save_steps=1)))
    torch.testing.assert_close(logits(saved), logits(expected), rtol=0, atol=1e-4)
    torch.testing.assert_close(optimizer_state_of(saved), optimizer_state_of(expected), rtol=1e-3, atol=1e-6)
    manifest = open_checkpoint(saved).manifest
    assert (manifest.format_version, manifest.progress.step) == (
        2,
        1,
    ) and manifest.files.keys() == manifest.checksums.keys()
    of_second = sum(
        size
        for name, size in manifest.files.items()
        if name.startswith(("model-00002", "training/optimizer/shard-00002"))
    )
    assert 0.45 < of_second / sum(manifest.files.values()) < 0.55


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [((4, {"fsdp_size": 2}), (3, {})), ((3, {}), (2, ENGINES["zero3"]))])
def test_a_checkpoint_resumes_on_other_ranks(ranks, job, alone, first, second, tmp_path):
    ranks.succeed(
        "train", **job | ENGINES["fsdp"] | first[1] | {"max_steps": 1}, ranks=first[0], output_dir=tmp_path / "a"
    )
    folder = rewound(tmp_path / "a", tmp_path / "b", 1)
    ranks.succeed("train", **job | (second[1] or ENGINES["fsdp"]), ranks=second[0], output_dir=folder)
    assert_same_run(folder, alone())


@pytest.mark.slow
def test_inspect_export_and_pruning_know_the_ranks_files(ranks, job, tmp_path):
    values = job | ENGINES["fsdp"] | {"bf16": True, "save_steps": 1, "save_total_limit": 1, "max_steps": 2}
    ranks.succeed("train", **values, output_dir=tmp_path / "run")
    (saved,) = tmp_path.glob("run/checkpoint-*")
    assert not list(tmp_path.glob("run/kept")) and not list(tmp_path.glob("run/**/.*-*"))
    succeed("checkpoint", "export", saved, output_dir=tmp_path / "exact", dtype="float32")
    (exact,) = (one for name, one in weights_of(tmp_path / "exact").items() if "embed_tokens" in name)
    (master,) = (one for name, one in optimizer_state_of(saved).items() if re.match("master/.*embed_tokens", name))
    assert exact.equal(master) and not exact.equal(exact.bfloat16().float())
    next(saved.glob("training/optimizer/shard-00002*")).unlink()
    found = succeed("checkpoint", "inspect", saved).json
    assert (found["complete"], found["resumable"]) == (True, False)
    resumed = command(
        "train", **values | {"max_steps": 3}, output_dir=tmp_path / "run", resume_from_checkpoint=True
    )
    assert resumed.error["code"] == "checkpoint-incomplete"


@pytest.mark.slow
def test_a_full_disk_on_another_rank_ends_the_run_and_keeps_the_earlier_checkpoint(ranks, job, tmp_path):
    result = ranks.command("train", **job, save_steps=1, output_dir=tmp_path, fault=["in_save", 1, "fill_disk", 2])
    assert result.statuses == [1, 1] and result.error["code"] == "save-failed" and "steps-lost" in result.codes()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "slow"), [(0, 1), (1, 0)])
def test_a_failure_in_training_lets_the_save_under_way_end(ranks, job, victim, slow, tmp_path):
    fault = ["fails_during_slow_save", victim, slow]
    result = ranks.command("train", **job | ENGINES["fsdp"], save_steps=1, output_dir=tmp_path, fault=fault)
    assert all(result.statuses) and open_checkpoint(tmp_path / "checkpoint-1").manifest.resumable
    assert "steps-lost" not in result.stderr


def test_a_checkpoint_without_a_file_that_a_rank_reported_gets_no_manifest(tmp_path):
    manifest = open_checkpoint(ROOT / "tests/checkpoints/stored/format_2/run/checkpoint-1").manifest
    with pytest.raises(FileNotFoundError):
        write_manifest(tmp_path, manifest)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_under_hybrid_sharding_the_first_copy_needs_the_memory_for_all_of_the_state(ranks, job, alone, tmp_path):
    saved = alone(save_steps=1) / "checkpoint-1"
    even_shares = 1.6 * sum(path.stat().st_size for path in saved.rglob("*.safetensors"))
    values = job | ENGINES["fsdp"] | {"max_steps": 1, "fsdp_size": 2}
    results = [
        ranks.succeed(
            "train",
            **values,
            ranks=4,
            output_dir=tmp_path / str(rank),
            fault=["little_host_memory", rank, even_shares],
        )
        for rank in (0, 3)
    ]
    assert ["slow-save" in result.codes() for result in results] == [True, False]


@pytest.mark.slow
def test_without_host_memory_for_a_copy_the_main_rank_writes_alone(ranks, job, tmp_path):
    values = job | ENGINES["fsdp"] | {"max_steps": 1}
    result = ranks.succeed("train", **values, output_dir=tmp_path, fault=["little_host_memory", 1])
    assert (
        "slow-save" in result.codes() and open_checkpoint(tmp_path / "checkpoint-1").manifest.format_version == 1
    )


@pytest.mark.slow
def test_without_a_shared_folder_the_main_rank_writes_everything(ranks, job, alone, tmp_path):
    elsewhere = {"1": ["--output_dir", str(tmp_path / "other")]}
    ranks.succeed("train", **job | ENGINES["fsdp"], output_dir=tmp_path / "run", own_words=elsewhere)
    assert_same_run(tmp_path / "run", alone())
    ours, theirs = (read_rollout(one / "rollouts/step-000002.jsonl") for one in (tmp_path / "run", alone()))
    assert [[c["token_ids"] for c in g["completions"]] for g in ours] == [
        [c["token_ids"] for c in g["completions"]] for g in theirs
    ]
    assert not (tmp_path / "other").exists() and open_checkpoint(tmp_path / "run/checkpoint-3").manifest.resumable


@pytest.mark.slow
def test_tokens_do_not_cross_between_ranks_if_no_group_moves(ranks, job, tmp_path):
    def traffic(length):
        values = job | {"prompts_per_step": 2, "max_steps": 2, "max_completion_length": length}
        file, folder = tmp_path / f"{length}.jsonl", tmp_path / str(length)
        ranks.succeed(
            "train", **values, min_completion_length=length, output_dir=folder, fault=["count_traffic", str(file)]
        )
        return [
            sum(one[kind] for one in read_jsonl(file) if one["step"] == 2) for kind in ("gathered", "exchanged")
        ]

    (short, moved), (long, moved_too) = traffic(100), traffic(200)
    assert (moved, moved_too) == (0, 0) and long < 1.25 * short


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "reinforce_plus_plus", "gamma": 0.9},
        {"use_kl_loss": False, "rollout_is_threshold": [1.5, 0.5], "mask_truncated_completions": True},
    ],
)
def test_values_over_the_whole_step_equal_those_of_one_process(ranks, job, alone, changes, tmp_path):
    ranks.succeed("train", **job | changes, output_dir=tmp_path)
    assert_same_run(tmp_path, alone(**changes))
    for ours, theirs in zip(
        *(read_jsonl(one / "metrics.jsonl") for one in (tmp_path, alone(**changes))), strict=True
    ):
        names = [name for name in theirs if not name.startswith(("time/", "memory/", "decode", "weights_"))]
        assert [ours[name] for name in names] == pytest.approx(
            [theirs[name] for name in names], rel=2e-4, abs=1e-5
        )


@pytest.mark.slow
def test_replies_are_printed_when_filtering_leaves_the_main_rank_no_group(ranks, job, tmp_path):
    (reward := tmp_path / "reward.py").write_text(
        "import os\n\ndef flat_on_main(completions, **_):\n"
        "    return [number % 2 * float(os.environ['RANK']) for number in range(len(completions))]\n"
    )
    values = job | {"reward_funcs": f"{reward}:flat_on_main", "online_filtering": True, "max_steps": 1}
    result = ranks.succeed("train", **values, log_completions=True, output_dir=tmp_path / "run")
    first, *_ = saved = read_jsonl(tmp_path / "run/rollouts/step-000001.jsonl")
    assert {group["rank"] for group in saved} == {1}
    assert len(re.findall(r"(?m)^  [01]\.000  ['\"]", result.logs[0])) == len(first["completions"])
