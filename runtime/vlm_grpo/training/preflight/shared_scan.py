"""A pass over many rows: each rank checks its own range, and the merged result is remembered. No torch."""

import base64
import hashlib
import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, describe
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.distributed.world import World, require_same_on_all_ranks
from vlm_grpo.training.preflight.remembered import (
    cache_folder,
    context_digest,
    digest_of,
    recall,
    records_digest,
    remember,
)
from vlm_grpo.training.preflight.scan import CHUNK_ROWS, Problems, RowPass, Scan

FEWEST_SHARED_ROWS = 1000  # every rank checks fewer rows than this by itself, at every start
_COMPARED_ROWS = 64


@dataclass(frozen=True)
class SharedScans:
    world: World
    key: str  # a hash of everything that the next pass's rows depend on

    @classmethod
    def of(cls, rows: Dataset, settings: Settings, world: World) -> Self | None:
        """All ranks call this together."""
        if not any(world.gather(len(rows) >= FEWEST_SHARED_ROWS)):
            return None
        sample = np.linspace(0, len(rows) - 1, min(len(rows), _COMPARED_ROWS), dtype=int).tolist()
        require_same_on_all_ranks(world, "rows", [len(rows), records_digest(rows, sample, with_paths=False)])

        def digests_of_own_chunks() -> list[str]:
            own = _own_range(len(rows), world)
            digests = []
            for start in range(0, len(own), CHUNK_ROWS):
                world.tick()
                digests.append(records_digest(rows, own[start : start + CHUNK_ROWS]))
            return digests

        chunks = [digest for part in world.run_and_gather(digests_of_own_chunks) for digest in part]
        return cls(world, world.broadcast(world.is_main and digest_of(chunks, context_digest(rows, settings))))

    def scan(self, row_pass: RowPass, identity: str, console: Console) -> tuple[Scan, Self]:
        """Also returns the object for the next pass. `identity` covers what this pass's checks depend on."""
        world, key = self.world, digest_of(self.key, row_pass.activity, identity)
        with world.using_disk() if world.is_main else nullcontext():
            result = recall(key) if world.is_main else None
        if world.broadcast(result is not None):
            console.say(f"{row_pass.activity}: the files are unchanged, so the earlier result is used.")
        else:
            result = self._scan_together(row_pass, key, console)
        if result:
            row_pass.sizes.add_entries(result.pop("files"))
        merged = world.broadcast(result)
        for number, check in enumerate(row_pass.checks):
            check.tally.replace_with([part["tallies"][number] for part in merged["parts"]], row_pass.read)
        return _merged(merged["parts"], merged["fingerprint"]), replace(self, key=digest_of(key, merged["media"]))

    def _scan_together(self, row_pass: RowPass, key: str, console: Console) -> dict[str, Any] | None:
        """Only the main rank gets the result."""
        world, known = self.world, set(row_pass.sizes.entries())
        own: dict[str, Any] = {}

        def scan_own_rows() -> None:
            texts: list[str] = []
            scan = row_pass.scan(_own_range(len(row_pass.rows), world), console, texts.append)
            own["files"] = {name: one for name, one in row_pass.sizes.entries().items() if name not in known}
            own["text"] = "".join(texts)
            own["part"] = _to_json(scan) | {"tallies": [check.tally.to_json() for check in row_pass.checks]}

        world.run_and_gather(scan_own_rows)
        received = world.exchange({0: json.dumps(own).encode()})
        if not world.is_main:
            return None
        fingerprint, parts = hashlib.sha256(), []
        files: dict[str, Any] = {}
        for message in (json.loads(received.pop(rank)) for rank in range(world.size)):
            fingerprint.update(message["text"].encode())
            files |= message["files"]
            parts.append(message["part"])
        # A later pass decodes a few images again on another rank. The first pass has already listed those.
        files = {name: files[name] for name in sorted(files.keys() - known)}
        result = {
            "parts": parts,
            "fingerprint": fingerprint.hexdigest(),
            "files": files,
            "media": digest_of(files),
        }
        try:
            remember(key, result)
        except OSError as error:
            message = (
                f"The next start checks the rows again, because the result was not saved ({describe(error)})."
            )
            fix = "Set XDG_CACHE_HOME to a folder that can be written."
            console.report(Finding("note", "checks-not-saved", message, fix, str(cache_folder())))
        return result


def _own_range(count: int, world: World) -> range:
    """Ranges start at whole chunks, so a chunk has the same rows with any number of ranks."""
    chunks = -(-count // CHUNK_ROWS)
    first, last = (chunks * rank // world.size * CHUNK_ROWS for rank in (world.rank, world.rank + 1))
    return range(min(first, count), min(last, count))


def _to_json(scan: Scan) -> dict[str, Any]:
    arrays = {name: base64.b64encode(getattr(scan, name).tobytes()).decode() for name in ("usable", "digests")}
    return arrays | {"columns": sorted(scan.columns), "problems": scan.problems.to_json()}


def _merged(parts: Sequence[dict[str, Any]], fingerprint: str) -> Scan:
    def joined(name: str, dtype: type) -> Any:
        return np.frombuffer(b"".join(base64.b64decode(part[name]) for part in parts), dtype)

    problems = Problems.merged([part["problems"] for part in parts])
    columns = {name for part in parts for name in part["columns"]}
    return Scan(joined("usable", bool), joined("digests", np.uint64), columns, problems, fingerprint)
