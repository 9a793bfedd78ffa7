"""Reads the error messages in a log, and finds the error that ended the run."""

import re
from dataclasses import dataclass, replace

from vlm_grpo.core.findings import Finding
from vlm_grpo.tools.diagnostics.signatures import CAUGHT, HARMLESS, SIGNATURES, Signature

QUOTE = " The log says: "
_PATTERNS = [(signature, re.compile(signature.pattern)) for signature in SIGNATURES]
_MISMATCH = re.compile(
    r"(?i)(?:image|video) features and (?:image|video) tokens do not match[:,] tokens: (\d{1,12}), features:? "
    r"(\d{1,12})"
)
_EXCEPTION = re.compile(
    r"[\w.]{0,200}(?:Error|Exception|Interrupt|Exit|Iteration|\.[A-Z]\w{1,60})(?:\(\w{1,80}\))?(?::|$)"
)
_OUR_FINDING = re.compile(r"(error|warning) \[([a-z-]{1,60})\] (.*)")
_KEY = re.compile(r"\b(?:hf_|sk-|wandb_v1_)[\w-]{16,}|\b[0-9a-f]{40}\b|(?<=://)[^/\s:@]{1,99}:[^/\s@]{1,99}(?=@)")
_FRAME = re.compile(r'File ".{0,500}", line \d+, in (\w+)')
_PHASES = {  # by a function in the traceback
    "sampling": (
        "generate|_sample",
        ("Lower max_pixels or max_completion_length, or sample fewer replies at once."),
    ),
    "log-prob": (
        r"\w*(?:logps|log_probs?|log_softmax)\w*",
        "Lower per_device_train_batch_size (EasyR1: micro_batch_size_per_device_for_experience) or max_pixels.",
    ),
    "backward": (
        "backward",
        "Use gradient_checkpointing, or lower per_device_train_batch_size "
        "(EasyR1: micro_batch_size_per_device_for_update).",
    ),
    "optimizer": (r"_init_group|_?(?:\w+_)?adamw?", "Use LoRA, ZeRO-3 or optimizer offloading."),
    "loading": ("from_pretrained", "Use bf16, LoRA or ZeRO-3, and make sure that no other process uses the GPU."),
}
_A_FEW_TOKENS = 15  # even the smallest image has more tokens than this
_LONGEST_TRACEBACK = 2000
_CRASH = Signature("crash", "", "An exception ended the run:", "Read the traceback that ends at this line.")
_BARE_ERROR = Signature(
    "error-logged",
    "",
    "An error without a traceback follows the last step. "
    "Either that error ended the run, or a reward function only printed it.",
    "Read the log from that line on, and check whether the process is still running.",
    "warning",
)
_ONLY_AFTER_LAST_STEP = ("interrupted", _BARE_ERROR.code)


@dataclass(frozen=True)
class _Hit:
    signature: Signature
    quote: str
    line: int


