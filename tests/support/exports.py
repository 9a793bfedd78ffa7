"""Exporting through the command, and what a model makes of one fixed prompt."""

import hashlib

import torch
import transformers as hf
from PIL import Image

from tests.support.running import command, succeed


def export(source, output, **values):
    return succeed("checkpoint", "export", source, output_dir=output, **values)


def refused(source, parent, **values):
    """The errors of an export that must fail, leave nothing behind and change nothing."""
    before = contents(source)
    result = command("checkpoint", "export", source, output_dir=parent / "new/out", **values)
    assert result.status == 2, result.stderr
    assert not (parent / "new").exists() and contents(source) == before
    return result


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def load(folder, dtype=torch.float32):
    model, loading = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.eval()


def prompt(folder):
    processor = hf.AutoProcessor.from_pretrained(folder)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    image = Image.radial_gradient("L").resize((64, 48)).convert("RGB")
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=[text], images=[[image]], return_tensors="pt")


@torch.no_grad()
def logits(folder, model=None):
    """With the folder's own processor, and its own weights unless a model is given."""
    (model := model or load(folder)).eval()
    return model(**prompt(folder)).logits


def assert_close(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
