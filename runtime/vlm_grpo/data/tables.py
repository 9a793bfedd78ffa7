"""Rows in Arrow format: Parquet files and Hugging Face data sets. Findings use the row number as the line."""

import bisect
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlm_grpo.core.findings import InputError, describe
from vlm_grpo.data.example import Origin

_ROWS_PER_BATCH = 32


class ParquetRows:
    """Copies a Parquet file once into small batches that can be read separately.

    Random access to the original would be slow, because a file is often one huge row group.
    """

    def __init__(self, path: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        self.name = str(path)
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close()
        self._starts = [0]
        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
                schema = _without_dictionaries(table.schema_arrow)
                with pa.ipc.new_file(self._copy, schema) as writer:
                    for batch in table.iter_batches(_ROWS_PER_BATCH, use_threads=False):
                        writer.write_batch(batch.cast(schema))
                        self._starts.append(self._starts[-1] + len(batch))
            self._reader = pa.ipc.open_file(self._copy)
        except (pa.ArrowException, OSError) as error:
            self._copy.close()
            fix = "Write or download the file again. TMPDIR needs room for an uncompressed copy."
            raise InputError(
                "file-unreadable", f"Cannot read the file as Parquet ({describe(error)})", fix, self.name
            ) from error
        self._open_batch: tuple[int, list[Any]] = (-1, [])

    def __len__(self) -> int:
        return self._starts[-1]

    def origin(self, index: int) -> Origin:
        return Origin(self.name, index + 1)

    def record(self, index: int) -> Any:
        number = bisect.bisect_right(self._starts, index) - 1
        if self._open_batch[0] != number:
            self._open_batch = (number, self._reader.get_batch(number).to_pylist())
        return self._open_batch[1][index - self._starts[number]]

    def close(self) -> None:
        self._copy.close()


class DatasetRows:
    """A split on the Hub, or a folder written by `save_to_disk`."""

    def __init__(self, source: str, split: str | Sequence[str]) -> None:
        """If `split` is a list, use the first split that exists. If none exists, use the data set's only split."""
        import datasets

        named, is_saved = split if isinstance(split, str) else None, is_saved_dataset(Path(source))
        try:
            rows = datasets.load_from_disk(source) if is_saved else datasets.load_dataset(source, split=named)
        except (OSError, ValueError, KeyError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            message = f"This is not a local file, and it cannot be loaded as a data set ({describe(error, 300)})"
            fix = "Correct the path, or write owner/name@split for a Hub data set that you can reach."
            raise InputError("file-missing", message, fix, f"{source}@{named}" if named else source) from error
        self.split, self.has_splits = named or "train", not is_saved
        if isinstance(rows, datasets.DatasetDict):
            self.split, self.has_splits = _chosen_split(source, split, [str(name) for name in rows]), True
            rows = rows[self.split]
        self.name = f"{source}@{self.split}"
        self._rows = rows.with_format("arrow")  # the Arrow format leaves images as bytes

    def __len__(self) -> int:
        return len(self._rows)

    def origin(self, index: int) -> Origin:
        return Origin(self.name, index + 1)

    def record(self, index: int) -> Any:
        return self._rows[index].to_pylist()[0]

    def close(self) -> None:
        """The `datasets` library memory-maps its files, and unmaps them automatically."""


def _chosen_split(source: str, wanted: str | Sequence[str], present: list[str]) -> str:
    names = [wanted] if isinstance(wanted, str) else [*wanted, *(present if len(present) == 1 else [])]
    if chosen := next((name for name in names if name in present), None):
        return chosen
    fix = f"Write NAME@SPLIT with one of its splits: {', '.join(present)}."
    raise InputError("file-missing", f"The data set has no split {names[0]!r}.", fix, source)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all(
        (folder / name).exists() for name in ("state.json", "dataset_info.json")
    )


def _without_dictionaries(schema: Any) -> Any:
    """Replace dictionary types (pandas categories) by their value types.

    The dictionary may change from batch to batch, and an Arrow file cannot store that.
    """
    import pyarrow as pa

    return pa.schema([f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in schema])