class ErrorReader:
    def __init__(self, file: str) -> None:
        self._file = file
        self._hits: dict[str, _Hit] = {}
        self._last_step_line = 0
        self._caught_line = -1
        self._traceback_line: int | None = None
        self._is_caught = False
        self._phase: str | None = None
        self._code_awaiting_fix: str | None = None

    @property
    def wants_every_line(self) -> bool:
        return self._traceback_line is not None or self._code_awaiting_fix is not None

    def read(self, text: str, line: int, last_step_line: int = 0) -> None:
        self._last_step_line = last_step_line
        if self._read_our_finding(text, line):
            return
        if CAUGHT.search(text):
            self._caught_line = line
        elif HARMLESS.search(text):
            return
        elif "Traceback (most recent call last)" in text:
            self._traceback_line, self._phase = line, None
            self._is_caught = 0 <= line - self._caught_line <= 1
        elif self._traceback_line is None:
            # A partial log may lack the start of its traceback. But if steps were logged, a reward function may
            # have printed this line.
            unknown = None if not _EXCEPTION.match(text) else _BARE_ERROR if last_step_line else _CRASH
            self._record(self._signature_of(text) or unknown, text, line)
        else:
            self._read_traceback(text, line, self._traceback_line)

    def findings(self, last_step_line: int = 0) -> list[Finding]:
        """An error after which the run took another step did not end it."""
        is_truncated = self._traceback_line is not None and not self._is_caught
        if is_truncated and all(
            hit.line <= last_step_line for hit in self._hits.values() if hit.signature is _CRASH
        ):
            self._hits[_CRASH.code] = _Hit(_CRASH, "the log ends inside its traceback.", self._traceback_line or 0)
        hits = sorted(self._hits.values(), key=lambda hit: hit.line)
        recent = [hit for hit in hits if hit.line > last_step_line]
        causes = [hit for hit in recent if hit.signature.kind == "cause"]
        secondary = [hit for hit in recent if hit.signature.kind == "secondary"]
        known = [hit for hit in causes if hit.signature is not _CRASH]
        unknown = [hit for hit in causes if not known and not (secondary and secondary[0].line < hit.line)]
        secondary.sort(key=lambda hit: hit.signature.code == "worker-died")
        stopped = any(hit.signature.code == "interrupted" for hit in recent)
        errors = known or unknown or ([] if stopped else secondary[:1])
        errors += [hit for hit in hits if hit.signature.kind == "ongoing"]
        warnings = [
            hit
            for hit in hits
            if hit.signature.kind == "warning"
            and (hit.signature.code not in _ONLY_AFTER_LAST_STEP or hit in recent)
            and not (hit.signature is _BARE_ERROR and (errors or stopped))
        ]
        return [self._finding(hit) for hit in errors + warnings]

    def _read_traceback(self, text: str, line: int, start: int) -> None:
        if frame := _FRAME.search(text):
            found = (name for name, (functions, _) in _PHASES.items() if re.fullmatch(functions, frame[1]))
            self._phase = self._phase or next(found, None)
        elif _EXCEPTION.match(text) or line - start > _LONGEST_TRACEBACK:
            self._traceback_line = None
            # Ray wraps a worker's error, and prints the worker's own traceback after this line.
            if "RayTaskError" in text:
                self._traceback_line = line
            if not self._is_caught and _EXCEPTION.match(text):
                self._record(self._signature_of(text) or _CRASH, text, line)
        elif not text.startswith(" ") and not self._is_caught:  # indented lines are source code
            signature = self._signature_of(text)
            self._record(signature, text, line)
            if signature:
                self._traceback_line = None

    def _read_our_finding(self, text: str, line: int) -> bool:
        code, self._code_awaiting_fix = self._code_awaiting_fix, None
        if code and text.startswith("  fix: "):
            hit = self._hits[code]
            self._hits[code] = replace(hit, signature=replace(hit.signature, fix=text.removeprefix("  fix: ")))
            return True
        if ours := _OUR_FINDING.fullmatch(text):
            is_error = ours[1] == "error" and ours[2] != "interrupted"
            signature = Signature(ours[2], "", without_keys(ours[3]), "", "cause" if is_error else "warning")
            self._hits[ours[2]], self._code_awaiting_fix = _Hit(signature, "", line), ours[2]
        return ours is not None

    def _signature_of(self, text: str) -> Signature | None:
        if counts := _MISMATCH.search(text):
            return _mismatch(int(counts[1]), int(counts[2]))
        signature = next((signature for signature, pattern in _PATTERNS if pattern.search(text)), None)
        if signature and signature.code == "out-of-memory" and self._phase:
            cause = f"The accelerator ran out of memory in the {self._phase} phase."
            return replace(signature, cause=cause, fix=_PHASES[self._phase][1])
        return signature

    def _record(self, signature: Signature | None, text: str, line: int) -> None:
        """Every rank prints the same error, so only the first copy since the last step is kept."""
        if signature:
            earlier = self._hits.get(signature.code)
            if not earlier or earlier.line <= self._last_step_line or "RayTaskError" in earlier.quote:
                self._hits[signature.code] = _Hit(signature, text, line)

    def _finding(self, hit: _Hit) -> Finding:
        signature, quote = hit.signature, without_keys(" ".join(hit.quote.split()))
        quote = quote if len(quote) <= 300 else f"{quote[:297]}..."
        message = f"{signature.cause}{QUOTE if quote and signature is not _CRASH else ' '}{quote}".strip()
        if signature.kind == "warning":
            return Finding("warning", signature.code, message, signature.fix, self._file, hit.line)
        return Finding("error", signature.code, message, signature.fix, self._file, hit.line)


def explain_crash(crash: Finding) -> list[Finding]:
    """The known causes in the traceback that one of our runs recorded."""
    reader = ErrorReader("")
    for number, text in enumerate(["Traceback (most recent call last)", *crash.message.splitlines()], start=1):
        reader.read(text, number)
    return [replace(f, file=crash.file, line=crash.line) for f in reader.findings() if f.code != "crash"]


def without_keys(text: str) -> str:
    return _KEY.sub("[hidden]", text)


def _mismatch(tokens: int, features: int) -> Signature:
    """This error message has three possible causes. The sign and size of the difference identify the cause."""
    if 0 < tokens - features <= _A_FEW_TOKENS and tokens < 1.5 * features:
        cause = (
            f"There are {tokens - features} more image tokens than features: the model wrote an image token in a "
            "reply."
        )
        return Signature("image-token-sampled", "", cause, "Ban the image and video placeholders when sampling.")
    if tokens > features:
        cause = (
            "There are far more image tokens than features: rows with several images or tiles lost some of them."
        )
        fix = (
            "When a batch is split, keep each row's pixels with that row. "
            "Until then, use one image per row, all of the same size."
        )
        return Signature("images-split", "", cause, fix)
    cause = "There are fewer image tokens than features: truncation cut the prompt inside an image."
    fix = "Lower max_pixels, or raise max_prompt_length. `vlm-grpo check` lists the rows that are too long."
    return Signature("image-tokens-cut", "", cause, fix)
