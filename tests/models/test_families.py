import re
import shutil
import textwrap

import pytest
import transformers as hf
from vlm_grpo.models.families.qwen import GridFamily
from vlm_grpo.models.families.registry import FAMILIES

from tests.support.rows import read_jsonl, row, write_jsonl
from tests.support.running import ROOT, Parts, command, succeed
from tests.support.tiny_models import BUILDERS, QWEN_VL, TEXT_ONLY

PLAIN = {"llava", "mistral", "gemma2"}


def test_every_family_has_a_tiny_model():
    assert FAMILIES.keys() <= BUILDERS.keys()


@pytest.mark.parametrize("family", BUILDERS)
@pytest.mark.slow
def test_every_family_keeps_the_contract(tiny, family):
    clauses = succeed("contract", model_name_or_path=tiny(family), use_cpu=True).json["clauses"]
    assert len(clauses) == (7 if family in TEXT_ONLY else 9) and all(clause["holds"] for clause in clauses)


@pytest.mark.parametrize(
    ("family", "values"),
    [
        *(pytest.param(family, {}, id=f"{family}-full") for family in BUILDERS),
        *(pytest.param(family, {"use_peft": True, "bf16": True}, id=f"{family}-lora-bf16") for family in BUILDERS),
    ],
)
@pytest.mark.slow
def test_every_family_trains_two_steps(run, tiny, tmp_path, family, values):
    run |= {"model_name_or_path": tiny(family), "prompts_per_step": 6}
    if family in TEXT_ONLY:
        run["data_file_paths"] = write_jsonl(tmp_path / "text.jsonl", [row("?" * n) for n in range(1, 7)])
    result = succeed("train", **run, **values)
    assert result.codes() == (["plain-path"] if family in PLAIN else [])
    assert [m["grad_norm"] > 0 for m in read_jsonl(run["output_dir"] / "metrics.jsonl")] == [True, True]
    auto = hf.AutoModelForCausalLM if family in TEXT_ONLY else hf.AutoModelForImageTextToText
    assert not auto.from_pretrained(run["output_dir"], output_loading_info=True)[1]["missing_keys"]
    assert "memory" in succeed("check", **run | {"output_dir": None}, **values).json


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava"])
@pytest.mark.parametrize("frozen", ["vision_tower", "projector", "language_model"])
@pytest.mark.slow
def test_parts_freeze_separately_and_are_counted(run, tiny, family, frozen):
    run |= {"model_name_or_path": tiny(family), "per_device_train_batch_size": 4, "prompts_per_step": 6}
    shown = succeed("train", **run, **{f"freeze_{frozen}": True}).stderr
    counts = re.search(r"tower ([\d,]+), projector ([\d,]+), language model ([\d,]+)", shown).groups()
    assert [count == "0" for count in counts] == [
        frozen == p for p in ("vision_tower", "projector", "language_model")
    ]


@pytest.mark.parametrize("family", [*QWEN_VL, "glm4v"])
def test_pixel_limits_reach_every_grid_processor(tiny, mixed, family):
    encoder = Parts(tiny(family), mixed, min_pixels=130**2, max_pixels=200**2).encoder
    (large, _), (small, _) = (encoder.image_cost((side, side)).resized for side in (1000, 20))
    assert 200 - 32 < large <= 200 and 130 <= small < 130 + 32


def test_a_processor_that_ignores_the_limit_is_caught(run, monkeypatch):
    monkeypatch.setattr(GridFamily, "limit_pixels", lambda *_: True)
    assert command("check", **run, max_pixels=60 * 60).error["code"] == "pixel-limit"


def test_internvl_tiles_follow_max_anyres_num(tiny, mixed, run):
    def tiles(**values):
        prompts = Parts(tiny("internvl"), mixed, **values).prompts
        return [len(media.inputs["pixel_values"]) for media in prompts[2].media]

    assert tiles() == [3, 5] and tiles(max_anyres_num=2) == [3, 3]
    assert tiles(processor_kwargs={"crop_to_patches": False}) == [1, 1]
    assert "setting-no-effect" in succeed("check", **run, max_anyres_num=2).codes()


def test_a_text_model_refuses_rows_with_images(run, tiny):
    result = command("check", **run | {"model_name_or_path": tiny("llama")})
    assert set(result.codes("error")) == {"media-unsupported"} and result.json["rows"] == 1


def family_from_manual():
    page = (ROOT / "sub-skills/model-modules/SKILL.md").read_text()
    return textwrap.dedent(re.search(r"```python\n(.*?)```", page, re.S)[1]).rstrip() + "\n"


def test_the_family_class_in_the_manual_puts_a_new_model_on_the_fast_path(run, tiny, tmp_path):
    (tmp_path / "llava.py").write_text(family_from_manual())
    model = {"model_name_or_path": tiny("llava"), "model_adapter": tmp_path / "llava.py"}
    succeed("contract", **model)
    assert succeed("train", **run | model).codes() == []


def test_a_family_can_come_from_an_entry_point(run, tiny, tmp_path, monkeypatch):
    (tmp_path / "my_llava.py").write_text(family_from_manual())
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[vlm_grpo.adapters]\nllava = my_llava:LlavaFamily\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert succeed("train", **run | {"model_name_or_path": tiny("llava")}).codes() == []


@pytest.mark.parametrize(
    ("family", "body", "broken"),
    [
        ("qwen2_5_vl", "positions = Adapter.positions", "fast = plain"),
        ("qwen3_vl", "projector = ()", "frozen stays frozen"),
        ("qwen2_5_vl", "tower = ('model.visual.blocks',)", "frozen stays frozen"),
        ("qwen3_5", "def prepare_model(self, model): pass", "alone = batched"),
        (
            "qwen2_5_vl",
            "def encode_media(self, *a): return tuple(0 * f for f in super().encode_media(*a))",
            "the image matters",
        ),
    ],
)
@pytest.mark.slow
def test_the_contract_catches_a_wrong_family_class(tiny, tmp_path, family, body, broken):
    imports = (
        "from vlm_grpo.models.adapter import Adapter\nfrom vlm_grpo.models.families.registry import FAMILIES\n"
    )
    (tmp_path / "wrong.py").write_text(f"{imports}class Wrong(FAMILIES[{family!r}]):\n    {body}\n")
    result = command("contract", model_name_or_path=tiny(family), model_adapter=f"{tmp_path / 'wrong.py'}:Wrong")
    assert result.status == 1 and broken in [c["name"] for c in result.json["clauses"] if not c["holds"]]


def test_a_model_that_writes_no_text_is_refused(run, tmp_path):
    folder = shutil.copytree(run["model_name_or_path"], tmp_path / "t5")
    (folder / "config.json").write_text('{"model_type": "t5"}')
    assert command("check", **run | {"model_name_or_path": folder}).error["code"] == "model-unsupported"
