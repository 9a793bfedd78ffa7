"""Replayed steps against decoding step by step. A tape has a CUDA graph's terms: no Python runs again."""

import json
import shutil

import pytest
import torch
from vlm_grpo.findings import RunError
from vlm_grpo.rollout import replaying
from vlm_grpo.rollout.drawing import Request
from vlm_grpo.rollout.group import completions_of
from vlm_grpo.rollout.sampler import BuiltinSampler
from vlm_grpo.rollout.tape import Tape

from tests.support.episodes import GAMES, play
from tests.support.rows import row, write_jsonl
from tests.support.running import Parts

FAMILIES = ["idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "internvl"]
NARROWED = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5}


@pytest.fixture(params=["cpu", "cuda's schedule", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda's schedule":
        for name in ("burst", "idle_share", "growth"):
            monkeypatch.setattr(replaying.Tapes, name, getattr(replaying.CudaGraphs, name))
    return {"use_cpu": False, "bf16": False} if request.param == "cuda" else {}


def samplers(parts):
    """One that replays, one that does not, and the notes of the first."""
    notes, plain = [], parts.settings.model_copy(update={"replay_decoding": False})
    replayed = BuiltinSampler(parts.policy, parts.encoder, parts.settings, report=notes.append)
    return replayed, BuiltinSampler(parts.policy, parts.encoder, plain), notes


def requests_of(parts):
    count = parts.settings.num_generations
    return [
        *(Request(one, count, (0, n)) for n, one in enumerate(parts.prompts)),
        Request(parts.prompts[0], 1, None),
    ]


def assert_same(groups, expected):
    for ours, theirs in zip(completions_of(groups), completions_of(expected), strict=True):
        assert (ours.token_ids, ours.finished) == (theirs.token_ids, theirs.finished)
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=2e-5)


def passes_of(parts):
    rows = []
    parts.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
    return rows


@pytest.mark.parametrize("family", FAMILIES)
def test_replays_draw_what_single_steps_draw(tiny, mixed, family, device):
    parts = Parts(tiny(family), mixed, min_completion_length=10, max_completion_length=40, beta=0, **device)
    replayed, plain, notes = samplers(parts)
    expected, passes = plain.sample(requests_of(parts), 0), passes_of(parts)
    assert_same(replayed.sample(requests_of(parts), 0), expected)
    assert not notes
    lengths = {len(one.token_ids) for one in completions_of(expected)}
    assert len(lengths) > 8 and len(passes) <= 8 < max(lengths) / 2


@pytest.mark.parametrize(
    "values",
    [NARROWED, {"use_peft": True}, {"fp32_lm_head": True}, {"min_completion_length": 258, "num_generations": 2}],
    ids=["narrowed", "lora", "fp32 head", "outgrowing the cache"],
)
def test_with_other_settings(tiny, mixed, device, values):
    length = values.get("min_completion_length", 0) + 20
    parts = Parts(tiny("qwen2_5_vl"), mixed, max_completion_length=length, beta=0, **device, **values).disturb()
    replayed, plain, notes = samplers(parts)
    assert_same(replayed.sample(requests_of(parts)[-3:], 0), plain.sample(requests_of(parts)[-3:], 0))
    assert not notes


def test_dynamic_rope_is_replayed_and_stays_in_the_config(tiny, mixed, tmp_path, device):
    folder = shutil.copytree(tiny("internvl"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    parts, plain = (Parts(folder, mixed, beta=0, share_prompt=shares, **device) for shares in (True, False))
    replayed, _, notes = samplers(parts)
    assert_same(replayed.sample(requests_of(parts), 0), plain.sampler.sample(requests_of(plain), 0))
    assert not notes and parts.policy.model.config.text_config.rope_parameters["rope_type"] == "dynamic"


def test_a_text_model_with_experts(tiny, tmp_path, device):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("Why?"), row("And why not?")])
    parts = Parts(tiny("qwen3_moe"), rows, beta=0, **device)
    replayed, plain, _ = samplers(parts)
    assert_same(replayed.sample(requests_of(parts), 0), plain.sample(requests_of(parts), 0))


def test_a_turn_that_ran_on_past_its_end_leaves_nothing_in_its_episode(tiny, device):
    values = {"env": f"{GAMES}:Gallery", "max_turns": 3, "max_completion_length": 20, "beta": 0}
    parts = Parts(tiny("qwen3_vl"), "generated@2", **values, **device)
    replayed, plain, notes = samplers(parts)
    groups = play(parts, replayed)
    assert max(len(one.episode.replies) for one in completions_of(groups)) == 3 and not notes
    assert_same(groups, play(parts, plain))


def test_rows_that_have_ended_are_dropped(tiny, mixed):
    parts = Parts(tiny("idefics3"), mixed, num_generations=16, max_completion_length=40, beta=0)
    passes = passes_of(parts)
    parts.sample()
    sizes = passes[1:]  # of the recorded steps
    assert sizes[0] > 80 and sizes[-1] < 16 and sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: float(logits[0, 0]),
        lambda logits: logits[0].tolist()[0],
        lambda logits: len(logits[logits > 0]) / 100,
        lambda logits: float(logits.cpu().numpy()[0, 0]),
    ],
    ids=["item", "tolist", "mask", "numpy"],
)
def test_a_step_that_reads_values_is_not_replayed(tiny, mixed, device, read):
    parts = Parts(tiny("idefics3"), mixed, beta=0, **device)
    parts.policy.head.register_forward_hook(lambda _, __, logits: logits * (1 + abs(read(logits)) / 1e9))
    replayed, plain, notes = samplers(parts)
    for _ in range(2):
        assert_same(replayed.sample(requests_of(parts), 0), plain.sample(requests_of(parts), 0))
    assert [note.code for note in notes] == ["kernel-fallback"]


