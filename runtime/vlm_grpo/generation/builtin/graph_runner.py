"""Recording a decoding step once and replaying it: as a CUDA graph, or on the CPU from a tape."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from vlm_grpo.core.findings import Finding, describe
from vlm_grpo.models.cpu.tape import Tape

Step = Callable[[], None]

_FREE_ROWS = 8  # a step reads every weight at any batch size, so this many idle rows cost almost nothing
_WAITS = "called a synchronizing CUDA operation"


class GraphRunner:
    """Runs a step repeatedly. This base class records nothing, so the host takes part in every step."""

    steps_per_read = 1  # how many steps run before the host reads the tokens
    idle_share = 0.0  # the fraction of finished rows at which recording a smaller step is worthwhile
    growth = 64  # the cache grows by at least this many tokens, because growing also needs a new recording

    def __init__(self, device: torch.device, report: Callable[[Finding], None]) -> None:
        self._device, self._report = device, report
        self.obstacle: str | None = None

    def steps(self, step: Step) -> Generator[None, None, None]:
        """Each `next` applies the step to its tensors. Later calls may replay it without running its Python."""
        if not self.obstacle:
            yield from self._replayed(step)
        while True:
            step()
            yield

    def close(self) -> None:
        """Frees the recordings' memory for the learner. The runner can be used again."""

    def max_idle(self, rows: int) -> float:
        """The number of finished rows at which the batch is rebuilt."""
        return max(_FREE_ROWS, self.idle_share * rows) if self.idle_share and not self.obstacle else 1

    def _replayed(self, step: Step) -> Iterator[None]:
        """The iterator ends if the step cannot be replayed."""
        return iter(())

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        message = f"This model's decoding step cannot be replayed ({obstacle}), so sampling is slower."
        self._report(
            Finding(
                "note",
                "kernel-fallback",
                message,
                "None needed. To skip this attempt, pass --replay_decoding false.",
            )
        )


def graph_runner_for(device: torch.device, report: Callable[[Finding], None], replays: bool) -> GraphRunner:
    kinds: dict[str, type[GraphRunner]] = {"cpu": Tapes, "cuda": CudaGraphs} if replays else {}
    return kinds.get(device.type, GraphRunner)(device, report)


class Tapes(GraphRunner):
    steps_per_read, idle_share, growth = 1, 0.25, 64

    def _replayed(self, step: Step) -> Iterator[None]:
        tape = Tape(step)
        if tape.obstacle:
            self._give_up(tape.obstacle)
        yield
        while not tape.obstacle:
            tape.replay()
            yield


class CudaGraphs(GraphRunner):
    steps_per_read, idle_share, growth = 16, 0.5, 256
    _latest: torch.cuda.CUDAGraph | None = None  # kept for its memory pool, which the next graph takes over

    def close(self) -> None:
        self._latest = None

    def _replayed(self, step: Step) -> Iterator[None]:
        self._warm_up(step)
        yield
        graph = None if self.obstacle else self._captured(step)
        while graph is not None:
            graph.replay()
            yield

    def _warm_up(self, step: Step) -> None:
        """Run one step, so that libraries allocate workspaces outside the graph and any host sync is detected."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._on_side_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", _WAITS)
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        for warning in caught:
            if _WAITS not in str(warning.message):
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
            elif not self.obstacle:
                self._give_up(f"{warning.filename}:{warning.lineno} waits for the device")

    def _captured(self, step: Step) -> torch.cuda.CUDAGraph | None:
        """A capture runs no kernel, so the step still has to run afterwards, even if the capture succeeds."""
        try:
            try:
                self._latest = self._capture(step)
            except torch.OutOfMemoryError:  # during a capture, the allocator cannot release its cache
                torch.cuda.empty_cache()
                self._latest = self._capture(step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._give_up(describe(error, 150))
            return None
        return self._latest

    def _capture(self, step: Step) -> torch.cuda.CUDAGraph:
        """Does not use torch.cuda.graph, which empties the allocator's cache each time."""
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        torch.cuda.synchronize(self._device)
        with self._on_side_stream():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL's threads keep calling CUDA
            try:
                step()
            finally:
                graph.capture_end()
        return graph

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        side, main = _side_stream(self._device), torch.cuda.current_stream(self._device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            yield
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream per process, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
