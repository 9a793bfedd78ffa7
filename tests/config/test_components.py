import pytest
import yaml
from pydantic import ValidationError
from vlm_grpo.config.components import Config, LearnerConfig, SamplerConfig
from vlm_grpo.config.recipes import RECIPES
from vlm_grpo.config.schema import Settings

from tests.support.running import settings_of, succeed


@pytest.mark.parametrize("kind", Config.__subclasses__())
def test_every_config_is_built_from_the_default_settings(kind):
    assert isinstance(kind.of(Settings()), kind)


def test_optional_settings_are_resolved_in_a_config():
    settings = Settings(epsilon=0.3, num_generations=4, use_vllm=True)
    learner, sampler = LearnerConfig.of(settings), SamplerConfig.of(settings)
    assert (learner.loss.epsilon_high, learner.micro_batch_size) == (0.3, 4)
    assert (sampler.sampler, sampler.sampler_is_required) == ("vllm", False)


def test_a_copy_with_other_values_is_validated_and_leaves_the_original_alone():
    settings = Settings()
    assert settings.with_values(seed="7").seed == 7 != settings.seed
    for wrong in ({"temperature": -1}, {"rollout": "other"}, {"temprature": 1}):
        with pytest.raises(ValidationError):
            settings.with_values(**wrong)


@pytest.mark.parametrize(
    "values",
    [
        *({"recipe": name} for name in RECIPES),
        {"algorithm": "dapo", "online_filtering": False},  # the default, which the preset would replace
        {"env": "maze", "reward_funcs": ["accuracy", "format"]},
    ],
    ids=str,
)
def test_the_changed_settings_alone_resolve_to_the_same_run(values, tmp_path):
    everything, changed = (
        succeed("config", *more, **values).json["settings"] for more in ([], ["--changed_only"])
    )
    assert 0 < len(changed) < len(everything) / 3
    (tmp_path / "short.yaml").write_text(yaml.safe_dump(changed))
    assert settings_of(config=tmp_path / "short.yaml").model_dump() == everything
