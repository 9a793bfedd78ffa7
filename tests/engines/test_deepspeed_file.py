import json

import pytest
from vlm_grpo.config.zero import read_zero
from vlm_grpo.core.findings import InputError

from tests.support.running import settings_of, succeed

STAGE = {"zero_optimization": {"stage": 3}}


def read(name, **values):
    findings = []
    return read_zero(settings_of(deepspeed=name, **values), findings.append), [f.code for f in findings]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_auto_values_defer_to_the_settings(tmp_path, encoding):
    optimizer = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    options = {"stage": 2, "reduce_bucket_size": "auto", "offload_optimizer": {"device": "cpu"}}
    values = {"zero_optimization": options, "optimizer": optimizer, "bf16": {"enabled": "auto"}}
    (tmp_path / "ds.json").write_text(json.dumps(values, indent=1), encoding=encoding, newline="\r\n")
    zero, codes = read(tmp_path / "ds.json")
    assert zero.options == {"stage": 2, "offload_optimizer": {"device": "cpu"}} and not codes
    assert zero.offloads_optimizer and not zero.offloads_weights and zero.bf16 is None


def test_a_missing_example_file_is_replaced_by_its_preset():
    zero, codes = read("local_scripts/zero3_offload.json")
    assert zero.offloads_weights and codes == ["example-replaced"]


@pytest.mark.parametrize(("written", "meant"), [("false", False), ("True", True), (1, True), (False, False)])
def test_the_precision_may_be_written_as_text_or_a_number(written, meant):
    assert read(STAGE | {"bf16": {"enabled": written}})[0].bf16 is meant


def test_keys_without_effect_are_reported():
    values = {"zero_optimization": {"stage": 1}, "train_batch_size": 8, "scheduler": {"type": "WarmupLR"}}
    zero, codes = read(values | {"bf16": {"enabled": True}})
    assert (zero.stage, zero.bf16, codes) == (2, True, ["setting-no-effect"] * 3)


@pytest.mark.parametrize(
    ("config", "code", "word"),
    [
        ("zero4", "file-missing", "zero3"),
        ('{"zero_optimization": {"stage": 3},}', "bad-config", "trailing"),
        ({"bf16": {}}, "bad-config", "stage"),
        (STAGE | {"bf16": True}, "bad-config", "bf16"),
        (STAGE | {"bf16": {"enabled": "maybe"}}, "bad-config", "boolean"),
        (STAGE | {"fp16": {"enabled": True}}, "setting-unsupported", "fp16"),
        (STAGE | {"optimizer": {"type": "Lamb"}}, "setting-unsupported", "Lamb"),
        (STAGE | {"gradient_cliping": 1}, "setting-unsupported", "gradient_clipping"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "setting-unsupported", "nvme"),
        (STAGE | {"gradient_clipping": 5}, "settings-conflict", "--max_grad_norm"),
        (STAGE | {"optimizer": {"params": {"lr": 0.1}}}, "settings-conflict", "--learning_rate"),
    ],
)
def test_invalid_unsupported_and_conflicting_configs_are_refused(config, code, word):
    with pytest.raises(InputError) as raised:
        read(config)
    assert raised.value.findings[0].code == code and word in str(raised.value)


def test_one_process_ignores_deepspeed_with_a_warning(run):
    result = succeed("train", **run | {"max_steps": 1}, deepspeed="absent.json")
    assert result.codes("warning") == ["setting-no-effect"]


def test_fsdp_in_one_process_is_reported_to_have_no_effect(run):
    assert succeed("train", **run | {"max_steps": 1}, engine="fsdp").codes() == ["setting-no-effect"]
