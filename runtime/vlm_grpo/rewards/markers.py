"""GLM writes <|begin_of_box|> and <|end_of_box|> around its final answer. Graders read what lies between them."""

from vlm_grpo.data.boxes import ANSWER_MARKERS, with_square_brackets

_OPEN, _CLOSE = ANSWER_MARKERS


def without_markers(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def with_marked_answer(text: str, is_box: bool = False) -> str:
    """The reply with its answer cut down to the marked part: `It is <marker>3<marker>.` becomes `3`.

    The reasoning and the tags stay. A reply that marks several different answers only loses the markers.
    """
    if _OPEN not in text:
        return text
    reasoning, closing, rest = text.rpartition("</think>")
    before, opening, answer = rest.rpartition("<answer>")
    answer, ending, after = answer.partition("</answer>")
    marked = {part.partition(_CLOSE)[0].strip() for part in answer.split(_OPEN)[1:] if _CLOSE in part}
    answer = marked.pop() if len(marked) == 1 else answer
    answer = with_square_brackets(answer) if is_box else answer
    return without_markers("".join([reasoning, closing, before, opening, answer, ending, after]))
