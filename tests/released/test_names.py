from tests.released.names import RELEASED, present_names


def test_every_released_name_is_still_there():
    released = set(RELEASED.read_text().splitlines())
    assert {"command train", "setting beta", "python vlm_grpo.api.train(rows)"} <= released
    assert sorted(released - present_names()) == []
