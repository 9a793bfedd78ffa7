"""A rough model of a step's time. It only ranks settings, and its seconds are never printed.

The constants describe a GPU between an RTX 4090 and an H100. They come from data sheets and from
tests/benchmarks/traced.py. None of them was measured.
"""

from vlm_grpo.config.schema import Settings
from vlm_grpo.training.memory.estimate import GB, Hardware, MemoryEstimate, MemoryEstimator
from vlm_grpo.training.memory.passes import cache_per_token, state_per_reply
from vlm_grpo.training.memory.shapes import ModelShape
from vlm_grpo.training.memory.workload import Workload

_OPERATIONS, _BANDWIDTH = 200e12, 1500 * GB  # per second
_HOST_LINK, _PEER_LINK = 20 * GB, 100 * GB  # bytes per second
_LAYER_SECONDS = {"builtin": 80e-6, "vllm": 25e-6}  # the launches of one layer's kernels, in a decode step
_PASS_SECONDS_PER_LAYER = 1.5e-3  # Python's time for a forward and a backward pass
_WAKE_SECONDS = 3.0  # vLLM wakes up and sleeps again in each step
_OCCUPANCY = 0.7  # of the built-in sampler's batch
_MEAN_REPLY = 0.5  # as a share of the length limit
VLLM_WORKSPACE = 3 * GB  # activations and CUDA graphs


def _active_parameters(model: ModelShape) -> float:
    return model.parts["language"] - model.in_experts * (1 - model.expert_share)


def vllm_cache(model: ModelShape, work: Workload, reply: float) -> float:
    """The bytes that vLLM caches per reply. Its pages hold only the tokens that exist."""
    return (work.prompt / work.group + reply) * cache_per_token(model, 2, 2) + state_per_reply(model)


def sampling_seconds(
    estimator: MemoryEstimator, settings: Settings, hardware: Hardware, estimate: MemoryEstimate
) -> float:
    """Decoding only, because every sampler reads the prompts at about the same speed. 0 for vLLM servers."""
    model, work = estimator.model, estimator.workload(settings)
    reply = _MEAN_REPLY * work.reply
    if estimate.vllm:
        weights, parallel = estimator.vllm_weights(settings, hardware), settings.vllm_tensor_parallel_size
        together = max(1.0, (estimate.vllm - weights - VLLM_WORKSPACE) / vllm_cache(model, work, reply))
        per_layer = _LAYER_SECONDS["vllm"] * (2 if parallel > 1 else 1)  # the ranks exchange each layer's result
        cached = vllm_cache(model, work, reply / 2)
        fixed = _WAKE_SECONDS + weights * parallel / _PEER_LINK
    elif estimate.decoded_replies:
        weights = estimate.gathered or estimate.weights
        together, per_layer = _OCCUPANCY * estimate.decoded_replies, _LAYER_SECONDS["builtin"]
        cached = vllm_cache(model, work, work.reply / 2 / _OCCUPANCY)  # padding and idle rows are read too
        fixed = estimate.gathered / _PEER_LINK
        if estimator.plan_for(settings).is_sharded and not settings.ds3_gather_for_generation:
            per_layer += 2 * model.parts["language"] / len(model.layers) / _PEER_LINK
    else:
        return 0.0
    tokens = work.replies * reply
    steps = max(work.reply, tokens / together)
    per_token = cached / _BANDWIDTH + 2 * _active_parameters(model) / _OPERATIONS
    return fixed + steps * (weights / _BANDWIDTH + len(model.layers) * per_layer) + tokens * per_token


def update_seconds(estimator: MemoryEstimator, settings: Settings, estimate: MemoryEstimate) -> float:
    model, work = estimator.model, estimator.workload(settings)
    # A group that is split between micro-batches repeats its prompt.
    prompts = max(work.prompts, work.batches / work.team) if work.shares_prompt else work.replies
    reply_tokens = work.replies * work.reply * _MEAN_REPLY
    forward = 2 * _active_parameters(model) * (prompts * work.prompt + reply_tokens) / _OPERATIONS
    passes = (2 if settings.use_peft else 3) + settings.gradient_checkpointing + bool(settings.beta)
    python = work.batches * len(model.layers) * _PASS_SECONDS_PER_LAYER * passes / 3
    head = reply_tokens / settings.logprob_chunk_size * 8 * model.vocabulary * model.hidden / _BANDWIDTH
    is_sharded = estimator.plan_for(settings).is_sharded
    divided = estimator.plan_for(settings).expert_parallel_size
    gathered = model.parts["language"] - model.in_experts * (1 - 1 / divided)
    gathering = is_sharded * work.batches * passes * 2 * gathered / _PEER_LINK
    # Values that a token sends in all layers: to its experts and back, and between the ranks of its team.
    sent = sum(
        (divided > 1) * 2 * one.experts * one.hidden + (work.team > 1) * 2 * (one.queries + one.keys)
        for one in model.layers
    )
    gathering += passes * (prompts * work.prompt + reply_tokens) * 2 * sent / _PEER_LINK
    offloading = 2 * estimate.offloaded / _HOST_LINK * settings.updates_per_pass
    offloading += settings.fsdp_reference_offload * work.batches * estimate.reference / _HOST_LINK
    return max(forward * passes, python) + head + gathering + offloading
