import json
import shutil

from vlm_grpo.config.engine_plan import EnginePlan
from vlm_grpo.config.zero import PRESETS, Zero
from vlm_grpo.training.memory.state import Sizes, model_memory

from tests.support.running import command, settings_of

SEVEN_B = Sizes(model=8 * 10**9, trained=8 * 10**9, outside_layers=10**9, largest_layer=2 * 10**8)


def held(name, **values):
    zero = Zero(PRESETS[name], {}) if name in PRESETS else None
    found = model_memory(
        SEVEN_B, settings_of(**values), EnginePlan(name.partition("_")[0], zero), ranks=8, bf16=True
    )
    return {part: round(size / 1e9) for part, size in vars(found).items()}


def test_the_memory_estimate_follows_what_each_engine_shards():
    resident = ("weights", "reference", "optimizer", "offloaded")
    assert [held("ddp")[part] for part in resident] == [16, 16, 128, 0]
    assert [held("zero2")[part] for part in resident] == [16, 2, 20, 0]
    assert [held("zero3_offload")[part] for part in resident] == [2, 2, 20, 24]
    assert [held("fsdp")[part] for part in resident] == [4, 2, 12, 0]
    assert [held("fsdp", engine="fsdp", fsdp_size=4)[part] for part in resident] == [8, 4, 24, 0]
    assert held("zero3_offload")["gathered"] == held("fsdp", fsdp_cpu_offload=True)["gathered"] == 16
    assert (held("fsdp")["gathered"], held("fsdp")["gradients"]) == (16, 4)  # the gradients are freed by then
    assert not held("fsdp", use_vllm=True)["gathered"]


def test_check_suggests_vllm_when_the_gathered_weights_cannot_fit(run, tmp_path):
    folder = shutil.copytree(run["model_name_or_path"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    # 60 billion weights, none of which the check loads.
    wide = {"intermediate_size": 2**23, "num_hidden_layers": 40, "layer_types": ["full_attention"] * 40}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": config["text_config"] | wide}))
    values = run | {"model_name_or_path": folder, "engine": "fsdp", "nnodes": 64, "gradient_checkpointing": True}
    findings = command("check", **values, device_memory_gb=110).json["findings"]
    assert any("accelerator" in f["message"] and "vLLM" in f["fix"] for f in findings), findings
