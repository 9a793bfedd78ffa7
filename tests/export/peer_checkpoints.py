"""Two ranks write real checkpoints as EasyR1 and VLM-R1 do. usage: peer_checkpoints.py MODEL MOE OUTPUT

Each folder gets logits.pt: the model's logits for the tests' prompt, at the time of the save.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

from tests.support.exports import load, logits, prompt

MODEL, MOE, OUTPUT = map(Path, sys.argv[1:])


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "down_proj"]))


def loss_of(model, folder):
    return model(**prompt(folder), use_cache=False).logits.float().log_softmax(-1)[0, :, 7].mean()


def finish(folder, model, origin, describe, place="."):
    seen = logits(origin, model)
    if dist.get_rank() == 0:
        torch.save(seen.float(), folder / "logits.pt")
        describe()
        hf.AutoProcessor.from_pretrained(origin).save_pretrained(folder / place)


def easyr1(name, origin, mesh, lora=False, version=1):
    actor = OUTPUT / name / "global_step_5/actor"
    actor.mkdir(parents=True, exist_ok=True)
    plain = load(origin)
    inner = with_lora(plain) if lora else plain
    if version == 2:
        model = fully_shard(inner, mesh=mesh)
    else:
        strategy = ShardingStrategy.HYBRID_SHARD if mesh.ndim == 2 else ShardingStrategy.FULL_SHARD
        options = {"device_id": torch.device("cpu"), "sharding_strategy": strategy, "use_orig_params": True}
        model = FullyShardedDataParallel(inner, device_mesh=mesh, **options)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    loss_of(model, origin).backward()
    optimizer.step()
    state = get_model_state_dict(model, options=StateDictOptions(cpu_offload=True))
    torch.save(state, actor / f"model_world_size_2_rank_{dist.get_rank()}.pt")

    def describe():
        plain.config.save_pretrained(actor / "huggingface")
        if lora:
            inner.peft_config["default"].save_pretrained(actor / "lora_adapter")

    finish(actor, model, origin, describe, "huggingface")


def vlm_r1(name, stage, bf16=False, lora=False):
    plain = load(MODEL)
    plain.model.visual.requires_grad_(False)
    model = with_lora(plain) if lora else plain
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [[weight for weight in trained if (weight.ndim == 1) == is_flat] for is_flat in (False, True)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, "sub_group_size": 10_000},
    }
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in (1, 2):
        engine.backward(loss_of(engine, MODEL))
        engine.step()
        folder = OUTPUT / name / f"checkpoint-{step}"
        engine.save_checkpoint(str(folder), exclude_frozen_parameters=lora)
    described = model.peft_config["default"] if lora else plain.config
    finish(folder, engine, MODEL, lambda: described.save_pretrained(folder))


def rank_main(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    store = f"file://{OUTPUT}/store"
    dist.init_process_group("gloo", store, timedelta(minutes=10), world_size=2, rank=rank)
    line = init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",))
    easyr1("fsdp", MODEL, line)
    easyr1("hybrid_lora", MODEL, init_device_mesh("cpu", (1, 2), mesh_dim_names=("ddp", "fsdp")), lora=True)
    easyr1("fsdp2_moe", MOE, line, version=2)
    vlm_r1("zero2", 2, bf16=True)
    vlm_r1("zero3", 3)
    vlm_r1("zero3_lora", 3, lora=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # this op takes 90 s to build
    for origin in (MODEL, MOE):  # imported once, before the fork
        load(origin), prompt(origin)
    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
