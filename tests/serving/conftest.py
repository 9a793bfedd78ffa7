import pytest

from tests.support.exports import export, load


@pytest.fixture(scope="session")
def exported(tiny, tmp_path_factory):
    """A merged LoRA adapter, with a template and a pixel limit of its own."""
    import torch
    from peft import LoraConfig, get_peft_model

    folder, config = (
        tmp_path_factory.mktemp("serving"),
        LoraConfig(target_modules=["v_proj"], init_lora_weights=False),
    )
    model = load(tiny("qwen2_5_vl"))
    torch.manual_seed(0)
    get_peft_model(model, config).save_pretrained(folder / "lora")
    export(
        folder / "lora", folder / "my model", question_template="Find {Question}.", min_pixels=784, max_pixels=6272
    )
    return folder / "my model"
