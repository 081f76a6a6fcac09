"""Real vocabularies and chat templates, from the packages in tests/requirements-assets.txt."""

import base64
import importlib.util
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors


def asset(package, relative_path):
    """A file or folder of an installed package, which is not imported."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"{package} is missing: pip install --no-deps -r tests/requirements-assets.txt")
    return Path(spec.submodule_search_locations[0]) / relative_path


def split_pattern(digits):
    """Qwen and Llama 3 split alike, but for how many digits a piece may hold."""
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def from_tiktoken(path, pattern, ignore_merges):
    """A byte-level tokenizer whose merges are every way to cut a token into two others, in the order of its rank."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    spelling = {byte: 256 + i for i, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    lines = (line.split() for line in path.read_text().splitlines())
    ranks = {base64.b64decode(token).decode("latin-1").translate(spelling): int(rank) for token, rank in lines}
    merges = sorted(
        (rank, ranks[token[:cut]], token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    )
    tokenizer = Tokenizer(models.BPE(ranks, [merge[2:] for merge in merges], ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def qwen_tokenizer():
    tokenizer = from_tiktoken(asset("dashscope", "resources/qwen.tiktoken"), split_pattern(""), ignore_merges=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return tokenizer


def llama3_tokenizer():
    path = asset("llama_models", "llama3/tokenizer.model")
    tokenizer = from_tiktoken(path, split_pattern("{1,3}"), ignore_merges=True)
    bos = "<|begin_of_text|>"
    tokenizer.add_special_tokens([bos, "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    add_bos = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), add_bos])
    return tokenizer
