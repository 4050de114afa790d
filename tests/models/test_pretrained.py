"""Published models against transformers. They download about 1 GB: run `make test-models`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tinyflux as fx

pytestmark = pytest.mark.skipif(
    not os.environ.get("TINYFLUX_TEST_HUB"), reason="needs Hugging Face: run make test-models"
)

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype(np.float32)


def assert_matches(name, actual, expected):
    difference = np.abs(actual.numpy() - expected.numpy()).max()
    print(f"\n{name}: largest difference {difference:.1e}")
    assert actual.shape == expected.shape and difference < 1e-3


def test_resnet(transformers):
    """timm cannot be imported without torchvision, so transformers' ResNet runs its weights."""
    name = "timm/resnet18.a1_in1k"
    path = pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    theirs = transformers.ResNetForImageClassification(config).eval()
    weights = safetensors.torch.load_file(path)
    theirs.load_state_dict({_from_timm(key): x for key, x in weights.items()})
    assert_matches(name, fx.models.from_pretrained(name)(IMAGES), theirs(torch.tensor(IMAGES))[0])


def _from_timm(key):
    parts = {"conv": "convolution", "bn": "normalization"}
    key = re.sub(r"^(conv|bn)1", lambda m: f"resnet.embedder.embedder.{parts[m[1]]}", key)
    key = re.sub(r"^layer(\d)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers", key)
    key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{parts[m[1]]}", key)
    key = re.sub(r"downsample.(\d)", lambda m: f"shortcut.{[*parts.values()][int(m[1])]}", key)
    return re.sub("^fc", "classifier.1", key)


def test_vit(transformers):
    name = "google/vit-base-patch16-224"
    ours = fx.models.from_pretrained(name)
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name)
    assert_matches(name, ours(IMAGES), theirs(torch.tensor(IMAGES))[0])
    assert ours.labels[281] == "tabby, tabby cat"


def test_sentence_encoder(transformers):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A short one.", "A somewhat longer sentence, so that the first is padded."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    actual = fx.models.from_pretrained(name)(batch.input_ids.numpy(), batch.attention_mask.numpy())
    assert_matches(name, actual, transformers.AutoModel.from_pretrained(name)(**batch)[0])


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_model(transformers, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The history of the printing press begins", return_tensors="pt").input_ids
    ours = fx.models.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = theirs.generate(ids, max_new_tokens=30, do_sample=False)
    assert expected.shape[1] == ids.shape[1] + 30
    assert ours.generate(ids.numpy(), 30).tolist() == expected.tolist()
    assert_matches(name, ours(expected.numpy()), theirs(expected)[0])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("generate_text", r"^The history of the printing press begins( \S+){5}"),
        ("classify_image", r"^ *\S+%  bow tie"),
        ("fine_tune", r"epoch 2: (8[5-9]|9\d)\.\d%"),
    ],
)
def test_example(name, expected, tmp_path):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    print(output)
    assert re.search(expected, output)
