"""The reward for a click: whether the reply's one point lies inside the label's box."""

from vlm_grpo.data.boxes import boxes_in
from vlm_grpo.data.points import is_inside, points_in
from vlm_grpo.rewards.extraction import after_reasoning, given_answers, normalise_unicode
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply


def point_in_box(reply: Reply) -> Grade:
    """A reply with several different points scores 0, so that listing candidates does not pay."""
    # GUI agents write `Thought: ... Action: ...`, and the thought may name other points.
    answers = given_answers(reply.text) or [after_reasoning(reply.text).split("Action:", 1)[-1]]
    points = {point for answer in answers for point in points_in(normalise_unicode(answer), reply.box_syntax)}
    if len(points) != 1:
        return UNPARSED
    view = reply.view
    target = view.convert(boxes_in(reply.truth)[0], view.label_frame)
    return Grade(float(is_inside(view.convert_point(points.pop(), view.reply_frame), target)))
