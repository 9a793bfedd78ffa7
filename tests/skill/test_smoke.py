from vlm_grpo import easyr1

from tests.support.running import command


def test_the_smoke_check_passes_and_notices_a_broken_part(monkeypatch):
    monkeypatch.setattr(easyr1, "restore_dynamic_batch", lambda rows, indices: rows.flip(0) * 0)
    result = command("skill", "smoke")
    assert list(result.json["checks"].values()) == [False, True, True, True]
    assert (result.status, result.error["code"]) == (1, "smoke-failed")
