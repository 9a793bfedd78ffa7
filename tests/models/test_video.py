import pytest
import torch
from vlm_grpo.data.example import Media
from vlm_grpo.data.videos import load_video
from vlm_grpo.models.encoding import PROBE

from tests.pretend_cuda.running import in_child_process
from tests.support.rows import read_jsonl, video_rows, write_jsonl
from tests.support.running import Parts, assert_same_gradients, command, succeed
from tests.support.tiny_models import QWEN_VL


@pytest.fixture
def videos(tmp_path):
    return video_rows(tmp_path)


@pytest.mark.parametrize("family", QWEN_VL)
@pytest.mark.slow
def test_video_on_the_fast_path_equals_the_plain_one(tiny, videos, run, family):
    fast, plain = (Parts(tiny(family), videos, share_prompt=share, beta=0) for share in (True, False))
    assert fast.prompts[0].inputs["video_grid_thw"][0, 0] == 4  # 4 s at 2 frames per second, in pairs
    losses, gradients = fast.gradients(fast.sample())
    assert losses["sampler_gap"] < 1e-5
    assert_same_gradients(gradients, plain.gradients(plain.sample())[1])
    succeed("train", **run | {"model_name_or_path": tiny(family), "data_file_paths": videos}, video_fps=1)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_what_follows_a_long_video_starts_after_its_last_position(tiny, tmp_path, family):
    """transformers 5.25 gets this wrong, so the test matters most in vLLM's environment."""
    parts = Parts(tiny(family), video_rows(tmp_path, frames=120), beta=0)
    for prompt in parts.prompts:
        positions, kinds = parts.policy.segment(prompt).prompt_positions, prompt.inputs["mm_token_type_ids"][0]
        assert positions[0, kinds == 2].max() > positions[1:, kinds == 2].max()  # time is the longest axis
        for start in (kinds[1:] != kinds[:-1]).nonzero()[:, 0] + 1:
            assert positions[:, start].tolist() == [int(positions[:, :start].max()) + 1] * 3


def test_smolvlm2_reads_a_video_as_its_own_forward_pass_does(tiny, videos, tmp_path):
    alone, several = read_jsonl(videos)
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [alone, {"prompt": "<image>?", "images": ["a.png"], "answer": "x"}]
    )
    values = {"beta": 0, "per_device_train_batch_size": 8}
    fast, plain = (Parts(tiny("smolvlm"), rows, share_prompt=share, **values) for share in (True, False))
    assert fast.prompts[0].inputs["pixel_values"].shape[:2] == torch.Size([1, 8])
    assert "eight frames from a 0:00:04" in fast.encoder.tokenizer.decode(fast.prompts[0].token_ids)
    losses, gradients = fast.gradients(fast.sample())
    assert losses["sampler_gap"] < 1e-5
    assert_same_gradients(gradients, plain.gradients(plain.sample())[1])

    values = {"data_file_paths": write_jsonl(rows, [alone, several]), "prompts_per_step": 1}
    result = command("check", model_name_or_path=tiny("smolvlm"), **values)
    assert (result.error["code"], result.error["line"]) == ("media-unsupported", 2)


def test_a_video_decodes_in_a_fork_of_a_process_that_has_decoded_one(videos, tmp_path):
    def frames():
        return load_video(Media(str(tmp_path / "long.mp4"), "video"), PROBE, 2, 8, 32 * 24).frames.tolist()

    assert frames() == in_child_process(frames)


def test_broken_videos_and_models_without_video_support_are_reported(run, videos, tiny, tmp_path):
    run |= {"data_file_paths": videos, "prompts_per_step": 1}
    assert command("check", **run | {"model_name_or_path": tiny("idefics3")}).codes() == ["media-unsupported"] * 2
    (tmp_path / "short.mp4").write_bytes(b"cut")
    assert (error := command("check", **run).error)["code"] == "video-broken" and error["line"] == 2
