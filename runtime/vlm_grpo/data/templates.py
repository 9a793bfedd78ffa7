"""VLM-R1's question templates. Their wording is part of the data format: checkpoints were trained on it."""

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


def choose_template(question_template: str | None, task_type: str | None) -> str:
    return question_template or TASK_TEMPLATES.get(task_type or "", DEFAULT_TEMPLATE)


def fill_template(template: str, question: str) -> str:
    # Not str.format: templates often show JSON, whose braces are text.
    return template.replace(QUESTION, question)
