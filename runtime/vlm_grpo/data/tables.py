"""Rows in Arrow form: Parquet files and Hugging Face data sets. A row's number stands for its line."""

import bisect
import tempfile
from pathlib import Path
from typing import Any

from vlm_grpo.data.example import Origin
from vlm_grpo.findings import InputError, describe

_ROWS_A_BATCH = 32


class ParquetRows:
    """A file is often one huge row group, so it is copied once into small batches that can be read alone."""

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
                    for batch in table.iter_batches(_ROWS_A_BATCH, use_threads=False):
                        writer.write_batch(batch.cast(schema))
                        self._starts.append(self._starts[-1] + len(batch))
            self._reader = pa.ipc.open_file(self._copy)
        except (pa.ArrowException, OSError) as error:
            self._copy.close()
            fix = "Write or download it again. TMPDIR needs room for an uncompressed copy."
            raise InputError(
                "file-unreadable", f"Cannot read it as Parquet ({describe(error)})", fix, self.name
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

    def __init__(self, source: str, split: str) -> None:
        import datasets

        self.name = f"{source}@{split}"
        try:
            loaded = datasets.load_from_disk(source) if is_saved_dataset(Path(source)) else None
            loaded = datasets.load_dataset(source, split=split) if loaded is None else loaded
            rows = loaded[split] if isinstance(loaded, datasets.DatasetDict) else loaded
        except (OSError, ValueError, KeyError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            message = f"This is no local file, and it cannot be loaded as a data set ({describe(error, 300)})"
            fix = "Correct the path, or write owner/name@split for a Hub data set that you can reach."
            raise InputError("file-missing", message, fix, self.name) from error
        self._rows = rows.with_format("arrow")  # which leaves images as bytes

    def __len__(self) -> int:
        return len(self._rows)

    def origin(self, index: int) -> Origin:
        return Origin(self.name, index + 1)

    def record(self, index: int) -> Any:
        return self._rows[index].to_pylist()[0]

    def close(self) -> None:
        """The library maps its files, and unmaps them by itself."""


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all(
        (folder / name).exists() for name in ("state.json", "dataset_info.json")
    )


def _without_dictionaries(schema: Any) -> Any:
    """Pandas' categories may change from batch to batch, which an Arrow file cannot hold."""
    import pyarrow as pa

    return pa.schema([f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in schema])
