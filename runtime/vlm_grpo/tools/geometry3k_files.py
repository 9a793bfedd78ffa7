"""The Geometry3K data set as rows in SkyRL's form, with the environment's instructions in their prompts."""

from contextlib import closing
from pathlib import Path
from typing import Any

from vlm_grpo.config.components import DataConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import InputError
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.example import Example
from vlm_grpo.data.images import verify_image
from vlm_grpo.envs.geometry3k import INSTRUCTIONS
from vlm_grpo.envs.messages import data_uri

HUB_NAME = "hiyouga/geometry3k"
_FILES = {"train": "train.parquet", "validation": "val.parquet", "test": "test.parquet"}


def write_geometry3k(source: str, folder: Path, overwrite: bool) -> dict[str, int]:
    """Returns the number of rows in each file. Nothing is written unless every split can be read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = {split: folder / name for split, name in _FILES.items()}
    for path in paths.values():
        if path.exists() and not overwrite:
            raise InputError(
                "bad-argument", "The file exists.", "Add --overwrite, or change --output_dir.", str(path)
            )
    tables = {}
    for split, path in paths.items():
        with closing(open_training_rows(DataConfig.of(Settings(data_file_paths=[f"{source}@{split}"])))) as rows:
            tables[path] = pa.Table.from_pylist([_row(example, split) for example in rows])
    folder.mkdir(parents=True, exist_ok=True)
    for path, table in tables.items():
        partial = path.with_name(f".{path.name}.partial")
        pq.write_table(table, partial)
        partial.replace(path)
    return {str(path): len(table) for path, table in tables.items()}


def _row(example: Example, split: str) -> dict[str, Any]:
    for media in example.media:
        verify_image(media, example.origin)
    images = [{"type": "image_url", "image_url": {"url": data_uri(media)}} for media in example.media]
    content = [*images, {"type": "text", "text": INSTRUCTIONS + example.question}]
    return {
        "prompt": [{"role": "user", "content": content}],
        "env_class": "geometry3k",
        "reward_spec": {"method": "rule", "ground_truth": example.answer},
        "extra_info": {"split": split, "index": example.origin.line - 1},
    }
