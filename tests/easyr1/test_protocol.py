import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vlm_grpo import easyr1
from vlm_grpo.easyr1 import DataProto

from tests.support.rows import read_jsonl


@pytest.fixture
def data():
    tensors = {"x": torch.arange(4), "y": torch.arange(8).view(4, 2)}
    return DataProto.from_dict(tensors, {"name": list("abcd"), "pair": [[1, 2]] * 4}, {"step": 1})


def rows(data):
    assert [ord(name) - 97 for name in data.non_tensor_batch["name"]] == data.batch["x"].tolist()
    return data.batch["x"].tolist()


def test_indexing(data):
    assert (data[1].batch["x"], data[1].non_tensor_batch["pair"]) == (1, [1, 2])
    indices = [slice(1, None, 2), [1, 3], np.array([1, -1]), torch.tensor([False, True, False, True])]
    assert [rows(data[index]) for index in indices] == [[1, 3]] * 4
    with pytest.raises(TypeError):
        data["x"]


def test_reshaping(data):
    assert [rows(part) for part in data.chunk(2)] == [rows(part) for part in data.split(2)] == [[0, 1], [2, 3]]
    assert rows(DataProto.concat(data.chunk(4)[::-1])) == [3, 2, 1, 0]
    assert (rows(data[:2].repeat(2)), rows(data[:2].repeat(2, interleave=False))) == ([0, 0, 1, 1], [0, 1, 0, 1])
    data.reorder(torch.tensor([2, 0, 1, 3]))
    assert rows(data) == [2, 0, 1, 3]


@pytest.mark.parametrize(
    ("divisor", "expected"), [(2, [0, 1, 2, 3]), (3, [0, 1, 2, 3, 0, 1]), (9, [0, 1, 2, 3] * 2 + [0])]
)
def test_padding_and_unpadding(data, divisor, expected):
    padded, size = easyr1.pad_dataproto_to_divisor(data, divisor)
    assert rows(padded) == expected and rows(easyr1.unpad_dataproto(padded, size)) == [0, 1, 2, 3]


def test_keys_move_between_batches(data):
    taken = data.pop(["y", "absent"], ["pair"], ["step"])
    assert (list(data.batch.keys()), list(data.non_tensor_batch), data.meta_info) == (["x"], ["name"], {})
    assert data.union(taken) is data and data.batch["y"].shape == (4, 2) and data.meta_info == {"step": 1}
    assert list(data.select(["x"], []).batch.keys()) == ["x"]
    assert data.rename(["x", "y"], ["y", "z"]).batch["y"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda d: DataProto.from_dict({"a": torch.zeros(2), "b": torch.zeros(3)}), AssertionError),
        (lambda d: DataProto.from_dict({"a": torch.zeros(2)}, {"b": [1]}), AssertionError),
        (lambda d: DataProto.from_single_dict({"a": [1]}), ValueError),
        (lambda d: d.union(d[:2]), ValueError),
        (lambda d: d.union(d[[1, 0, 2, 3]]), ValueError),
        (lambda d: d.union(DataProto(meta_info={"step": 2})), AssertionError),
        (lambda d: d.chunk(3), AssertionError),
        (lambda d: d.rename(["x"], ["a", "b"]), ValueError),
    ],
)
def test_mistakes_raise_what_easyr1_raises(data, mistake, kind):
    with pytest.raises(kind):
        mistake(data)


def test_the_iterator_is_seeded(data):
    def order():
        return [
            rows(part) for part in data.make_iterator(2, epochs=2, seed=1, dataloader_kwargs={"shuffle": True})
        ]

    assert order() == order() and sorted(row for part in order() for row in part) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_files_round_trip_and_pickles_are_refused(data, tmp_path):
    data.non_tensor_batch["media"] = np.array([{"bytes": b"\x00", "grid": np.ones((1, 2))}] * 4)
    data.save_to_disk(tmp_path / "batch.pt")
    loaded = DataProto.load_from_disk(tmp_path / "batch.pt")
    assert rows(loaded.union(data)) == [0, 1, 2, 3]  # union raises if any value differs
    (tmp_path / "theirs.pkl").write_bytes(pickle.dumps(data, protocol=2))
    with pytest.raises(ValueError, match="pickles"):
        DataProto.load_from_disk(tmp_path / "theirs.pkl")


@given(st.lists(st.integers(1, 20), min_size=1, max_size=24), st.integers(20, 60))
def test_dynamic_batches_fit_the_budget_and_their_order_can_be_restored(lengths, budget):
    mask = (torch.arange(20) < torch.tensor(lengths)[:, None]).long()
    data = DataProto.from_dict({"attention_mask": mask, "row": torch.arange(len(lengths))}, meta_info={"a": 1})
    batches, indices = easyr1.prepare_dynamic_batch(data, budget)
    assert all(0 < batch.batch["attention_mask"].sum() <= budget and not batch.meta_info for batch in batches)
    restored = easyr1.restore_dynamic_batch(torch.cat([batch.batch["row"] for batch in batches]), indices)
    assert restored.tolist() == list(range(len(lengths)))


def test_partitions_are_balanced():
    lengths = [8, 7, 6, 5, 4, 2]
    for equal_size in (True, False):
        parts = easyr1.get_seqlen_balanced_partitions(lengths, 2, equal_size)
        assert [sum(lengths[row] for row in part) for part in parts] == [16, 16]


def test_the_tracker_nests_its_file_log_and_keeps_it_on_resume(tmp_path):
    for step in (1, 2):
        tracker = easyr1.Tracker(["file"], {"trainer": {"save_checkpoint_path": str(tmp_path)}})
        tracker.log({"actor/lr": 0.5, "reward": 1, "reward/format": torch.tensor(1)}, step)
        tracker.finish()
    log = read_jsonl(tmp_path / "experiment_log.jsonl")
    assert len(log) == 2 and log[1] == {"step": 2, "actor": {"lr": 0.5}, "reward": 1, "reward/format": 1}
