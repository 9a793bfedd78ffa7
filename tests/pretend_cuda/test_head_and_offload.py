"""The fp32 head's bf16 products, and the optimizer's pinned memory. Only CUDA uses them."""

import pytest
import torch
from vlm_grpo.config.components import OptimizerConfig
from vlm_grpo.distributed import optimizer as optimizers
from vlm_grpo.distributed.pinned import PinnedTensors
from vlm_grpo.models.fp32_head import Fp32Head

from tests.pretend_cuda.test_rules import capture, observed
from tests.support.running import settings_of


def tied_head(device, bias):
    torch.manual_seed(0)
    embeddings, linear = torch.nn.Embedding(300, 32), torch.nn.Linear(32, 300, bias=bias)
    linear.weight = embeddings.weight
    return torch.nn.Sequential(embeddings, Fp32Head(linear)).to(device, torch.bfloat16)


@pytest.mark.parametrize("bias", [False, True])
def test_the_head_equals_an_fp32_head_without_an_fp32_weight(bias):
    def on(device):
        model, saved = tied_head(device, bias), []
        tokens = torch.arange(12, device=device).view(3, 4)
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.dtype) or one, lambda one: one):
            logits = model(tokens)
        (logits * torch.randn(logits.shape).to(device)).sum().backward()
        return logits.tolist(), [weight.grad.tolist() for weight in model.parameters()], torch.float32 in saved

    (logits, gradients, saves_fp32), record = observed(lambda: on("cuda"))
    plain_logits, plain_gradients, plain_saves_fp32 = on("cpu")
    torch.testing.assert_close(torch.tensor(logits), torch.tensor(plain_logits))
    for ours, plain in zip(map(torch.tensor, gradients), map(torch.tensor, plain_gradients), strict=True):
        assert (ours - plain).norm() < 2**-8 * plain.norm()  # one rounding to bf16
    assert plain_saves_fp32 and not saves_fp32 and not record.violations


def test_a_recorded_head_reads_the_current_weight():
    @torch.no_grad()
    def work():
        model, tokens, found = tied_head("cuda", False), torch.arange(4, device="cuda"), []
        graph = capture(lambda: found.append(model(tokens)))
        weight = model[0].weight.mul_(3)
        graph.replay()
        torch.testing.assert_close(found[0].cpu(), (weight[:4].float() @ weight.float().T).cpu())

    assert not observed(work)[1].violations


def optimizer_on_cuda(optim, offloads):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 31), torch.nn.Linear(31, 5)).to("cuda", torch.bfloat16)
    settings = settings_of(optim=optim, offload_optimizer=offloads, weight_decay=0.1, max_grad_norm=0.1)
    optimizer = optimizers.Optimizer(dict(model.named_parameters()), OptimizerConfig.of(settings))

    def step(seed):
        inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
        model(inputs.to("cuda", torch.bfloat16)).square().sum().backward()
        return optimizer.step(0.01)

    return model, optimizer, step


def saved(model, optimizer):
    state = {key: tensor.fetch() for key, tensor in optimizer.full_state().items()}
    return [{key: one.cpu().clone() for key, one in part.items()} for part in (model.state_dict(), state)]


@pytest.mark.parametrize("optim", ["adamw", "adamw_bf16"])
def test_offloading_changes_no_update_and_no_saved_state(optim):
    def work():
        optimizers._BUCKET_BYTES = 600  # several buckets, and one weight is larger than a bucket
        model, optimizer, step = optimizer_on_cuda(optim, offloads=False)
        updates, (weights, state) = [step(0)], saved(model, optimizer)
        updates += [step(1), step(2)]
        expected = saved(model, optimizer)
        for first in (0, 1):
            model, optimizer, step = optimizer_on_cuda(optim, offloads=True)
            if first:
                model.load_state_dict(weights)
                optimizer.load_state(state)
            assert [step(seed) for seed in range(first, 3)] == updates[first:]
            torch.testing.assert_close(saved(model, optimizer), expected, rtol=0, atol=0)
            assert not any(one.is_cuda for key, one in optimizer.state().items() if key.startswith("exp_avg"))

    assert not observed(work)[1].violations


def test_offloading_reuses_pinned_memory_and_waits_once_per_update():
    def record_of(updates, offloads):
        def work():
            step = optimizer_on_cuda("adamw", offloads)[2]
            return [step(seed) for seed in range(updates)]

        return observed(work)[1]

    one, three, plain = record_of(1, True), record_of(3, True), record_of(3, False)
    assert three.counts["pinned_allocations"] == one.counts["pinned_allocations"] > 0
    moments = 2 * 4
    assert three.counts["non_blocking_copies"] == moments * (1 + 2 + 2)
    waits = sum(times for what, times in three.syncs.items() if what.startswith("synchronize"))
    assert waits == three.syncs.total() - plain.syncs.total() == 3


def test_pinned_blocks_waste_little_at_the_size_of_a_7b_model(monkeypatch):
    layer = [3584 * 3584, 3584, 512 * 3584, 512, 512 * 3584, 512, 3584 * 3584, *[18944 * 3584] * 3, 3584, 3584]
    sizes = [4 * size for size in (152064 * 3584, *layer * 28, 152064 * 3584) for _ in range(2)]
    pinned, blocks = PinnedTensors(sum(sizes)), []
    monkeypatch.setattr(
        pinned,
        "_allocate",
        lambda size: blocks.append(size) or torch.empty(size, dtype=torch.uint8, device="meta"),
    )
    for name, size in enumerate(sizes):
        pinned.store(str(name), torch.empty(size // 4, device="meta"))
    assert all(size.bit_count() == 1 for size in blocks) and sum(blocks) < 1.1 * sum(sizes)


def test_ordinary_memory_is_used_if_none_can_be_pinned(monkeypatch):
    def empty(*args, pin_memory=False, plain=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return plain(*args, **options)

    monkeypatch.setattr(torch, "empty", empty)
    pinned, values = PinnedTensors(1024), [torch.ones(0), torch.ones(3).bfloat16(), torch.randn(20, 20)]
    with pytest.warns(UserWarning, match="cannot pin"):
        stored = [pinned.store(str(name), value) for name, value in enumerate(values)]
    torch.testing.assert_close(stored, values, rtol=0, atol=0)
