import shutil

import pytest
import transformers as hf
from PIL import Image
from vlm_grpo.training.preflight.scan import ImageSizes

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import Parts, command, succeed
from tests.support.tiny_models import chatml

FAMILIES = ["idefics3", "smolvlm", "qwen2_5_vl"]


@pytest.mark.parametrize("max_pixels", [None, 3200])
@pytest.mark.parametrize("family", FAMILIES)
def test_preflight_measures_what_training_encodes(tiny, mixed, family, max_pixels):
    parts = Parts(tiny(family), mixed, max_pixels=max_pixels)
    measured = [parts.encoder.measure(example, ImageSizes().of(example)) for example in parts.examples]
    assert measured == [len(prompt) for prompt in parts.prompts]


def test_an_overlong_prompt_is_refused_with_its_image_token_count_and_never_truncated(run, tmp_path):
    picture(tmp_path / "large.png", size=(112, 112))
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("Hi"), row("Hi"), row("Hi", image="large.png")])
    run |= {"data_file_paths": rows, "max_prompt_length": 30}
    result = command("train", **run)
    assert (result.status, result.error["code"], result.error["line"]) == (2, "prompt-too-long", 3)
    assert "15 of them for images" in result.error["message"] and "--max_pixels" in result.error["fix"]
    assert not run["output_dir"].exists()
    assert "Skipped 1 of 3 rows" in succeed("train", **run, skip_bad_rows=True).stderr


def test_pixel_limits_reach_the_processor_and_the_saved_model(run, tmp_path):
    large = picture(tmp_path / "large.png", size=(900, 900))
    succeed("train", **run, max_pixels=90 * 90)
    processor = hf.AutoProcessor.from_pretrained(run["output_dir"])
    assert processor.image_processor(Image.open(large))["image_grid_thw"].tolist() == [[1, 6, 6]]


def test_processor_kwargs_are_applied_and_saved_and_a_typo_is_refused(run, tiny):
    run["model_name_or_path"] = tiny("idefics3")
    refused = command("train", **run, processor_kwargs={"do_image_spliting": False})
    assert refused.status == 2 and "do_image_splitting" in refused.error["fix"]
    succeed("train", **run, processor_kwargs={"do_image_splitting": False})
    assert hf.AutoProcessor.from_pretrained(run["output_dir"]).image_processor.do_image_splitting is False


def test_a_prefilled_think_tag_counts_as_part_of_the_reply(tiny, mixed, tmp_path):
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "thinking")
    prefill = "{{ '<think>\\n' if enable_thinking is not false else '' }}"
    (folder / "chat_template.jinja").write_text(
        chatml("<|vision_start|><|image_pad|><|vision_end|>", prefill=prefill)
    )
    encoder = Parts(folder, mixed).encoder
    ids = encoder.tokenizer.encode("so</think><answer>1</answer>")
    assert encoder.reply_text(ids) == "<think>\nso</think><answer>1</answer>"
    assert Parts(folder, mixed, chat_template_kwargs={"enable_thinking": False}).encoder.prefill == ""


def test_the_space_after_assistant_colon_is_not_part_of_the_reply(tiny, mixed):
    encoder = Parts(tiny("idefics3"), mixed).encoder
    assert encoder.reply_text(encoder.tokenizer.encode(" <think>a , b</think>")) == "<think>a , b</think>"


@pytest.mark.parametrize(
    ("bad", "code"),
    [(row("What is <|image_pad|>?"), "placeholder-in-text"), (row(image="thin.png"), "image-rejected")],
)
def test_a_row_that_the_model_cannot_read_is_reported_with_its_line(run, tmp_path, bad, code):
    picture(tmp_path / "thin.png", size=(900, 2))
    result = command(
        "train", **run | {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", [row(), row(), bad])}
    )
    assert (result.status, result.error["code"], result.error["line"]) == (2, code, 3)
