"""The pretend device itself, on a few tensors."""

from functools import partial

import pytest
import torch
from torch.nn.functional import one_hot
from vlm_grpo.models.varlen import shared_prompt_spans
from vlm_grpo.models.varlen_kernels import plain_kernel, torch_kernel

from tests.pretend_cuda.device import pretend_device
from tests.pretend_cuda.running import in_child_process

# Each takes a vector on the device and one on the host.
MIXING = {
    "sum": lambda device, host: device + host,
    "view": lambda device, host: device.view(2, 2) @ host.view(2, 2),
    "cat": lambda device, host: torch.cat([device, host]),
    "stacked scalars": lambda device, host: torch.stack([device[0], host[0]]),
    "write to a host scalar": lambda device, host: host[0].add_(device[0]),
    "new tensor without a device": lambda device, host: device * torch.arange(4),
    "index of a host tensor": lambda device, host: host[device.long()],
    "indexed write of host values": lambda device, host: device.index_put_((device.long(),), host),
    "numpy": lambda device, host: device.numpy(),
    "generator": lambda device, host: torch.rand(2, device="cuda", generator=torch.Generator()),
    "module left on the host": lambda device, host: torch.nn.Linear(4, 4)(device),
}
SYNCING = {
    "item": lambda device, host: device[0].item(),
    "condition": lambda device, host: bool(device.any()),
    "tolist": lambda device, host: device.tolist(),
    "nonzero": lambda device, host: device.nonzero(),
    "mask": lambda device, host: device[device > 0],
    "list of indices": lambda device, host: device[[0, 1]],
    "repeat_interleave": lambda device, host: device.repeat_interleave(device.long()),
    "to the host": lambda device, host: device.cpu(),
    "to the device": lambda device, host: host.to(device),
    "copy_": lambda device, host: device.copy_(host),
    "tensor from a list": lambda device, host: torch.tensor([1], device=device.device),
    "new_tensor": lambda device, host: device.new_tensor([1]),
    "synchronize": lambda device, host: torch.cuda.synchronize(),
}
ALLOWED = {
    "host scalar": lambda device, host: device * host[0],
    "fill of a slice": lambda device, host: device[:2].fill_(1),
    "scalar under a mask": lambda device, host: device.__setitem__(device > 1, 0),
    "index on the device": lambda device, host: device[device.long()],
    "known output size": lambda device, host: device.repeat_interleave(device.long(), output_size=6),
    "one_hot": lambda device, host: one_hot(device.long(), 4) * device,
    "new tensors like it": lambda device, host: device + device.new_ones(4) + torch.ones_like(device),
    "work on the host": lambda device, host: host.sum().item(),
}


def observed(work):
    """What `work` returns on the device, and the device's record."""

    def run():
        with pretend_device() as record:
            return work(), record

    return in_child_process(run)


def capture(step):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    step()
    graph.capture_end()
    return graph


def violations_in_capture(operation):
    def work():
        capture(partial(operation, torch.arange(4.0, device="cuda"), torch.arange(4.0)))

    return {text.partition(":")[0] for text in observed(work)[1].violations}


@pytest.mark.parametrize("name", MIXING)
def test_mixed_devices(name):
    assert violations_in_capture(MIXING[name]) == {"mixed devices"}


@pytest.mark.parametrize("name", SYNCING)
def test_host_syncs(name):
    assert violations_in_capture(SYNCING[name]) == {"host sync in a graph capture"}


@pytest.mark.parametrize("name", ALLOWED)
def test_operations_that_a_graph_allows(name):
    assert violations_in_capture(ALLOWED[name]) == set()


def test_a_sync_outside_a_graph_is_only_counted():
    value, record = observed(lambda: torch.ones(3, device="cuda").sum().item())
    assert (value, record.syncs.total(), record.violations) == (3, 1, {})


def test_weights_move_and_gradients_return_to_their_tensors_place():
    def work():
        layer, inputs = torch.nn.Linear(2, 2).to("cuda"), torch.ones(2, requires_grad=True)
        layer(inputs.cuda()).sum().backward()
        return [str(tensor.device) for tensor in (layer.weight, layer.weight.grad, inputs, inputs.grad)]

    devices, record = observed(work)
    assert devices == ["cuda:0", "cuda:0", "cpu", "cpu"] and not record.violations


def test_a_capture_changes_nothing_and_a_replay_runs_only_the_devices_work():
    def work():
        total, source, on_host = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda"), torch.tensor(1.0)
        graph = capture(lambda: total.add_(source * on_host.add_(1)))
        seen = [total.item()]
        for value in (10, 100):
            source.fill_(value)
            on_host.add_(1)  # the graph keeps the 2 that it was captured with
            graph.replay()
            seen.append(total.item())
        return seen, on_host.item()

    assert observed(work)[0] == ([0, 20, 220], 4)


def test_flash_attention_equals_plain_attention_forward_and_backward():
    def work():
        torch.manual_seed(0)
        spans, places = shared_prompt_spans([(9, [1, 5]), (3, [4])], torch.device("cuda"))
        shapes = ((22, 4, 16), (len(places), 2, 16), (len(places), 2, 16), (22, 4, 16))
        *inputs, gradient = (torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in shapes)
        outputs = torch_kernel(*inputs, spans, 0.3), plain_kernel(*(one.float() for one in inputs), spans, 0.3)
        ours, plain = ([one, *torch.autograd.grad(one, inputs, gradient.to(one.dtype))] for one in outputs)
        return [((one - other).norm() / other.norm()).item() for one, other in zip(ours, plain, strict=True)]

    errors, record = observed(work)
    assert max(errors) < 0.01 and record.counts["varlen_forward"] == record.counts["varlen_backward"] == 1


@pytest.mark.parametrize("product", [torch.mm, torch.bmm, torch.addmm, torch.baddbmm])
def test_a_product_of_bf16_factors_in_fp32_is_exact_and_can_be_replayed(product):
    def work():
        batch = (2,) * (product in (torch.bmm, torch.baddbmm))
        added = [torch.ones(*batch, 3, 3, device="cuda")] * (product in (torch.addmm, torch.baddbmm))
        factor, found = torch.zeros(*batch, 3, 3, device="cuda", dtype=torch.bfloat16), []
        graph = capture(lambda: found.append(product(*added, factor, factor, out_dtype=torch.float32)))
        factor.fill_(255)
        graph.replay()
        with pytest.raises(RuntimeError, match="two factors of one dtype"):
            product(*added, factor, factor.float(), out_dtype=torch.float32)
        return found[0].is_cuda, (found[0] - len(added)).unique().tolist()

    result, record = observed(work)
    assert result == (True, [3 * 255**2]) and not record.violations


def test_the_calling_process_is_not_patched():
    def state():
        return torch.cuda.CUDAGraph, torch.accelerator.device_count, torch.autograd._engine_run_backward

    before = state()
    assert observed(lambda: torch.ones(1, device="cuda").is_cuda)[0]
    assert state() == before and torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
