"""EasyR1's and VLM-R1's checkpoints."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from vlm_grpo.tools.export.pickles import load_pickle
from vlm_grpo.tools.export.usage import read_usage

from tests.support.exports import assert_close, contents, export, load, logits, refused
from tests.support.network import isolated
from tests.support.published_layouts import published_tensors
from tests.support.running import ROOT, command, succeed, weights_of

ACTOR, RANK_1 = "global_step_5/actor", "model_world_size_2_rank_1.pt"
OPTIM_1 = "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("qwen2_5_vl")


@pytest.fixture(scope="module")
def peers(tiny, base, tmp_path_factory):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    folder, script = tmp_path_factory.mktemp("peers"), Path(__file__).with_name("peer_checkpoints.py")
    variables = [f"PYTHONPATH={ROOT / 'runtime'}{os.pathsep}{ROOT}", "DS_ACCELERATOR=cpu"]
    launch = isolated([*variables, sys.executable, script, base, tiny("qwen3_5_moe"), folder])
    done = subprocess.run(launch, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp", "hybrid_lora", "fsdp2_moe", "zero2", "zero3", "zero3_lora"])
def test_real_shards_give_the_trained_logits(peers, tiny, base, tmp_path, name):
    run, out = peers / name, tmp_path / "out"
    before, found = contents(run), succeed("checkpoint", "inspect", run).json
    kind, step = ("deepspeed", 2) if "zero" in name else ("easyr1", 5)
    assert (found["kind"], found["step"], found["world_size"], found["lora"]) == (kind, step, 2, "lora" in name)
    origin = tiny("qwen3_5_moe") if "moe" in name else base
    result = export(run, out, base_model=origin, max_shard_size="200KB" if name == "zero3" else None)
    assert result.json["changed_tensors"] > 0 and result.codes("warning") == [] and contents(run) == before
    trained = torch.load(Path(found["path"]) / "logits.pt")
    assert (trained - logits(origin)).abs().max() > 0.1
    assert_close(logits(out, load(out, "auto")).float(), trained, 2e-5 if "lora" in name else 0)
    if "moe" in name:  # the base model has one tensor per expert, and the published model stacks them
        assert weights_of(out).keys() == {key for key in published_tensors(load(origin)) if "mtp." not in key}
    elif name != "zero3":
        assert weights_of(out).keys() == weights_of(origin).keys()
    if "lora" in name:
        export(run, kept := tmp_path / "kept", keep_adapter=True)
        assert_close(logits(kept, PeftModel.from_pretrained(load(base), kept)), trained)


@pytest.mark.slow
def test_a_float32_export_uses_the_zero_master_weights(peers, tmp_path):
    tag = peers / "zero2/checkpoint-2/global_step2"
    export(tag, tmp_path / "out", dtype="float32")
    ours = load(tmp_path / "out").state_dict()
    shapes = load_pickle(tag / "mp_rank_00_model_states.pt")["param_shapes"]
    ranks = [load_pickle(path)["optimizer_state_dict"] for path in sorted(tag.glob("*optim_states.pt"))]
    for group, names in enumerate(shapes):
        masters = torch.cat([rank["single_partition_of_fp32_groups"][group] for rank in ranks])
        assert not torch.equal(masters, masters.bfloat16().float())
        assert_close(torch.cat([ours[name].flatten() for name in names]), masters)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpoint", "shard", "foreign_shard"),
    [
        (f"fsdp/{ACTOR}", RANK_1, f"fsdp2_moe/{ACTOR}/{RANK_1}"),
        (f"fsdp/{ACTOR}", RANK_1, f"fsdp/{ACTOR}/model_world_size_2_rank_0.pt"),
        ("zero2/checkpoint-2", f"global_step2/bf16_{Path(OPTIM_1).name}", "zero2/checkpoint-2/*/*rank_0_*optim*"),
        ("zero3/checkpoint-2", OPTIM_1, "zero3/checkpoint-1/*/*rank_1_*optim*"),
        ("zero3/checkpoint-2", OPTIM_1.replace("optim", "model"), "zero3/checkpoint-1/*/*rank_1_*model*"),
    ],
)
def test_a_missing_truncated_or_foreign_shard_is_reported(peers, tmp_path, checkpoint, shard, foreign_shard):
    folder = shutil.copytree(peers / checkpoint, tmp_path / "copy")
    path = folder / shard

    def fault():
        error = refused(folder, tmp_path).error
        assert error["file"] == str(path) and path.name in error["message"]
        return error["code"]

    os.truncate(path, path.stat().st_size // 2)
    assert fault() == "shard-damaged"
    path.unlink()
    assert fault() == "shard-missing"
    found = command("checkpoint", "inspect", folder)
    assert (found.status, found.json["complete"], found.json["missing"]) == (2, False, [path.name])
    shutil.copy(next(peers.glob(foreign_shard)), path)
    assert fault() == "shard-foreign"


@pytest.mark.slow
def test_one_complete_copy_of_the_weights_is_enough(peers, tmp_path):
    folder = shutil.copytree(peers / "zero3/checkpoint-2", tmp_path / "copy")
    save_file({"lm_head.weight": torch.empty(0)}, folder / "model.safetensors")
    assert export(folder, tmp_path / "first").codes("warning") == ["shard-damaged"]
    shutil.copy(tmp_path / "first/model.safetensors", folder)
    (folder / OPTIM_1).unlink()
    assert export(folder, tmp_path / "second").codes("warning") == ["shard-missing"]
    assert_close(logits(tmp_path / "second"), torch.load(folder / "logits.pt"))


def write_actor(base, actor, mesh_shape, placements_of):
    """Write real DTensors for each rank in turn. The weights have their stored names, as in transformers 4.51."""
    shutil.copytree(base, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    size = mesh_shape[0] * mesh_shape[1]
    for rank in range(size):
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        try:
            mesh, state = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("ddp", "fsdp")), {}
            for name, full_weight in weights_of(base).items():
                state[name] = local = full_weight.clone()
                if placements := placements_of(name, full_weight):
                    if placements[1].is_shard():
                        pieces = [*full_weight.chunk(mesh_shape[1], placements[1].dim), *[full_weight[:0]] * size]
                        local = pieces[rank % mesh_shape[1]].clone()
                    state[name] = DTensor.from_local(
                        local, mesh, placements, shape=full_weight.shape, stride=full_weight.stride()
                    )
            torch.save(state, actor / f"model_world_size_{size}_rank_{rank}.pt")
        finally:
            dist.destroy_process_group()
    return actor


def mixed_placements(name, full_weight):
    if "bias" in name:
        return None if "visual" in name else [Replicate(), Replicate()]
    return [Replicate(), Shard(1 if full_weight.ndim == 5 or "o_proj" in name else 0)]


def test_uneven_and_empty_shards_with_old_names_on_a_hybrid_mesh_are_joined(base, tmp_path):
    actor = write_actor(base, tmp_path / "run" / ACTOR, (2, 5), mixed_placements)
    data = {"max_pixels": 4000, "min_pixels": 800, "format_prompt": "/elsewhere/format_prompt/r1v.jinja"}
    experiment = {"data": data, "worker": {"actor": {"model": {"model_path": str(base)}}}}
    (tmp_path / "run/experiment_config.json").write_text(json.dumps(experiment))
    (actor / "huggingface/processor_config.json").unlink()  # the export then takes it from the base model
    out = tmp_path / "out"
    assert export(tmp_path / "run", out).codes() == ["export-equals-base"]
    assert_close(weights_of(out), weights_of(base))
    assert read_usage(out).max_pixels == 4000 and "<answer>" in Path(read_usage(out).format_prompt).read_text()
    shutil.copy(actor / "model_world_size_10_rank_0.pt", actor / "model_world_size_2_rank_0.pt")
    assert refused(actor, tmp_path).error["file"].endswith("model_world_size_2_rank_0.pt")


def test_a_replica_of_another_run_is_foreign(tiny, base, tmp_path):
    actor = write_actor(base, tmp_path / "actor", (2, 1), mixed_placements)
    other = write_actor(tiny("qwen2_5_vl", 1), tmp_path / "other", (2, 1), mixed_placements)
    shutil.copy(other / RANK_1, actor)
    assert "should be a copy" in refused(actor, tmp_path).error["message"]


def test_unreduced_shards_are_refused(base, tmp_path):
    actor = write_actor(base, tmp_path / "actor", (1, 2), lambda *_: [Replicate(), Partial()])
    assert refused(actor, tmp_path).error["code"] == "checkpoint-unsupported"


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


def test_a_shard_that_holds_code_is_not_run(base, tmp_path):
    actor = write_actor(base, tmp_path / "actor", (1, 2), mixed_placements)
    torch.save({"weight": MakesAFolder(tmp_path / "ran")}, actor / RANK_1)
    allowed = set(torch.serialization.get_safe_globals())
    error = refused(actor, tmp_path).error
    assert error["code"] == "shard-unsafe" and "makedirs" in error["message"] and not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.fixture
def old_adapter(base, tmp_path):
    """An adapter as VLM-R1 saves it, under the names of transformers 4.49.

    The adapter covers every linear layer outside the vision modules, including the tied head.
    """
    model = load(base)
    layers = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and "visual" not in n]
    config = LoraConfig(r=4, target_modules=layers, init_lora_weights=False, alpha_pattern={"o_proj": 3})
    torch.manual_seed(0)
    (model := get_peft_model(model, config)).save_pretrained(folder := tmp_path / "checkpoint-7")
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(
        {k.replace(".language_model", ""): v.clone() for k, v in tensors.items()},
        folder / "adapter_model.safetensors",
    )
    path = folder / "adapter_config.json"
    path.write_text(path.read_text().replace(".language_model", ""))
    return folder, logits(base, model)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_old_adapter_on_a_tied_head_is_merged_or_kept(old_adapter, base, tmp_path):
    folder, trained = old_adapter
    assert "head-untied" in export(folder, tmp_path / "merged").codes()
    assert_close(logits(tmp_path / "merged"), trained, 1e-4)
    export(folder, kept := tmp_path / "kept", keep_adapter=True)
    assert_close(logits(kept, PeftModel.from_pretrained(load(base), kept)), trained)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.slow
def test_a_run_starts_from_an_old_adapter_whose_base_has_moved(old_adapter, base, run, tmp_path, use_peft):
    folder, trained = old_adapter
    config = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "/training/Qwen2.5-VL"}))
    run |= {"model_name_or_path": folder, "use_peft": use_peft, "learning_rate": 0, "max_steps": 1}
    assert "--base_model" in command("train", **run).error["fix"]
    succeed("train", **run, base_model=base)
    succeed("train", **run | {"max_steps": 2}, base_model=base, resume_from_checkpoint=True)
    export(run["output_dir"] / "checkpoint-2", tmp_path / "out")
    for result in (run["output_dir"], tmp_path / "out"):
        assert_close(logits(result), trained, 1e-4)
    rows = {"val_file_paths": run["data_file_paths"], "baseline_model": []}
    succeed("eval", run["output_dir"], **rows, output_dir=tmp_path / "evaluation")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_cannot_be_merged_correctly_is_refused(old_adapter, tiny, tmp_path):
    path = old_adapter[0] / "adapter_config.json"
    config = json.loads(path.read_text())
    for change, code in (
        ({"lora_alpha": 0}, "adapter-inert"),
        ({"use_dora": True}, "checkpoint-unsupported"),
        ({"init_lora_weights": "pissa"}, "checkpoint-unsupported"),
        ({"base_model_name_or_path": None}, "base-missing"),
        ({"base_model_name_or_path": str(tiny("idefics3"))}, "base-mismatch"),
    ):
        path.write_text(json.dumps(config | change), encoding="utf-16")
        assert refused(path.parent, tmp_path).error["code"] == code


def test_folders_that_are_not_checkpoints_are_refused(tmp_path):
    assert refused(tmp_path, tmp_path).error["code"] == "checkpoint-unknown"
    assert refused(tmp_path / "gone", tmp_path).error["code"] == "file-missing"
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refused(tmp_path, tmp_path).error["message"]
