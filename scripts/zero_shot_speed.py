"""Times SigLIP's zero-shot evaluation on an image directory, in clbench and in stock transformers, on one thread.

python scripts/zero_shot_speed.py DIR MODEL
"""

import os
import string
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoProcessor
from transformers.image_utils import load_image

import clbench
from resource_usage import get_cpu_seconds

IMAGE_CHUNK_SIZE = 24


def canonicalize_text(text):
    """Returns `text` as SigLIP's prompts are written: in lower case, without punctuation, and with a space for `_`."""
    return " ".join(text.replace("_", " ").translate(str.maketrans("", "", string.punctuation)).lower().split())


@torch.no_grad()
def evaluate_with_transformers(directory, model_name):
    """Returns each task's count of correct predictions. It embeds each prompt and each image once."""
    model = AutoModel.from_pretrained(model_name).eval()
    processor = AutoProcessor.from_pretrained(model_name)
    counts = []
    for task, template in pd.read_csv(directory / "prompts.csv").itertuples(index=False):
        paths = sorted((directory / task / "test").glob("*/*"))
        classes = sorted({path.parent.name for path in paths})
        prompts = [canonicalize_text(template.format(class_name)) for class_name in classes]
        tokens = processor(text=prompts, padding="max_length", max_length=64, return_tensors="pt").input_ids
        text_embeddings = F.normalize(model.text_model(input_ids=tokens).pooler_output, dim=-1)
        correct_count = 0
        for start in range(0, len(paths), IMAGE_CHUNK_SIZE):
            chunk = paths[start : start + IMAGE_CHUNK_SIZE]
            pixels = processor(images=[load_image(str(path)) for path in chunk], return_tensors="pt").pixel_values
            predictions = (model.vision_model(pixel_values=pixels).pooler_output @ text_embeddings.T).argmax(-1)
            correct_count += sum(classes[i] == path.parent.name for i, path in zip(predictions, chunk, strict=True))
        counts.append(correct_count)
    return counts


def evaluate_with_clbench(directory, model_name):
    with TemporaryDirectory() as output_directory:
        settings = {"epochs": 0, "device": "cpu"}
        clbench.run(benchmark=directory, backbone=model_name, method="lora", set=settings, out=output_directory)
        cells = pd.read_csv(Path(output_directory, "accuracy.csv")).query("after_task == 0")
    return (cells.accuracy * cells.n / 100).round().astype(int).tolist()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with TemporaryDirectory() as cache:
        os.environ["CLBENCH_CACHE"] = cache
        for title in ("transformers", "clbench", "clbench, cached"):
            evaluate = evaluate_with_transformers if title == "transformers" else evaluate_with_clbench
            start = get_cpu_seconds()
            counts = evaluate(Path(sys.argv[1]), sys.argv[2])
            print(f"{title}: {get_cpu_seconds() - start:.1f} CPU seconds, correct predictions {counts}", flush=True)
