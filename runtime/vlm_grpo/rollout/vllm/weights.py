"""The learner's weights as vLLM takes them, and the proof that they arrived."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from vlm_grpo.engines.base import Engine
from vlm_grpo.findings import RunError

Digests = dict[str, str]


class Weights:
    def __init__(self, engine: Engine, device: torch.device, checksum_steps: int, run_id: str) -> None:
        self._engine, self._device, self._checksum_steps, self._run_id = engine, device, checksum_steps, run_id
        self.version = 0

    @property
    def label(self) -> str:
        """vLLM stamps it on every reply. It tells this run from another that uses the same server."""
        return f"{self.version}-{self._run_id}"

    def wants_checksums(self, is_first_sync: bool) -> bool:
        return self._checksum_steps > 0 and (is_first_sync or self.version % self._checksum_steps == 0)

    def stream(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """One tensor at a time, named and laid out as in a checkpoint. All ranks iterate together, to the end."""
        for name, tensor in self._engine.file_tensors(for_vllm=True):
            sent_as = dtype if tensor.ndim > 1 else tensor.dtype  # vLLM keeps some vectors in fp32
            # A copy, since vLLM may hold it until its layer is complete, and an engine may free it sooner.
            yield name, tensor.to(self._device, sent_as, copy=True).contiguous()


def digesting(
    stream: Iterator[tuple[str, Tensor]], dtype: torch.dtype, into: Digests
) -> Iterator[tuple[str, Tensor]]:
    """Passes the tensors on, and notes what vLLM's checksum of each would be."""
    for name, tensor in stream:
        into[name] = hashlib.sha256(tensor.to(dtype).cpu().reshape(-1).view(torch.uint8).numpy().data).hexdigest()
        yield name, tensor


class Audit:
    """Follows the checksums of one engine's parameters from sync to sync.

    vLLM fuses and shards many tensors, so two things are asked. A parameter that once equalled a tensor of
    ours must equal it always. And a layer that has changed here must have changed there.
    """

    def __init__(self, blank: Digests) -> None:
        """`blank` holds the engine's checksums before its first sync, with the weights zeroed."""
        self._held = blank
        self._sent: Digests = {}
        self._twins: dict[str, list[str]] = {}

    def verify(self, sent: Digests, held: Digests, where: str) -> None:
        wrong = [key for key, names in self._twins.items() if held.get(key) not in {sent[name] for name in names}]
        if wrong:
            name = self._twins[wrong[0]][0]
            raise stale_weights(
                f"after the sync, {len(wrong)} checksums differ in {where}, such as that of {name}"
            )
        stood_still = {_layer(key) for key in held} - {_layer(key) for key in _changed(self._held, held)}
        if missed := [name for name in _changed(self._sent, sent) if _layer(name) in stood_still]:
            raise stale_weights(f"{missed[0]} was sent anew, and no checksum of its layer changed in {where}")
        if not self._sent:
            self._twins = _twins(sent, held)
        self._sent, self._held = sent, held


def stale_weights(evidence: str) -> RunError:
    fix = "Let no other client change the engine's weights, and read vLLM's log. --rollout builtin needs no sync."
    return RunError("stale-weights", f"vLLM does not hold the learner's weights: {evidence}.", fix)


def _changed(before: Digests, after: Digests) -> list[str]:
    return [name for name, digest in after.items() if before.get(name) != digest]


def _layer(name: str) -> str:
    """Such as `layers.3`, which both sides spell alike, unlike what comes before it. Empty outside the layers."""
    found = re.search(r"\w+\.\d+(?=\.)", name)
    return found[0] if found else ""


def _twins(sent: Digests, held: Digests) -> dict[str, list[str]]:
    """For each of vLLM's parameters that is a plain copy, the tensors that it may be a copy of."""

    def identity(name: str, digest: str) -> tuple[str, ...]:
        return _layer(name), *name.split(".")[-2:], digest

    names = defaultdict(list)
    for name, digest in sent.items():
        names[identity(name, digest)].append(name)
    return {key: found for key, digest in held.items() if (found := names.get(identity(key, digest)))}
