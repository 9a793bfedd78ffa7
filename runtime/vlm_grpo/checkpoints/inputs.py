"""Fingerprints of what feeds the update besides the prompts: pixels, columns and the user's code. No torch.

Each goes by content, so files may move.
"""

import ast
import hashlib
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vlm_grpo.checkpoints.checksums import file_checksum
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.envs.catalog import file_and_class
from vlm_grpo.rewards.catalog import metric_name, plugin_name

# By a name that a message can use, such as "the column 'weight'".
Fingerprints = dict[str, str]
_WHOLE_BYTES, _BLOCKS, _BLOCK_BYTES = 16 << 20, 64, 16 << 10


def data_fingerprints(rows: Dataset, settings: Settings, tick: Callable[[], None]) -> Fingerprints:
    """Columns count only where a reward file or an environment can read them."""
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    has_reward_code = any(map(plugin_name, settings.reward_funcs))
    paths: dict[str, int] = {}
    for number, example in enumerate(rows):
        tick()
        values = {"the rows' reward methods": example.method, "the rows' tools": example.tools}
        if has_reward_code or example.env:
            values |= {f"the column {name!r}": value for name, value in example.columns.items()}
        for name, value in values.items():
            digests[name].update(json.dumps([number, value], sort_keys=True, default=repr).encode())
        for source in (media.source for media in example.media):
            known = source if isinstance(source, bytes) else b"%d," % paths.setdefault(source, len(paths))
            digests["the images or videos"].update(known)
    with ThreadPoolExecutor() as pool:
        for checksum in pool.map(_media_checksum, map(Path, paths)):
            tick()
            digests["the images or videos"].update(checksum.encode())
    return {name: digest.hexdigest()[:32] for name, digest in digests.items()}


def code_fingerprints(settings: Settings, functions: Mapping[str, Callable[..., Any]]) -> Fingerprints:
    sources = {}
    for reward in settings.reward_funcs:
        if reward in functions:
            sources[f"the reward {metric_name(reward)}"] = _function_source(functions[reward])
        elif plugin := plugin_name(reward):
            sources[f"the reward {metric_name(reward)}"] = b"".join(_with_neighbours(plugin.path, set()))
    for source in (settings.env or "", *settings.env_classes.values()):
        if (found := file_and_class(source)) and found[0].is_file():
            sources[f"the environment {found[1]}"] = b"".join(_with_neighbours(found[0], set()))
    if settings.model_adapter:
        name = settings.model_adapter
        path = Path(name if name.endswith(".py") else name.rpartition(":")[0]).expanduser()
        if path.is_file():  # loading the model reports one that is missing
            sources["the model adapter"] = b"".join(_with_neighbours(path, set()))
    return {name: hashlib.sha256(code).hexdigest()[:32] for name, code in sources.items()}


def changed_names(then: Fingerprints, now: Fingerprints) -> list[str]:
    return sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))


def _media_checksum(path: Path) -> str:
    """Of a large file, the size and evenly spaced blocks: reading every video whole would delay each start."""
    size = path.stat().st_size
    if size <= _WHOLE_BYTES:
        return file_checksum(path)
    digest = hashlib.sha256(b"%d" % size)
    with path.open("rb") as stream:
        for block in range(_BLOCKS):
            stream.seek(block * (size - _BLOCK_BYTES) // (_BLOCKS - 1))
            digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _with_neighbours(path: Path, seen: set[Path]) -> Iterator[bytes]:
    """The file's syntax tree, then those of the modules beside it that it imports. Comments do not count."""
    seen.add(path)
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # importing it reports that, if it ever is imported
        return
    yield ast.unparse(tree).encode()
    for node in ast.walk(tree):
        imported = [one.name for one in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module or ""] if isinstance(node, ast.ImportFrom) else imported:
            if (neighbour := path.parent / f"{name.replace('.', '/')}.py").is_file() and neighbour not in seen:
                yield from _with_neighbours(neighbour, seen)


def _function_source(function: Callable[..., Any]) -> bytes:
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function)).encode()
    except (OSError, TypeError):  # typed at a prompt, or compiled: only its name is known
        return b""
