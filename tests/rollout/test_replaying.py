"""Compares replayed decoding with step-by-step decoding.

On the CPU, a tape has the same constraint as a CUDA graph: a replay runs no Python code of the step.
"""

import json
import shutil

import pytest
import torch
from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.core.findings import RunError
from vlm_grpo.generation.builtin import graph_runner
from vlm_grpo.generation.builtin.sampler import BuiltinSampler
from vlm_grpo.generation.sampler import Request
from vlm_grpo.models.cpu.tape import Tape
from vlm_grpo.models.group import completions_of

from tests.support.episodes import GAMES, play
from tests.support.rows import row, write_jsonl
from tests.support.running import Parts

FAMILIES = ["idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "internvl", "qwen3_5"]
LOGITS_PROCESSORS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5}


@pytest.fixture(params=["cpu", "cuda's schedule", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda's schedule":
        for name in ("steps_per_read", "idle_share", "growth"):
            monkeypatch.setattr(graph_runner.Tapes, name, getattr(graph_runner.CudaGraphs, name))
    return {"use_cpu": False, "bf16": False} if request.param == "cuda" else {}


def samplers(parts):
    """Returns a sampler that replays, a sampler that does not, and the notes that the first one reports."""
    notes, plain = [], parts.settings.model_copy(update={"replay_decoding": False})
    replayed = BuiltinSampler(parts.policy, parts.encoder, SamplingConfig.of(parts.settings), report=notes.append)
    return replayed, BuiltinSampler(parts.policy, parts.encoder, SamplingConfig.of(plain)), notes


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
def test_replayed_and_step_by_step_decoding_sample_the_same_tokens(tiny, mixed, family, device):
    parts = Parts(tiny(family), mixed, min_completion_length=10, max_completion_length=40, beta=0, **device)
    replayed, plain, notes = samplers(parts)
    expected, passes = plain.sample(requests_of(parts), 0), passes_of(parts)
    assert_same(replayed.sample(requests_of(parts), 0), expected)
    assert not notes
    lengths = {len(one.token_ids) for one in completions_of(expected)}
    assert len(lengths) > 8 and len(passes) <= 8 < max(lengths) / 2


@pytest.mark.parametrize(
    "values",
    [
        LOGITS_PROCESSORS,
        {"use_peft": True},
        {"fp32_lm_head": True},
        {"host_sampling_noise": True},
        {"min_completion_length": 258, "num_generations": 2},
    ],
    ids=["logits processors", "lora", "fp32 head", "host noise", "outgrowing the cache"],
)
def test_replayed_decoding_matches_with_other_settings(tiny, mixed, device, values):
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


def test_replayed_decoding_matches_for_a_text_moe_model(tiny, tmp_path, device):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("Why?"), row("And why not?")])
    parts = Parts(tiny("qwen3_moe"), rows, beta=0, **device)
    replayed, plain, _ = samplers(parts)
    assert_same(replayed.sample(requests_of(parts), 0), plain.sample(requests_of(parts), 0))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_tokens_decoded_after_the_end_of_a_turn_do_not_affect_the_episode(tiny, family, device):
    values = {"env": f"{GAMES}:Gallery", "max_turns": 3, "max_completion_length": 20, "beta": 0}
    parts = Parts(tiny(family), "generated@2", **values, **device)
    replayed, plain, notes = samplers(parts)
    groups = play(parts, replayed)
    assert max(len(one.episode.replies) for one in completions_of(groups)) == 3 and not notes
    assert_same(groups, play(parts, plain))


def test_finished_replies_are_dropped_from_the_batch(tiny, mixed):
    parts = Parts(tiny("idefics3"), mixed, num_generations=16, max_completion_length=40, beta=0)
    passes = passes_of(parts)
    parts.sample()
    sizes = passes[1:]  # the batch sizes of the recorded steps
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


def test_non_finite_weights_are_reported_during_a_multi_step_decode(tiny, mixed, device):
    parts = Parts(tiny("idefics3"), mixed, beta=0, min_completion_length=8, **device)
    drawn = parts.sample([0])[0].completions[0].token_ids
    unprompted = next(token for token in drawn[2:] if token not in parts.prompts[0].token_ids)
    parts.policy.model.get_input_embeddings().weight.data[unprompted] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        parts.sample([0])


def test_a_tape_handles_views_in_place_writes_and_multiple_outputs():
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
def test_in_bf16_the_host_waits_per_multi_step_decode_and_not_per_token(tiny, mixed):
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

    waits(33)  # warm-up: the first run may synchronise more often
    # Each multi-step decode waits twice: to fetch its tokens, and to fetch their log-probs.
    assert waits(33 + 160) - waits(33) <= 2 * 160 / graph_runner.CudaGraphs.steps_per_read
