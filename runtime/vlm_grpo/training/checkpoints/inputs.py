"""Fingerprints of the training inputs other than prompts: media, columns and the user's code. No torch.

A fingerprint depends only on content, so files may move.
"""

import ast
import hashlib
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from vlm_grpo.config.episode_settings import file_and_class
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.rewards.catalog import metric_name, plugin_name

# Each key is a name that a message can use, such as "the column 'weight'".
Fingerprints = dict[str, str]


def data_fingerprints(
    rows: Dataset, settings: Settings, checksum_of: Callable[[str], bytes], tick: Callable[[], None]
) -> Fingerprints:
    """Columns are included only if a reward file or an environment can read them."""
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    has_reward_code = any(map(plugin_name, settings.reward_funcs))
    for number, example in enumerate(rows):
        tick()
        values = {"the rows' reward methods": example.method, "the rows' tools": example.tools}
        if settings.supervised and not settings.reply_template:
            values["the rows' replies"] = example.reply
        if has_reward_code or example.env:
            values |= {f"the column {name!r}": value for name, value in example.columns.items()}
        for name, value in values.items():
            digests[name].update(json.dumps([number, value], sort_keys=True, default=repr).encode())
        for source in (media.source for media in example.media):
            digests["the images or videos"].update(source if isinstance(source, bytes) else checksum_of(source))
    return {name: digest.hexdigest()[:32] for name, digest in digests.items()}


def code_fingerprints(settings: Settings, functions: Mapping[str, Callable[..., Any]]) -> Fingerprints:
    sources = {}
    for reward in settings.reward_funcs:
        if reward in functions:
            sources[f"the reward {metric_name(reward)}"] = _function_source(functions[reward])
        elif plugin := plugin_name(reward):
            sources[f"the reward {metric_name(reward)}"] = b"".join(_code_with_local_imports(plugin.path, set()))
    for source in (settings.env or "", *settings.env_classes.values()):
        if (found := file_and_class(source)) and found[0].is_file():
            sources[f"the environment {found[1]}"] = b"".join(_code_with_local_imports(found[0], set()))
    if settings.model_adapter:
        name = settings.model_adapter
        path = Path(name if name.endswith(".py") else name.rpartition(":")[0]).expanduser()
        if path.is_file():  # a missing file is reported when the model loads
            sources["the model adapter"] = b"".join(_code_with_local_imports(path, set()))
    return {name: hashlib.sha256(code).hexdigest()[:32] for name, code in sources.items()}


def changed_names(before: Fingerprints, after: Fingerprints) -> list[str]:
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))


def _code_with_local_imports(path: Path, seen: set[Path], root: Path | None = None) -> Iterator[bytes]:
    """The code of the file, then that of the local modules that it imports. Comments are left out."""
    seen.add(path)
    root = root or path.parent
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # the error is reported if the file is imported
        return
    yield ast.unparse(tree).encode()
    for node in ast.walk(tree):
        for imported in _imported_files(node, path.parent, root):
            if imported not in seen:
                yield from _code_with_local_imports(imported, seen, root)


def _imported_files(node: ast.AST, folder: Path, root: Path) -> Iterator[Path]:
    """`folder` holds the importing file. `root` holds the user's main file, and absolute imports start there."""
    if isinstance(node, ast.Import):
        start, names = root, [one.name for one in node.names]
    elif isinstance(node, ast.ImportFrom):
        start = [folder, *folder.parents][min(node.level - 1, len(folder.parents))] if node.level else root
        names = [f"{node.module or ''}.{one.name}" for one in node.names]
    else:
        return
    for name in names:
        module = start
        for part in filter(None, name.split(".")):
            module /= part
            yield from filter(Path.is_file, (module / "__init__.py", module.parent / f"{part}.py"))


def _function_source(function: Callable[..., Any]) -> bytes:
    if isinstance(function, partial):
        # For an object that is not JSON, use only its type. Its repr may hold an address that varies by run.
        arguments = json.dumps(
            [function.args, function.keywords], default=lambda one: type(one).__name__, skipkeys=True
        )
        return _function_source(function.func) + arguments.encode()
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function)).encode()
    except (OSError, TypeError):  # no source: defined in an interactive session, or compiled
        return b""
