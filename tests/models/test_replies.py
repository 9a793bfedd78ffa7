"""Decoding sampled tokens to the text that is graded, for models in which each tag is a single token."""

import shutil

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor
from vlm_grpo.generation.sampler import Request, SampledTurn, TurnSampler
from vlm_grpo.training.model_setup import open_model

from tests.support.published_layouts import edit_json
from tests.support.rows import row, write_jsonl
from tests.support.running import Parts, command, settings_of

TAGS = ["<think>", "</think>", "<answer>", "</answer>", "</tool_call>", "<|begin_of_box|>", "<|end_of_box|>"]


@pytest.fixture
def glm_ending_at(tiny, tmp_path):
    """GLM with ordinary added tokens for its tags, as published. One tag is also an end token."""

    def make(end):
        folder = shutil.copytree(tiny("glm4v"), tmp_path / "model")
        processor = AutoProcessor.from_pretrained(folder)
        processor.tokenizer.add_tokens(TAGS)
        processor.save_pretrained(folder)
        model = AutoModelForImageTextToText.from_pretrained(folder)
        model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
        model.generation_config.eos_token_id = processor.tokenizer.convert_tokens_to_ids([end])
        model.save_pretrained(folder)
        return folder

    return make


@pytest.mark.parametrize(("end", "kept"), [("</answer>", True), ("</tool_call>", True), ("<|user|>", False)])
def test_an_end_token_that_closes_a_tag_stays_in_the_reply(glm_ending_at, mixed, end, kept):
    parts = Parts(glm_ending_at(end), mixed, beta=0, num_generations=48, max_completion_length=64)
    end_id = parts.encoder.tokenizer.convert_tokens_to_ids(end)
    ended = [one for one in parts.sample([0])[0].completions if one.token_ids[-1] == end_id]
    assert ended and all(one.finished and one.text.endswith(end) == kept for one in ended)

    class Replay:
        def generate(self, _contexts):
            return [[SampledTurn(one.token_ids, one.sampler_logprobs, True) for one in ended]]

    (group,) = TurnSampler(Replay(), parts.encoder).sample([Request(parts.prompts[0], 1, ())], 0)
    assert [one.text for one in group.completions] == [one.text for one in ended]


@pytest.mark.parametrize(("end", "codes"), [("</answer>", []), ("</think>", ["reward-unreachable"])])
@pytest.mark.slow
def test_the_ideal_reply_stops_where_a_sampled_one_would(glm_ending_at, tmp_path, end, codes):
    model = {"model_name_or_path": glm_ending_at(end)}
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("How many?", "3")])
    result = command("check", **model, data_file_paths=rows, prompts_per_step=1)
    assert sorted(set(result.codes("error")) & {"reward-unreachable"}) == codes
    assert ("end tokens" in result.stderr) == bool(codes) == bool(result.status)
    clauses = {one["name"]: one["holds"] for one in command("contract", **model).json["clauses"]}
    assert clauses["replies reach rewards"] == (not codes)


def test_an_ordinary_token_that_ends_replies_gets_a_warning(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    edit_json(
        folder / "generation_config.json", eos_token_id=AutoProcessor.from_pretrained(folder).tokenizer.encode("3")
    )
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("How many?", "3")])
    result = command("check", model_name_or_path=folder, data_file_paths=rows, prompts_per_step=1)
    assert result.status == 0 and "reward-unreachable" in result.codes("warning")


def test_gemma_4s_thinking_channel_is_decoded_as_think_tags(tiny):
    encoder = open_model(settings_of(model_name_or_path=tiny("gemma4")))[1]
    tokens = encoder.tokenizer.encode("<|channel>thought\nA or B<channel|>B<turn|>")
    assert encoder.reply_text(tokens) == "<think>thought\nA or B</think>B"
