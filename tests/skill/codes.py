"""The finding codes of the source and of the pages. Run this module to rewrite troubleshooting.md's index."""

import ast
import os
import re

from tests.skill.pages import PAGES, sections_of
from tests.support.running import ROOT

TROUBLESHOOTING = ROOT / "sub-skills/training-workflows/references/troubleshooting.md"
_INDEX = "## Codes on other pages\n"
_CODE = r"[a-z]+(?:-[a-z]+)*"
_FAILURES = ("Failure", "InputError", "RunError", "MissingDependency")
# Every other hyphenated word of the source counts as a code, however it reaches a finding.
_NOT_CODES = {
    *("all-linear", "hf-step", "demo-data", "log-prob", "sub-skills", "text-generation", "image-text-to-text"),
    *("math-verify", "json-repair", "flash-attn", "vllm-ascend", "torch-npu", "vlm-grpo", "ms-swift"),
    *("flash-linear-attention", "causal-conv1d", "auto-fit", "cold-start", "vllm-server"),
    *("cpus-per-task", "ntasks-per-node", "job-name", "open-mode"),  # sbatch's options
    *("served-model-name", "generation-config", "tensor-parallel-size", "gpu-memory-utilization"),  # vLLM's
    *("limit-mm-per-prompt", "default-chat-template-kwargs", "max-model-len", "hf-overrides"),
    *("x-request-id", "x-session-id", "x-session-uid"),
}
_COMPOSED = {"f'{kind}-broken'": {"image-broken", "video-broken"}}


def codes_in(sources):
    """Hyphenated words, and whatever is given to a parameter called `code`. A code that is put together at run
    time comes back as its source, unless _COMPOSED spells it out."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    places = {(name, 0) for name in _FAILURES} | {place for node in nodes if (place := _place_of_code(node))}
    named = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name) and target.id.isupper()
    }
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    codes = {text for text in texts if "-" in text and re.fullmatch(_CODE, text)} - _NOT_CODES
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = ast.unparse(call.func).rpartition(".")[2]
        given = [argument for index, argument in enumerate(call.args) if (name, index) in places]
        for argument in given + [keyword.value for keyword in call.keywords if keyword.arg == "code"]:
            codes |= _spelled(argument, named)
    return codes


def _place_of_code(node):
    if isinstance(node, ast.FunctionDef):
        names = [argument.arg for argument in node.args.args if argument.arg not in ("self", "cls")]
    elif isinstance(node, ast.ClassDef):
        names = [ast.unparse(field.target) for field in node.body if isinstance(field, ast.AnnAssign)]
    else:
        return None
    return (node.name, names.index("code")) if "code" in names else None


def _spelled(node, named):
    if isinstance(node, ast.Name) and node.id in named:
        return _spelled(named[node.id], named)
    if isinstance(node, ast.IfExp):
        return _spelled(node.body, named) | _spelled(node.orelse, named)
    if isinstance(node, ast.JoinedStr | ast.BinOp) and re.match(
        r"f?'[a-z][a-z-]*-['{]|f'{\w+}-", ast.unparse(node)
    ):
        return _COMPOSED.get(ast.unparse(node), {ast.unparse(node)})
    is_code = isinstance(node, ast.Constant) and re.fullmatch(_CODE, str(node.value))
    return {node.value} if is_code else set()


def source_codes():
    return codes_in(path.read_text() for path in (ROOT / "runtime").rglob("*.py"))


def entries():
    """For each page and section, the codes in the Code columns of its tables."""
    found = {}
    for page in PAGES:
        for anchor, title, tokens in sections_of(page):
            header, cells = [], []
            for token in tokens:
                if token.type == "thead_open":
                    header = cells = []
                elif token.type in ("tr_open", "table_close") and header:
                    cells = []
                elif token.type == "inline" and token.level > 3:
                    cells.append(token.content)
                    if cells is not header and header[len(cells) - 1 : len(cells)] == ["Code"]:
                        found.setdefault((page, anchor, title), []).extend(
                            re.findall(f"`({_CODE})`", token.content)
                        )
    return found


def troubleshooting_page():
    rows = [
        f"| [{page.stem}: {title}]({os.path.relpath(page, TROUBLESHOOTING.parent)}#{anchor}) | "
        + ", ".join(f"`{code}`" for code in sorted(set(codes)))
        + " |\n"
        for (page, anchor, title), codes in entries().items()
        if page != TROUBLESHOOTING
    ]
    own = TROUBLESHOOTING.read_text().partition(_INDEX)[0]
    return f"{own}{_INDEX}\n| Section | Codes |\n|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    TROUBLESHOOTING.write_text(troubleshooting_page())
