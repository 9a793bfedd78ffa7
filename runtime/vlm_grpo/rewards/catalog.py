"""The built-in rewards by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from vlm_grpo.core.findings import Finding, did_you_mean, excerpt
from vlm_grpo.rewards import grounding, pointing, reasoning, shaping, text, time_spans
from vlm_grpo.rewards.extraction import clean, with_marked_answer, without_markers
from vlm_grpo.rewards.maths import NUMBER
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply

# The placeholder file name of a reward that was passed as a Python function.
FUNCTION_FILE = "<function>.py"
TAGGED = "<think>a</think><answer>{}</answer>"
BOXED = r"<think>a</think> \boxed{{{}}}"
# What a reply gives for a label of boxes: one box, a list of boxes, or a point inside the label's one box.
Boxes = Literal["one", "many", "point"]


@dataclass(frozen=True)
class Grader:
    function: Callable[[Reply], Grade] | None  # None if the Scorer computes this reward itself
    # Returns a truthy value if some reply could match the label. None if the grader does not read the label.
    accepts: Callable[[str], object] | None = clean
    label_shape: str = "an answer that is not empty"
    ideal: str = TAGGED  # the template of a reply that earns the full reward; {} is the answer
    # The prompt must ask for these strings. Otherwise the model is unlikely to earn the reward.
    needs: tuple[str, ...] = ()
    boxes: Boxes | None = None
    options: tuple[str, ...] = ()  # the keys of reward_function_kwargs that the grader reads
    symbolic: bool = False  # needs SymPy

    def can_grade(self, truth: str) -> bool:
        return self.accepts is None or bool(self.accepts(truth))

    def grade(self, reply: Reply) -> Grade:
        assert self.function is not None
        if self.accepts is not None:
            # Reduce the reply to its marked answer only for tag-based graders. The others must still find \boxed
            # or ####.
            text = with_marked_answer(reply.text, bool(self.boxes)) if self.ideal == TAGGED else reply.text
            reply = replace(reply, text=without_markers(text))
        return self.function(reply) if self.can_grade(reply.truth) else UNPARSED


def _detection(function: Callable[[Reply], Grade]) -> Grader:
    shape = 'None, or a JSON list of {"bbox_2d": [x1, y1, x2, y2], "label": ...} whose boxes have an area'
    return Grader(function, grounding.is_detection_list, shape, needs=("bbox_2d",), boxes="many")


_TAGS = ("<think>", "<answer>")
_WEIGHT = ("format_weight",)
_DAPO = Grader(
    reasoning.dapo,
    ideal="Answer: {}",
    needs=("Answer:",),
    options=("max_response_length", "overlong_buffer_length", "overlong_penalty_factor"),
)
# The values of reward_method, which chooses how the `accuracy` reward grades a row.
METHODS: dict[str, Grader] = {
    "default": Grader(text.by_label_kind, symbolic=True),
    "all_match": Grader(text.exact_match),
    "mcq": Grader(text.multiple_choice, text.is_choice, "one choice letter, or several such as A,C"),
    "yes_no": Grader(text.yes_or_no, text.stated_yes_or_no, "yes or no"),
    "math": Grader(text.mathematics, symbolic=True),
    "numeric": Grader(
        text.numeric,
        lambda truth: NUMBER.fullmatch(clean(truth)),
        "a number",
        options=("tolerance",),
        symbolic=True,
    ),
    "llm": Grader(None),
    "iou": Grader(
        grounding.box_iou,
        grounding.is_one_box,
        "exactly one [x1, y1, x2, y2] with x2 > x1 and y2 > y1. "
        "For labels with several boxes or no box, use odLength or weighted_sum",
        boxes="one",
    ),
    "point": Grader(
        pointing.point_in_box,
        grounding.is_one_box,
        "the target's box, and not a point: exactly one [x1, y1, x2, y2] with x2 > x1 and y2 > y1",
        boxes="point",
    ),
    "map": _detection(grounding.mean_ap),
    "od_ap": _detection(grounding.answer_ap),
    "od_ap50": _detection(grounding.answer_ap50),
    "odLength": _detection(grounding.length_scaled_ap),
    "weighted_sum": _detection(grounding.weighted_sum),
    "temporal_iou": Grader(
        time_spans.temporal_iou, time_spans.span_in, "one time span in seconds, [start, end], with end > start"
    ),
    "easyr1_math": Grader(reasoning.easyr1_math, ideal=BOXED, needs=("\\boxed",), options=_WEIGHT, symbolic=True),
    "geo3k": Grader(reasoning.geo3k, ideal=BOXED, needs=("\\boxed",), options=_WEIGHT, symbolic=True),
    "r1v": Grader(reasoning.r1v, needs=_TAGS, options=_WEIGHT, symbolic=True),
    "dapo": _DAPO,
    "xtuner_dapo": _DAPO,
    "gsm8k": Grader(
        reasoning.gsm8k,
        lambda truth: reasoning.gsm8k_number(truth) is not None,
        "a number",
        ideal="#### {}",
        needs=("####",),
        options=("format_score",),
    ),
    "android_gui": Grader(reasoning.android_gui, lambda truth: truth in ("0", "1", "2"), "0, 1 or 2", ideal="{}"),
}
# These graders score a reply's form, not its answer.
SHAPES: dict[str, Grader] = {
    "format": Grader(text.think_answer_format, None, needs=_TAGS),
    "graded_format": Grader(text.graded_format, None, needs=_TAGS),
    "rec_format": Grader(grounding.box_format, None, needs=_TAGS),
    "length": Grader(None, None),
    "repetition": Grader(shaping.repetition, None),
    "none": Grader(lambda _: Grade(0.0), None),  # for a run that learns only from a teacher or from given replies
}
WITHOUT_FULL_MARKS = ("length", "repetition", "none")
GRADERS = METHODS | SHAPES
# A method's name can also be used as a reward. That method then grades every row.
REWARD_NAMES = ("accuracy", *SHAPES, *METHODS)


@dataclass(frozen=True)
class PluginName:
    path: Path
    function: str


def plugin_name(reward: str) -> PluginName | None:
    path, _, function = (f"{reward}:main" if reward.endswith(".py") else reward).rpartition(":")
    return PluginName(Path(path).expanduser(), function) if path.endswith(".py") and function else None


def metric_name(reward: str) -> str:
    plugin = plugin_name(reward)
    return plugin.function if plugin else reward


def check_reward_names(rewards: Sequence[str]) -> Iterator[Finding]:
    names = [metric_name(reward) for reward in rewards]
    for name in sorted({name for name in names if names.count(name) > 1}):
        fix = "List each reward once and set its weight in reward_weights, or rename one of the functions."
        yield Finding("error", "settings-conflict", f"Two rewards are named {excerpt(name)}.", fix)
    for reward in rewards:
        if reward not in REWARD_NAMES and not plugin_name(reward):
            fix = f"{did_you_mean(reward, REWARD_NAMES)}Use FILE.py:function or one of {', '.join(REWARD_NAMES)}."
            yield Finding("error", "reward-unknown", f"Unknown reward {excerpt(reward)}.", fix)


def check_method(method: str) -> Finding | None:
    if method in METHODS:
        return None
    fix = f"{did_you_mean(method, METHODS)}The methods are {', '.join(METHODS)}."
    return Finding("error", "reward-unknown", f"Unknown reward method {excerpt(method)}.", fix)
