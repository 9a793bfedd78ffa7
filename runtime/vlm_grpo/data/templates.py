"""Question templates: VLM-R1's, and EasyR1's Jinja files.

The wording of VLM-R1's templates is part of the data format, because checkpoints were trained on that wording.
"""

from dataclasses import dataclass
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import InputError, describe

QUESTION = "{Question}"

DEFAULT_TEMPLATE = (
    "{Question} First output the thinking process in <think> </think> tags and then output the final answer in "
    "<answer> </answer> tags."
)
_REASONING = (
    "First thinks about the reasoning process in the mind and then provides the user with the answer. The "
    "reasoning process and answer are enclosed within <think> </think> and <answer> </answer> tags, respectively, "
    "i.e., <think> reasoning process here </think><answer> {} </answer>"
)
TASK_TEMPLATES = {
    "rec": f"{DEFAULT_TEMPLATE} Output the final answer in JSON format.",
    "ic": f"{QUESTION} {_REASONING.format('json format answer here')}",
    "odLength": f"{_REASONING.format('answer here')}\n{QUESTION}",
}


class FormatPrompt:
    """A Jinja file whose only variable is `content`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        environment = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
        try:
            self._template = environment.from_string(read_text(path, "format_prompt file").strip())
        except jinja2.TemplateSyntaxError as error:
            raise self._error(describe(error), error.lineno) from error
        if self.render("a") == self.render("b"):
            raise self._error("it leaves the question out")

    def render(self, content: str) -> str:
        try:
            return self._template.render(content=content)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise self._error(describe(error)) from error

    def _error(self, problem: str, line: int | None = None) -> InputError:
        fix = (
            "Write a Jinja template whose only variable is `content`, as in `{{ content | trim }} Answer briefly.`"
        )
        return InputError("bad-template", f"The template cannot be used: {problem}.", fix, str(self._path), line)


@dataclass(frozen=True)
class Templates:
    question_template: str | None = None
    task_type: str | None = None
    format_prompt: FormatPrompt | None = None
    treat_all_as_vlm_r1: bool = False  # for the rows of VLM-R1's grpo_rec.py, which have EasyR1's field names

    def around(self, is_vlm_r1_row: bool) -> tuple[str, ...]:
        """The template, split at each {Question}. Only VLM-R1 rows have a default template."""
        default = DEFAULT_TEMPLATE if is_vlm_r1_row or self.treat_all_as_vlm_r1 else QUESTION
        # Not str.format: templates often show JSON, whose braces are text.
        return tuple((self.question_template or TASK_TEMPLATES.get(self.task_type or "", default)).split(QUESTION))
