"""Templates that need a message's content as a string, as a list, or in a different form for each role."""

import pytest
from vlm_grpo.core.findings import InputError
from vlm_grpo.data.example import Example, Media, Message
from vlm_grpo.models.encoding import PROBE
from vlm_grpo.training.model_setup import open_model

from tests.support.running import command, settings_of

PARTS = "{% for p in m.content %}{{ '<|image_pad|>' if p.type == 'image' else p.text }}{% endfor %}"
PRINTED = "{{ m.content }}"
JOINED = "{{ '' + m.content }}"


def template(user=PARTS, system=PARTS, assistant=PARTS):
    roles = {"user": user, "system": system, "assistant": assistant}
    turns = "".join(f"{{% if m.role == '{role}' %}}{body}{{% endif %}}" for role, body in roles.items())
    return f"{{% for m in messages %}}({{{{ m.role }}}}){turns}<|im_end|>{{% endfor %}}(assistant)"


@pytest.fixture
def encoder_with(tiny, tmp_path):
    def make(text):
        (tmp_path / "chat.jinja").write_text(text)
        return open_model(settings_of(model_name_or_path=tiny("qwen2_vl"), chat_template=tmp_path / "chat.jinja"))[
            1
        ]

    return make


def conversation(*messages):
    return Example(tuple(Message(role, tuple(parts)) for role, *parts in messages), "", "", PROBE)


@pytest.mark.parametrize("others", [PARTS, PRINTED, JOINED])
def test_each_role_gets_the_form_that_its_template_renders(encoder_with, others):
    encoder = encoder_with(template(system=others, assistant=others))
    example = conversation(("system", "Be brief."), ("user", Media(b""), "A?"), ("assistant", "B"), ("user", "C?"))
    turns = ["(system)Be brief.", "(user)<|image_pad|>A?", "(assistant)B", "(user)C?", "(assistant)"]
    assert encoder.render(example) == "<|im_end|>".join(turns)
    observation = encoder.encode_observation(example, [Message("user", ("Next",))])
    assert encoder.tokenizer.decode(observation.token_ids) == "<|im_end|>(user)Next<|im_end|>(assistant)"


@pytest.mark.parametrize(
    ("system", "parts", "problem"),
    [
        ("", ["Be brief."], "leaves out system messages"),
        (PRINTED, [Media(b""), "Be brief."], "leaves out the images and videos of system messages"),
        (f"{{% if loop.first %}}{PARTS}{{% else %}}{PRINTED}{{% endif %}}", ["Be brief."], "as a Python list"),
    ],
)
def test_a_message_that_the_template_would_lose_or_garble_is_refused(encoder_with, system, parts, problem):
    with pytest.raises(InputError, match=problem):
        encoder_with(template(system=system)).render(
            conversation(("user", "A?"), ("system", *parts), ("user", "B?"))
        )


def test_a_users_own_python_list_stays_in_the_prompt(encoder_with):
    question = "What is [{'type': 'text', 'text': 'a'}]?"
    assert question in encoder_with(template()).render(conversation(("user", question)))


def test_the_contract_names_a_template_that_drops_system_prompts_or_observations(tiny, tmp_path):
    (tmp_path / "chat.jinja").write_text(template(system="", assistant=""))
    result = command("contract", model_name_or_path=tiny("llama"), chat_template=tmp_path / "chat.jinja")
    assert result.status == 2  # a text model gets strings, but this template loops over the content

    (tmp_path / "chat.jinja").write_text(template(user=PRINTED, system="", assistant=""))
    result = command("contract", model_name_or_path=tiny("llama"), chat_template=tmp_path / "chat.jinja")
    broken = [clause["name"] for clause in result.json["clauses"] if not clause["holds"]]
    assert result.status == 1 and broken == ["system prompts show", "observations show"]
