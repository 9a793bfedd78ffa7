"""Whether each row's label suits its reward, its prompt and its image. No torch."""

from collections import Counter

from vlm_grpo.config.episode_settings import BUILT_IN
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding
from vlm_grpo.data.boxes import LIST_BOX, Box, Frame, View, boxes_in, detections_in
from vlm_grpo.data.example import Example, Origin
from vlm_grpo.data.points import points_in
from vlm_grpo.rewards.catalog import GRADERS, METHODS
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.training.preflight.environments import EnvironmentCheck
from vlm_grpo.training.preflight.scan import RowCheck
from vlm_grpo.training.preflight.tally import Row

_LABEL_FRAMES: tuple[Frame, ...] = ("unit", "pixels", "norm1000")
_OVERHANG = 0.01  # as a share of a side: annotators' boxes often pass the edge by a pixel or two
_LARGE_SIDE, _SMALL_SIDE = 1250, 700
_ENOUGH_IMAGES = 10


def label_boxes(example: Example) -> list[Box]:
    detections = detections_in(example.answer) or []
    return [one.box for one in detections if one.box] or boxes_in(example.answer)


class LabelCheck(RowCheck):
    def __init__(self, rewards: RewardSources, settings: Settings) -> None:
        self._scorer, self._settings = rewards.scorer, settings
        self._is_zoom = rewards.environments.is_zoom
        self._environments = EnvironmentCheck(rewards.environments, settings)
        self._environments.tally = self.tally

    @property
    def has_boxes(self) -> bool:
        return self.tally.count("with boxes") > 0

    def check(self, row: Row) -> None:
        example = row.example
        row.findings += example.warnings
        for key in example.keys_read:
            self.tally.add("key", key)
        self.tally.add("rows")
        has_frame = self._settings.box_frame or self._settings.reply_box_frame
        if has_frame and not self.tally.count("boxes to draw") and row.sizes and self._may_use_frames(example):
            self.tally.add("boxes to draw")
        self._environments.check(row)
        self._scorer.check_label(example)
        names = self._scorer.graders_of(example)
        if self._is_zoom(example):
            names.append(example.method)  # zoom grades the answer itself
        for name in names:
            self.tally.add("grader", name)
        if row.sizes:
            self.tally.add("with images")
        if (source := str(example.columns.get("data_source"))) in self._settings.reward_by_source:
            self.tally.add("source", source)
        if example.answer.startswith('["') and {"default", "all_match"} & set(names):
            self.tally.add("listed answers", row=row)
        for name in names:
            # Rows with an environment are skipped, because the environment may ask for the format itself.
            # zoom asks only for the answer tags.
            may_be_asked = example.env and not (self._is_zoom(example) and name == example.method)
            if GRADERS[name].needs and not may_be_asked and not _is_asked_for(GRADERS[name].needs, example):
                self.tally.add(f"unasked {name}", row=row)
        if any(GRADERS[name].boxes for name in names):
            self._check_boxes(row)
        elif row.sizes and (METHODS.keys() - {"llm"}) & set(names) and _looks_like_boxes(example.answer):
            self.tally.add("boxes as text", row=row)

    def conclusions(self) -> list[Finding]:
        findings = self._environments.conclusions()
        for name in sorted(self._graders):
            if count := self.tally.count(f"unasked {name}"):
                wanted = " and ".join(GRADERS[name].needs)
                message = f"The reward {name} requires {wanted}, which {count:,} prompts do not ask for."
                fix = "Ask for it in --question_template or --format_prompt, or change --reward_funcs."
                findings.append(self._first(f"unasked {name}").warning("format-not-asked", message, fix))
        if count := self.tally.count("boxes as text"):
            message = f"{count:,} answers look like boxes but are graded as text, so a near miss earns nothing."
            fix = "Use --reward_method iou for one box, point for a click inside it, or odLength for a list."
            findings.append(self._first("boxes as text").warning("reward-mismatch", message, fix))
        if count := self.tally.count("listed answers"):
            message = f"{count:,} answers are lists, so a reply must repeat the complete list as JSON."
            fix = "If each item is an acceptable answer, keep only one item, or grade with a reward file."
            findings.append(self._first("listed answers").warning("reward-mismatch", message, fix))
        # EasyR1's config files set image_key to `images` even for text-only data.
        if self._settings.image_key not in (None, "images") and not self.tally.count("with images"):
            message = f"No usable row has an image in the field {self._settings.image_key!r}."
            findings.append(Finding("error", "media-count", message, "Correct or remove --image_key."))
        for source in sorted(self._settings.reward_by_source.keys() - self.tally.counts("source").keys()):
            message = f"No row has the data_source {source!r} of reward_by_source."
            findings.append(
                Finding("warning", "setting-no-effect", message, "Use the full name, as the rows spell it.")
            )
        return findings + self._unread_keys() + self._frame_conclusions() + self._unused_settings()

    def _may_use_frames(self, example: Example) -> bool:
        """zoom and the user's own environments may convert coordinates, whatever the label is."""
        converts = example.env and (self._is_zoom(example) or example.env not in BUILT_IN)
        return bool(converts or label_boxes(example) or points_in(example.answer))

    def _unread_keys(self) -> list[Finding]:
        findings = []
        # Every run with an EasyR1 config sets these defaults, so they cause no warning.
        defaults = {"prompt_key": "prompt", "answer_key": "answer", "video_key": "videos"}
        if self.tally.count("with images"):  # if no row has an image, `conclusions` reports an error instead
            defaults["image_key"] = "images"
        for name, default in defaults.items():
            key = getattr(self._settings, name)
            if self.tally.count("rows") and key not in (None, default, *self.tally.counts("key")):
                message = f"{name} has no effect: no usable row is read from a field {key!r}."
                fix = (
                    "Use the field name that the rows have. "
                    "A row with `conversations` takes its question from there."
                )
                findings.append(Finding("warning", "setting-no-effect", message, fix))
        return findings

    def _check_boxes(self, row: Row) -> None:
        example, frame = row.example, self._settings.box_frame or "pixels"
        if not row.sizes:
            raise example.origin.error(
                "label-unusable", "The row is graded on boxes but has no image.", "Add its image."
            )
        view, boxes = View(row.sizes[0]), label_boxes(example)
        if not boxes:
            return
        self.tally.add("with boxes", row=row)
        fitting = [other for other in _LABEL_FRAMES if all(_is_inside(box, view.extent(other)) for box in boxes)]
        if "norm1000" in fitting and (frame not in fitting or frame == "unit" or "unit" not in fitting):
            self.tally.add("fits norm1000")
        advice = (
            f"If the labels are in that frame, pass --box_frame {fitting[0]}." if fitting else "Correct the box."
        )
        if frame not in fitting:
            outside = next(box for box in boxes if not _is_inside(box, view.extent(frame)))
            if all(_is_inside((y1, x1, y2, x2), view.extent(frame)) for x1, y1, x2, y2 in boxes):
                advice += " It also fits with x and y swapped; boxes are [x1, y1, x2, y2]."
            fits = f" It would fit the frame {fitting[0]}." if fitting else ""
            message = (
                f"Read as {frame}, the box {_shown(outside)} extends outside the {view.size[0]}x{view.size[1]} "
                f"image.{fits}"
            )
            self.tally.add("outside", row=row)
            raise example.origin.error("box-outside-image", message, advice)
        if frame != "unit" and "unit" in fitting:
            message = f"Read as {frame}, the box {_shown(boxes[0])} lies within the image's first pixel."
            raise example.origin.error(
                "box-frame", message, "If the labels run from 0 to 1, pass --box_frame unit."
            )
        if "pixels" in fitting and min(view.size) <= _SMALL_SIDE:
            self.tally.add("small, fits pixels", row=row)
        if max(view.size) >= _LARGE_SIDE:
            self.tally.add("large", row=row)

    def _frame_conclusions(self) -> list[Finding]:
        count = self.tally.count
        if (
            self._settings.box_frame == "norm1000"
            and count("small, fits pixels") == count("with boxes") >= _ENOUGH_IMAGES
        ):
            message = "The frame is declared as norm1000, but every box also fits its small image as pixels."
            fix = "To see the boxes on their images, run `check --contact_sheet FILE.png`."
            return [self._first("with boxes").warning("box-frame", message, fix)]
        if self._settings.box_frame or not self.has_boxes or count("fits norm1000") < count("with boxes"):
            return []
        fix = (
            "Set --box_frame norm1000 or --box_frame pixels. "
            "`check --contact_sheet FILE.png` shows which is right."
        )
        if count("outside") > 0.05 * count("with boxes"):
            # This is an error, because skipping the rows that do not fit would leave the rest in the wrong frame.
            message = (
                f"{count('outside'):,} of {count('with boxes'):,} rows have boxes that do not fit the image as "
                "pixels, but all boxes fit 0-1000."
            )
            return [Finding("error", "box-frame", message, fix, *vars(self._first("outside")).values())]
        if count("large") >= min(_ENOUGH_IMAGES, count("with boxes")):
            message = f"No coordinate is above 1000, though {count('large'):,} images are much larger than that."
            return [self._first("large").warning("box-frame", message, fix)]
        return []

    def _unused_settings(self) -> list[Finding]:
        settings = self._settings
        reasons: dict[str, str] = {}
        # The contact sheet and the report use these frames to draw boxes, even if no reward grades boxes.
        if not self.tally.count("boxes to draw") and not any(GRADERS[name].boxes for name in self._graders):
            reasons |= dict.fromkeys(("box_frame", "reply_box_frame"), "no label has a box")
        if "llm" not in self._graders:
            reasons |= dict.fromkeys(("judge_model", "judge_timeout", "judge_retries"), "no row is graded by llm")
        unused = {name: reason for name, reason in reasons.items() if settings.changed(name)}
        if self._scorer.builtin_rewards == settings.reward_funcs:
            taken = {option for name in self._graders for option in GRADERS[name].options}
            unused |= dict.fromkeys(settings.reward_function_kwargs.keys() - taken, "no reward in use takes it")
        return [
            Finding("note", "setting-no-effect", f"{name} has no effect: {reason}.", "Remove it, if you set it.")
            for name, reason in unused.items()
            if self._graders or not self._scorer.builtin_rewards
        ]

    @property
    def _graders(self) -> Counter[str]:
        return self.tally.counts("grader")

    def _first(self, what: str) -> Origin:
        return self.tally.example(what).origin


def _is_asked_for(needs: tuple[str, ...], example: Example) -> bool:
    text = "".join(message.text for message in example.messages)
    # DAPO's grader takes a boxed answer too.
    return all(need in text or (need == "Answer:" and "\\boxed" in text) for need in needs)


def _looks_like_boxes(answer: str) -> bool:
    return bool(LIST_BOX.fullmatch(answer)) or "bbox_2d" in answer


def _is_inside(box: Box, extent: tuple[int, int]) -> bool:
    return all(-_OVERHANG <= value / side <= 1 + _OVERHANG for value, side in zip(box, extent * 2, strict=True))


def _shown(box: Box) -> str:
    return f"[{', '.join(f'{value:g}' for value in box)}]"
