"""Real vocabularies and chat templates, from the packages in tests/requirements-assets.txt."""

import base64
import functools
import importlib.util
from pathlib import Path
from unittest import mock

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


HARMONY_TAGS = ["<|return|>", "<|constrain|>", "<|channel|>", "<|start|>", "<|end|>", "<|message|>", "<|call|>"]


def harmony_style_tokenizer():
    """gpt-oss's split pattern and tags. Its vocabulary is in no package of its maker's, so Llama 3's stands in."""
    from tiktoken_ext import openai_public

    with mock.patch.object(openai_public, "load_tiktoken_bpe"):  # which would download the vocabulary
        pattern = openai_public.o200k_harmony()["pat_str"]
    tokenizer = from_tiktoken(asset("llama_models", "llama3/tokenizer.model"), pattern, ignore_merges=True)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_special_tokens(HARMONY_TAGS)
    return tokenizer


@functools.cache
def _mistral_pieces():
    """The vocabulary, the merges and the control tokens of Mistral's SentencePiece model, version 3."""
    from transformers.tokenization_utils_base import generate_merges
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto

    path = asset("mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3")
    pieces = ModelProto.FromString(path.read_bytes()).pieces
    vocabulary = {piece.piece: i for i, piece in enumerate(pieces)}
    merges = generate_merges(vocabulary, {piece.piece: piece.score for piece in pieces})
    return vocabulary, merges, [piece.piece for piece in pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]


def mistral_tokenizer():
    """Mistral-7B-v0.3's, as transformers builds it."""
    from transformers import LlamaTokenizer

    vocabulary, merges, controls = _mistral_pieces()
    tokenizer = LlamaTokenizer(vocabulary, merges, add_bos_token=True).backend_tokenizer
    tokenizer.add_special_tokens(controls)
    return tokenizer


def phi3_style_tokenizer():
    """Phi-3's steps and turn tokens. Its vocabulary is in no package of its maker's, so Mistral's stands in."""
    tokenizer = mistral_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    turns = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens(["<|endoftext|>", *(AddedToken(text, rstrip=True, special=True) for text in turns)])
    return tokenizer


GEMMA4_TAGS = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>", '<|"|>']
GEMMA4_TAGS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]


def gemma_style_tokenizer():
    """Gemma's steps, as transformers builds them, and its kinds of added token. Mistral's vocabulary stands in."""
    from transformers import GemmaTokenizer

    vocabulary, merges, _ = _mistral_pieces()
    tokenizer = GemmaTokenizer(vocabulary, merges, add_bos_token=True).backend_tokenizer
    tokenizer.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    runs = [unit * count for unit in "\n\t▁" for count in range(1, 32) if unit * count != "▁"]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in [*runs, "<table>", "</table>"]])
    return tokenizer


def tekken_tokenizer():
    """Mistral-Nemo's, as transformers converts it."""
    path = asset("mistral_common", "data/tekken_240718.json")
    from transformers.integrations.mistral.tokenizer import MistralConverter

    return MistralConverter(str(path)).converted()


def mistral_template(version, spm=False):
    """The chat template that Mistral's generator writes for a version of its tokenizer, such as "v3"."""
    asset("mistral_common", "")
    from mistral_common.integrations.chat_templates.template_generator import TemplateConfig, build_chat_template
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    return build_chat_template(TemplateConfig(TokenizerVersion(version), spm=spm))
