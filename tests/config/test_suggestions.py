import pytest

from tests.support.running import command


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("--learnig_rate", "--learning_rate"),
        ("--num_generation", "--num_generations"),
        ("--temp", "--temperature"),
        ("--topk", "--top_k"),
        ("--Max_Steps", "--max_steps"),
        ("--max_completion_len", "--max_completion_length"),
        ("--num_epochs", "--num_train_epochs"),
        ("--warmup_rate", "--warmup_ratio"),
        ("--use_lora", "--use_peft"),
        ("--image_rot", "--image_root"),
        ("--use_bdlora", None),
        ("--lr", "--learning_rate"),
        ("--max_new_tokens", "--max_completion_length"),
        ("worker.actor.lr", "worker.actor.optim.lr"),
        ("worker.rolout.n", "worker.rollout.n"),
        ("trainer.total_episode", "trainer.total_episodes"),
        *((name, None) for name in ("--quantization_config", "--min_steps", "--top_a", "--max_length")),
        *(
            (name, None)
            for name in ("--image_aspect_ratio", "--critic_model", "--use_sparse_loss", "--hub_secret")
        ),
        *((name, None) for name in ("worker.reward.reward_model", "algorithm.vf_coef", "data.system_prompt")),
    ],
)
def test_a_name_is_suggested_only_when_it_is_likely_meant(written, meant):
    error = command("config", f"{written}=1").error
    assert error["code"] == "setting-unknown"
    assert error["fix"].startswith(f"Did you mean {meant}?") if meant else "Did you mean" not in error["fix"]


def test_peft_config_leads_to_the_lora_settings():
    assert "--use_peft" in command("config", peft_config="lora.json").error["message"]