def test_inference_mode_hides_copies_from_a_tape_so_none_is_replayed(tiny, mixed):
    parts = Parts(tiny("idefics3"), mixed, beta=0)
    replayed, plain, notes = samplers(parts)
    expected = plain.sample(requests_of(parts), 0)
    with torch.inference_mode():
        assert_same(replayed.sample(requests_of(parts), 0), expected)
    assert "inference mode" in notes[0].message


def test_weights_that_break_within_a_burst_are_named(tiny, mixed, device):
    parts = Parts(tiny("idefics3"), mixed, beta=0, min_completion_length=8, **device)
    drawn = parts.sample([0])[0].completions[0].token_ids
    unprompted = next(token for token in drawn[2:] if token not in parts.prompts[0].token_ids)
    parts.policy.model.get_input_embeddings().weight.data[unprompted] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        parts.sample([0])


def test_a_tape_follows_views_writes_in_place_and_several_results():
    def step(state, log, turn):
        ordered, places = (state * 1.5).sin().sort(dim=1)
        scratch = torch.zeros_like(ordered)
        scratch[:, 1:].add_(ordered[:, :-1]).unsqueeze_(0)
        halves = (scratch + places.double().float()).T.contiguous().chunk(2)
        state.copy_(torch.cat(halves[::-1]).T + state.clone().roll(1, 0))
        log.index_copy_(0, turn, state.sum()[None])
        turn.add_(1)

    plain, taped = ([torch.arange(24.0).view(4, 6), torch.zeros(9), torch.tensor([0])] for _ in range(2))
    tape = Tape(lambda: step(*taped))
    for _ in range(8):
        tape.replay()
    for _ in range(9):
        step(*plain)
    torch.testing.assert_close(taped, plain, rtol=0, atol=0)


@pytest.mark.gpu
def test_in_bf16_the_host_waits_once_a_burst_and_not_once_a_token(tiny, mixed):
    def waits(length):
        lengths = {"min_completion_length": length, "max_completion_length": length}
        parts = Parts(tiny("qwen2_5_vl"), mixed, use_cpu=False, beta=0, **lengths)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                groups = parts.sample([1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert parts.gradients(groups)[0]["sampler_gap"] < 0.05
        return sum("synchronizing CUDA operation" in str(one.message) for one in caught)

    waits(33)  # a first run may wait for more
    # A burst sends its noise, and fetches its tokens and their log-probs.
    assert waits(33 + 160) - waits(33) <= 3 * 160 / replaying.CudaGraphs.burst
