"""Reads data as a run does."""

from contextlib import closing
from pathlib import Path

from vlm_grpo.config.components import DataConfig
from vlm_grpo.data.dataset import open_held_out_rows, open_training_rows

from tests.support.running import settings_of


def examples(path, held_out=False, **values):
    settings = settings_of(data_file_paths=path, val_file_paths=path if held_out else None, **values)
    with closing((open_held_out_rows if held_out else open_training_rows)(DataConfig.of(settings))) as rows:
        return list(rows)


def contents(examples):
    """What the model and the rewards see, by the name of each row's image."""
    return {
        Path(one.media[0].source).name: (one.chat(), one.media[0].checksum(), one.answer, one.method)
        for one in examples
    }
