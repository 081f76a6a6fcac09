"""Dense logits against transformers in float32, within what its own bf16 run differs by."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.support import random_models
from tests.support.parity_probe import Job, Probe, Step
from tests.support.random_models import LLAMA3_ROPE, RECIPES, YARN_ROPE, relative_errors, repetitive_tokens

TEXT = (
    "The lighthouse keeper wrote down every ship that passed: its name, its flag and the hour. On 14 March he noted "
    "the Marigold, out of Bergen, at 05:40.\n\ndef total(rows):\n    return sum(row['tons'] for row in rows)\n\n"
    "灯塔的光每十秒转一圈。 Later, when the inspector asked which ship had passed on 14 March, he opened the book and "
    "read: the Marigold, out of Bergen, at 05:40."
)


def assert_matches_transformers(probe, model_dir, tokens, prompt_lengths, decoded):
    """Each prompt is a start of `tokens`, and is continued with the `decoded` tokens that follow it."""
    jobs = [Job(tokens[:length], tokens[length : length + decoded]) for length in prompt_lengths]
    runs = probe.generate(model_dir, jobs)
    for length, run in zip(prompt_lengths, runs, strict=True):
        assert run.steps == [Step("dense" if i else "prefill", length + i, length + i) for i in range(decoded)]

    def reference(dtype):
        model = random_models.load(model_dir, dtype=dtype)
        rows = torch.tensor([length - 1 + i for length in prompt_lengths for i in range(decoded)])
        with torch.inference_mode():
            return model(torch.tensor([tokens]), use_cache=False, logits_to_keep=rows).logits[0].float().numpy()

    exact = reference(torch.float32)
    ours = relative_errors(np.concatenate([run.logits for run in runs]), exact)
    theirs = relative_errors(reference(torch.bfloat16), exact)
    print(
        f"mean error {ours.mean():.4f} against {theirs.mean():.4f}; worst {ours.max():.4f} against {theirs.max():.4f}"
    )
    assert theirs.mean() < 0.1, "rounding this large would hide a fault"
    # Two equally good ways of rounding differ by chance, a little in the mean and more in the worst step.
    assert ours.mean() <= 1.1 * theirs.mean()
    assert ours.max() <= 1.5 * theirs.max()


@pytest.mark.parametrize("name", RECIPES)
def test_random_checkpoint(probe, checkpoint, name):
    folder = checkpoint(name)
    assert (folder / "model.safetensors.index.json").exists() == RECIPES[name].sharded
    assert_matches_transformers(probe, folder, repetitive_tokens(600, seed=1), [1, 15, 54, 97, 256, 580], decoded=20)


def test_smollm2(probe, smollm2_dir):
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2_dir).encode(TEXT)
    assert_matches_transformers(probe, smollm2_dir, tokens, [5, 54, len(tokens) - 20], decoded=20)


@pytest.mark.full
def test_smollm2_with_a_long_prompt(probe, smollm2_dir):
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2_dir).encode(TEXT * 20)
    assert_matches_transformers(probe, smollm2_dir, tokens, [len(tokens) - 40], decoded=40)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_yarn_sharded", "llama3_fp32"])
def test_older_config_spelling_gives_the_same_logits(probe, checkpoint, tmp_path, name):
    older = shutil.copytree(checkpoint(name), tmp_path / "older spelling")
    config = json.loads((older / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    (older / "config.json").write_text(json.dumps(config))

    jobs = [Job(repetitive_tokens(150, seed=2), [7])]
    np.testing.assert_array_equal(
        probe.generate(older, jobs)[0].logits, probe.generate(checkpoint(name), jobs)[0].logits
    )


@pytest.mark.parametrize("name", ["mistral3", "devstral2"])
def test_a_multimodal_checkpoint_may_have_either_naming_and_any_tying_flag(probe, checkpoint, tmp_path, name):
    other = shutil.copytree(checkpoint(name), tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"] = True, False
    (other / "config.json").write_text(json.dumps(config))
    tensors = load_file(checkpoint(name) / "model.safetensors")
    assert "language_model.model.norm.weight" in tensors
    assert any(key.startswith("vision_tower.") for key in tensors)
    renamed = {"model." + key.replace("language_model.model.", "language_model."): t for key, t in tensors.items()}
    if not RECIPES[name].tied:
        renamed["lm_head.weight"] = renamed.pop("model.language_model.lm_head.weight")
    save_file(renamed, other / "model.safetensors")

    jobs = [Job(repetitive_tokens(150, seed=2), [7])]
    np.testing.assert_array_equal(
        probe.generate(other, jobs)[0].logits, probe.generate(checkpoint(name), jobs)[0].logits
    )


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 1e6},
        {"rope_type": "default", "rope_theta": 1e4},
        LLAMA3_ROPE | {"original_max_position_embeddings": 8192},
        LLAMA3_ROPE | {"original_max_position_embeddings": 8192, "factor": 32.0},
        YARN_ROPE | {"original_max_position_embeddings": 32768},
        YARN_ROPE | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
        YARN_ROPE | {"attention_factor": 1.5},
        YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.5},
        YARN_ROPE | {"factor": None},
    ],
)
def test_rotary_frequencies(test_bin_dir, tmp_path, rope, head_dim):
    config = transformers.LlamaConfig(head_dim=head_dim, max_position_embeddings=131072, rope_parameters=dict(rope))
    config.save_pretrained(tmp_path)
    expected = LlamaRotaryEmbedding(config)
    frequencies, amplitude = Probe(test_bin_dir / "parity_probe", "cpu").rotary(tmp_path)
    # PyTorch's vectorised power function is not always correctly rounded.
    np.testing.assert_array_max_ulp(frequencies, expected.inv_freq.numpy(), maxulp=4)
    assert amplitude == pytest.approx(expected.attention_scaling, rel=1e-7)
