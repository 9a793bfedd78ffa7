"""Opening the teacher of on-policy distillation, and checking that it suits the student."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from vlm_grpo.config.components import EncoderConfig, PolicyConfig, SourceConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError, excerpt
from vlm_grpo.distributed.engine import Engine
from vlm_grpo.models.device import Placement
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.loading import load_for_sharding, load_weights, make_policy
from vlm_grpo.models.sequence_parallel import require_sequence_parallel
from vlm_grpo.models.source import ModelSource, load_processor, locate_model
from vlm_grpo.training.learner.teacher import Teacher

# These settings describe the student's files, or how the student trains.
_STUDENT_ONLY = (
    *("base_model", "model_revision", "model_init_kwargs", "processor_name_or_path"),
    *("use_peft", "load_in_4bit", "gradient_checkpointing", "routing_replay"),
    *("freeze_vision_modules", "freeze_vision_tower", "freeze_projector", "freeze_language_model"),
    *("max_prompt_length", "max_episode_length", "pack_max_length"),
)


@dataclass(frozen=True)
class TeacherFiles:
    source: ModelSource
    encoder: Encoder


def teacher_settings(settings: Settings) -> Settings:
    """The settings for opening the teacher as a model of its own."""
    defaults = {name: Settings.model_fields[name].default for name in _STUDENT_ONLY}
    return settings.with_values(**defaults, model_name_or_path=settings.teacher_model)


def open_teacher(settings: Settings, student: Encoder, report: Callable[[Finding], None]) -> TeacherFiles | None:
    """Reads no weights. Returns None if the run has no teacher."""
    if not (name := settings.teacher_model):
        return None
    own = teacher_settings(settings)
    source = locate_model(SourceConfig.of(own), name)
    processor = load_processor(SourceConfig.of(own), source)
    encoder = Encoder(EncoderConfig.of(own), source.family, processor, source.generation_config)
    _require_same_tokens(student, encoder, name)
    require_sequence_parallel(source.family, settings.sequence_parallel_size)
    frames = [one.family.box_frame for one in (encoder, student)]
    differences = {
        f"writes boxes in the frame {frames[0]} and the student in {frames[1]}": frames[0] != frames[1],
        f"starts each reply with {encoder.prefill!r} and the student with {student.prefill!r}": encoder.prefill
        != student.prefill,
    }
    for difference in (text for text, applies in differences.items() if applies):
        message = f"The teacher {difference}, so the student learns the teacher's convention."
        report(Finding("warning", "teacher-mismatch", message, "Use a teacher of the student's own family.", name))
    return TeacherFiles(source, encoder)


def load_teacher(files: TeacherFiles, settings: Settings, engine: Engine, placement: Placement) -> Teacher:
    config = PolicyConfig.of(teacher_settings(settings))
    model = (load_for_sharding if engine.is_sharded else load_weights)(config, files.source, placement)
    before_engine = replace(placement, device=torch.device("cpu")) if engine.is_sharded else placement
    policy = make_policy(config, model, files.encoder, before_engine)
    model.requires_grad_(False)
    # Both models must give probability 0 to the same tokens.
    policy.distribution = engine.policy.distribution
    return Teacher(engine.add_frozen(policy, files.encoder), files.encoder)


def _require_same_tokens(student: Encoder, teacher: Encoder, name: str) -> None:
    """Compares the tokenizers, because vocab_size includes padding that differs within a family."""
    theirs = teacher.tokenizer.get_vocab()
    different = [token for token, number in student.tokenizer.get_vocab().items() if theirs.get(token) != number]
    if different:
        problem = f"{len(different):,} of the student's tokens, such as {excerpt(min(different))}, have another id"
    elif teacher.family.placeholder_ids() - student.family.placeholder_ids():
        problem = "The media placeholders are not the same"
    else:
        return
    message = f"The teacher cannot score the student's tokens. {problem} in the teacher's tokenizer."
    fix = "Use a teacher with the student's tokenizer. Or let it write replies with `curate`, for a `cold-start`."
    raise InputError("teacher-mismatch", message, fix, name)
