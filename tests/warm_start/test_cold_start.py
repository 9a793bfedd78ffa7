import pytest
import torch
from transformers import AutoProcessor
from vlm_grpo.training.model_setup import open_model

from tests.support.plain_forward import load_unmodified, plain_logprobs
from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import Parts, assert_same_weights, command, metrics_of, settings_of, succeed
from tests.support.tiny_models import with_spaces

TEMPLATE = "<think>a</think><answer>{Answer}</answer>"


@pytest.fixture
def cold(run):
    kept = ("model_name_or_path", "data_file_paths", "output_dir", "use_cpu")
    return {name: run[name] for name in kept} | {"reply_template": TEMPLATE, "prompts_per_step": 6, "max_steps": 1}


@pytest.mark.parametrize(
    ("family", "written"), [("qwen2_5_vl", "{}<|im_end|>"), ("idefics3", " {}<end_of_utterance>")]
)
def test_the_loss_is_the_cross_entropy_of_the_reply_as_the_chat_template_writes_it(
    cold, tiny, tmp_path, family, written
):
    folder = with_spaces(tiny(family), tmp_path / "model")
    result = succeed("cold-start", **cold | {"model_name_or_path": folder}, per_device_train_batch_size=4)
    model, processor = load_unmodified(folder), AutoProcessor.from_pretrained(folder)
    reply = processor.tokenizer(written.format(TEMPLATE.replace("{Answer}", "cat")))["input_ids"]
    examples = Parts(folder, cold["data_file_paths"], question_template=None).examples
    loss = -torch.cat([plain_logprobs(model, processor, example, reply) for example in examples]).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([one.grad for one in model.parameters() if one.grad is not None])
    (metrics,) = metrics_of(cold)
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert metrics["completion_length"] == len(reply) and "reward" not in metrics and metrics["entropy"] > 0
    assert result.codes("warning") == []


@pytest.mark.slow
@pytest.mark.parametrize("use_peft", [False, True])
def test_train_continues_from_a_cold_start_that_taught_the_format(cold, mixed, tmp_path, use_peft):
    cold |= {"max_steps": 60, "learning_rate": 1e-2, "prompts_per_step": 2, "lr_scheduler_type": "constant"}
    common = {"max_completion_length": 40, "freeze_vision_modules": True, "use_peft": use_peft}
    result = succeed("cold-start", **cold | common, val_file_paths=mixed)
    assert [(one["rewards/format"], one["accuracy"]) for one in result.json["validation"]] == [(0, 0), (1, 1)]
    assert succeed("diagnose", cold["output_dir"]).json["verdict"] == "learning"
    succeed("report", cold["output_dir"])
    then = {"model_name_or_path": cold["output_dir"], "output_dir": tmp_path / "rl", "data_file_paths": mixed}
    succeed("train", **then | common, max_steps=1, temperature=0.2, use_cpu=True)
    assert metrics_of(then)[0]["parse_rate"] > 0.8


@pytest.mark.slow
def test_it_resumes_exactly_and_notices_a_changed_reply(cold, tmp_path):
    def rows(reasoning):
        replies = [f"<think>{reasoning}</think><answer>{n}</answer>" for n in range(4)]
        return write_jsonl(tmp_path / "rows.jsonl", [row(f"{n}?", reply) for n, reply in enumerate(replies)])

    cold |= {"data_file_paths": rows("a"), "reply_template": None, "prompts_per_step": 2, "max_steps": 3}
    succeed("cold-start", **cold, save_steps=1)
    resumed = cold | {"output_dir": tmp_path / "b", "resume_from_checkpoint": cold["output_dir"] / "checkpoint-1"}
    succeed("cold-start", **resumed)
    assert_same_weights(resumed["output_dir"], cold["output_dir"])
    rows("b")
    assert "replies changed" in command("cold-start", **resumed | {"output_dir": tmp_path / "c"}).error["message"]


def test_boxes_are_taught_in_the_models_frame_and_a_reply_in_another_frame_is_reported(cold, tiny, tmp_path):
    picture(tmp_path / "a.png", size=(64, 48))
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [row("Where?", TEMPLATE.format(Answer=[8, 8, 32, 24]), image="a.png")]
    )
    cold |= {
        "model_name_or_path": with_spaces(tiny("qwen3_vl"), tmp_path / "model"),
        "data_file_paths": rows,
        "prompts_per_step": 1,
    }
    assert "reward-mismatch" not in succeed("check", **cold, supervised=True, reward_method="iou").codes()
    succeed("cold-start", **cold, reward_method="iou")
    expected = TEMPLATE.format(Answer='{"bbox_2d": [125, 167, 500, 500]}')
    assert metrics_of(cold)[0]["completion_length"] == len(expected) + 1
    unconverted = cold | {"reply_template": None, "output_dir": tmp_path / "other"}
    assert "reward-mismatch" in succeed("check", **unconverted, supervised=True, reward_method="iou").codes(
        "warning"
    )


@pytest.mark.parametrize(
    ("record", "code"),
    [
        ({"problem": "?", "answer": "cat"}, "bad-row"),
        (row("?", "<answer>cat</answer><|im_end|>more"), "placeholder-in-text"),
        (row("?", "<|image_pad|><answer>cat</answer>"), "placeholder-in-text"),
        (row("?", f"<think>{'a' * 300}</think><answer>cat</answer>"), "answer-too-long"),
    ],
)
def test_a_row_without_a_usable_reply_is_named(cold, tmp_path, record, code):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row(), record])
    error = command(
        "cold-start", **cold | {"data_file_paths": rows, "reply_template": None, "prompts_per_step": 1}
    ).error
    assert (error["code"], error["line"]) == (code, 2)


def test_the_settings_of_the_later_run_are_noted_and_the_saved_config_is_clean(cold):
    result = succeed("cold-start", **cold, num_generations=16, beta=0.1, temperature=0.5, online_filtering=True)
    notes = [one["message"].split()[0] for one in result.json["findings"] if one["code"] == "setting-no-effect"]
    assert sorted(notes) == ["beta", "num_generations", "online_filtering", "temperature"]
    assert succeed("config", config=cold["output_dir"] / "config.yaml").codes() == []
    assert read_jsonl(cold["output_dir"] / "metrics.jsonl")[0]["learning_rate"] == 1e-5
    assert command("cold-start", **cold | {"reply_template": "cat"}).error["code"] == "settings-conflict"


def test_reply_tokens_continue_the_templates_prefill(tiny, tmp_path):
    template = AutoProcessor.from_pretrained(tiny("qwen2_5_vl")).chat_template
    for prefill, text, written in (
        ("<think>\n", "<think>a</think>b", "a</think>b"),
        ("<think>\n", "<think>\na</think>b", "a</think>b"),
        ("<think>\n", "b", "</think>b"),
        ("<think></think>", "<think>a</think>b", "b"),
    ):
        head, end, _ = template.rpartition("{% endif %}")
        (file := tmp_path / "chat.jinja").write_text(f"{head}{{{{ {prefill!r} }}}}{end}")
        encoder = open_model(settings_of(model_name_or_path=tiny("qwen2_5_vl"), chat_template=file))[1]
        assert encoder.tokenizer.decode(encoder.reply_tokens(text)) == f"{written}<|im_end|>"


def test_supervised_cannot_be_turned_off(cold):
    assert command("cold-start", **cold, supervised=False).error["code"] == "bad-argument"
