"""One VLM-R1 row, written again in the other three forms."""

import base64


def as_easyr1(row, folder):
    question, answer = (turn["value"] for turn in row["conversations"])
    return {"problem": question, "answer": answer, "images": [row["image"]] if "image" in row else []}


def _chat(row, url):
    images = [{"type": "image_url", "image_url": {"url": url(row["image"])}}] if "image" in row else []
    text = {"type": "text", "text": row["conversations"][0]["value"].replace("<image>", "")}
    return [{"role": "user", "content": [*images, text]}]


def as_xtuner(row, folder):
    truth = {"style": "rule", "ground_truth": row["conversations"][1]["value"]}
    return {"prompt": _chat(row, str), "data_source": "mine", "reward_model": truth}


def as_skyrl(row, folder):
    def data_url(name):
        return f"data:image/jpeg;base64,{base64.b64encode((folder / name).read_bytes()).decode()}"

    truth = {"method": "rule", "ground_truth": row["conversations"][1]["value"]}
    return {"prompt": _chat(row, data_url), "env_class": "mine", "reward_spec": truth}


FORMS = {"vlm-r1": lambda row, folder: row, "easyr1": as_easyr1, "xtuner": as_xtuner, "skyrl": as_skyrl}
