"""One row as a run sees it: its prompt, its label, its reward method and a reply that earns the full reward."""

from typing import Any

from vlm_grpo.data.boxes import detections_in
from vlm_grpo.rewards.catalog import GRADERS, METHODS
from vlm_grpo.training.preflight.ideal import IdealCheck
from vlm_grpo.training.preflight.rows import RunRows
from vlm_grpo.training.preflight.tally import Row

_ROWS_TRIED = 32


class WholeExample(IdealCheck):
    """Shows the reply that IdealCheck grades."""

    def of(self, rows: RunRows) -> dict[str, Any] | None:
        """The first training row, or the first with an object. `rows` must have passed the IdealCheck."""
        examples = [rows.training[index] for index in range(min(_ROWS_TRIED, len(rows.training)))]
        if not examples:
            return None
        example = next((one for one in examples if detections_in(one.answer) != []), examples[0])
        row = Row(0, example, rows.image_sizes.of(example))
        graders = self._scorer.graders_of(example)
        method = next((name for name in graders if name in METHODS), None)
        view = self._view(row) if method and GRADERS[method].boxes else None
        # Only a built-in method defines the right reply to a single turn.
        has_reply = method and not example.env
        return {
            "file": example.origin.file,
            "line": example.origin.line,
            "prompt": [
                {
                    "role": message.role,
                    "content": "".join(
                        part if isinstance(part, str) else f"<{part.kind}>" for part in message.parts
                    ),
                }
                for message in example.messages
            ],
            "media": [media.label for media in example.media],
            "label": example.answer,
            "reply": self.attempt(row, self._ideal_text(row)).text if has_reply else None,
            "method": method,
            "box_frame": view and view.label_frame,
            "reply_box_frame": view and view.reply_frame,
        }
