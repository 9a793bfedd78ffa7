"""The learner's weights as vLLM takes them, and the checks that verify their arrival."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from vlm_grpo.config.components import SamplerConfig
from vlm_grpo.core.findings import RunError
from vlm_grpo.distributed.engine import Engine
from vlm_grpo.models.weights_sample import sample_of

Digests = dict[str, str]
Stream = Iterator[tuple[str, Tensor]]

# The cheap check after a sync: vLLM samples one token after this text, and reports its log-prob.
PROBE_TEXT = "A picture of two red"
# A server's defaults come from the model's generation config. With Qwen's top_k of 1, the log-prob is always 0.
PROBE_SAMPLING = {"max_tokens": 1, "seed": 0, "logprobs": 0, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
_ASYNCHRONOUS_CHECKSUM_STEPS = 10


class Weights:
    def __init__(self, engine: Engine, device: torch.device, config: SamplerConfig, run_id: str) -> None:
        self._engine, self.device, self._run_id = engine, device, run_id
        # Replies go on during a sync. The probe would wait for them, and their batch would change its rounding.
        self.is_asynchronous = config.max_staleness > 0
        self._checksum_steps = config.vllm_checksum_steps
        if self._checksum_steps is None and self.is_asynchronous:
            self._checksum_steps = _ASYNCHRONOUS_CHECKSUM_STEPS
        self.version = self.arrived_version = 0  # they differ during a sync
        self.has_changed = False  # whether the last stream differed from the earlier ones
        self._samples: dict[str, Tensor] = {}

    @property
    def label(self) -> str:
        """vLLM attaches this label to every reply. It distinguishes this run from others on the same server."""
        return f"{self.version}-{self._run_id}"

    def versions_since(self, oldest: int) -> dict[str, int]:
        """By their labels."""
        return {f"{version}-{self._run_id}": version for version in range(oldest, self.version + 1)}

    @property
    def are_checked(self) -> bool:
        return self._checksum_steps != 0

    @property
    def checksums_are_due(self) -> bool:
        return bool(self._checksum_steps and self.version % self._checksum_steps == 0)

    def stream(self, dtype: torch.dtype, trained_only: bool = False) -> Stream:
        """One tensor at a time, named and laid out as in a checkpoint. All ranks iterate together, to the end."""
        earlier, differences = dict(self._samples), [torch.tensor(False, device=self.device)]
        for name, tensor in self._engine.file_tensors(for_vllm=True, trained_only=trained_only):
            sent_as = dtype if tensor.ndim > 1 else tensor.dtype  # vLLM keeps some vectors in fp32
            # A copy, since vLLM may hold it until its layer is complete, and the engine may free it sooner.
            sent = tensor.to(self.device, sent_as, copy=True, memory_format=torch.contiguous_format)
            self._samples[name] = sample_of(sent).clone()
            differences += [(earlier[name] != self._samples[name]).any()] if name in earlier else []
            yield name, sent
        self.has_changed = bool(torch.stack(differences).any())

    def digests(self, dtype: torch.dtype, wanted: bool = True) -> Digests:
        """The checksum that vLLM would compute for each tensor. All ranks call this together, to gather them."""
        return {
            name: hashlib.sha256(tensor.to(dtype).cpu().reshape(-1).view(torch.uint8).numpy().data).hexdigest()
            for name, tensor in self.stream(dtype)
            if wanted
        }


class Audit:
    """Tracks the parameter checksums of one vLLM instance from check to check.

    vLLM fuses and shards many tensors, so not all checksums can be compared directly. Two rules are checked.
    If a parameter equalled one of the learner's tensors after the first sync, it must equal that tensor after
    every sync. If a layer changed in the learner, it must also have changed in vLLM.
    """

    def __init__(self, blank: Digests) -> None:
        """`blank` holds vLLM's checksums before its first sync, with the weights zeroed."""
        self._held = blank
        self._sent: Digests = {}
        self._copies: dict[str, list[str]] = {}
        self._probe: float | None = None

    @property
    def has_verified(self) -> bool:
        return bool(self._sent)

    def probe_is_unchanged(self, logprob: float) -> bool:
        """If so, vLLM may have kept its old weights. Rounding can also hide an update, so checksums decide."""
        earlier, self._probe = self._probe, logprob
        return earlier == logprob

    def verify(self, sent: Digests, held: Digests, where: str) -> None:
        wrong = [key for key, names in self._copies.items() if held.get(key) not in {sent[name] for name in names}]
        if wrong:
            name = self._copies[wrong[0]][0]
            raise stale_weights(
                f"after the sync, {len(wrong)} checksums differ in {where}, such as that of {name}"
            )
        unchanged = {_layer(key) for key in held} - {_layer(key) for key in _changed(self._held, held)}
        if missed := [name for name in _changed(self._sent, sent) if _layer(name) in unchanged]:
            raise stale_weights(
                f"{missed[0]} was sent with new values, but no checksum of its layer changed in {where}"
            )
        if not self._sent:
            self._copies = _copies(sent, held)
        self._sent, self._held = sent, held


def stale_weights(evidence: str) -> RunError:
    fix = (
        "Make sure that no other client changes vLLM's weights, and read vLLM's log. --rollout builtin needs no "
        "sync."
    )
    return RunError("stale-weights", f"vLLM does not hold the learner's weights: {evidence}.", fix)


def _changed(before: Digests, after: Digests) -> list[str]:
    return [name for name, digest in after.items() if before.get(name) != digest]


def _layer(name: str) -> str:
    """The part such as `layers.3`, without the prefix, which differs in vLLM. Empty outside the layers."""
    found = re.search(r"\w+\.\d+(?=\.)", name)
    return found[0] if found else ""


def _copies(sent: Digests, held: Digests) -> dict[str, list[str]]:
    """For each of vLLM's parameters that is a plain copy, the tensors that it may be a copy of."""

    def identity(name: str, digest: str) -> tuple[str, ...]:
        return _layer(name), *name.split(".")[-2:], digest

    names = defaultdict(list)
    for name, digest in sent.items():
        names[identity(name, digest)].append(name)
    return {key: found for key, digest in held.items() if (found := names.get(identity(key, digest)))}
