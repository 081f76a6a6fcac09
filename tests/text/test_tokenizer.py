"""Token ids and decoded text against the `tokenizers` library."""

import random
import sys
import time
import unicodedata
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support import text_assets

HARD_CASES = [
    "",
    " ",
    "Hello, world! It's 12345.678, and I'LL SAY 'TIS so; ſ'ſ.",
    "e\u0301 \u00e9 A\u030a \u212b \u1100\u1161\u11a8 \u0344 \u0f73 q\u0323\u0307\u0323",
    "👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️",
    "one\r\ntwo\r\n\r\n  three \t\n \n",
    "nul\0in\0\0side \x04\x7f\x1c\x85",
    "中文，日本語のテキスト。한국어 ٣٤٥ ½ Ⅷ ²",
    "a\u180eb \u180e\u180e \u00a0\u00a0x\u2028\u3000\ufeff\u200b y",
    "<|im_start|>user\nhi<|im_end|><|im_end|> <|im_ <|endoftext|>\n<think>\n</think><tool_call>",
    "<|begin_of_text|><|start_header_id|>a<|end_header_id|> <|eot_id|>",
    "<s>a</s> b <s> c▁d ▁",
    "<s>[INST] a[/INST]b</s>[TOOL_CALLS] [{}] [INST]  <0x41><unk>",
    "<bos><start_of_turn>user\n\n\n  a<table> ▁▁ \t\t<end_of_turn>\n",
    "<|user|>\n a<|end|>\n<|assistant|>\n",
    "<|start|>assistant<|channel|>final<|message|>camelCaseHTTPServer'S ǅa a/b;\n//c<|end|>",
    "  <left>  <right>  x<right><left> \n <both> \t y caf\u00e9s cafe\u0301s <leftmost>",
    "def f(x):\n\treturn x  # comment\n\n\n    pass   ",
    " Việt Nam, nhiều việc. .:.:.:.: ",
]
FRAGMENTS = [*" \n\r\t'sdtm019.,!aeAZ<|>", "  ", "'re", "'LL", " the", "\u0301", "\u0323", "中", "<|im_end|>", "<both>"]
SOURCE_TEXT = Path(random.__file__).read_text()


def sentence_piece(metaspace):
    """A small tokenizer in the form of Llama 2's, in either of its two spellings."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator([SOURCE_TEXT], trainer)
    tokenizer = Tokenizer(tokenizer.model)  # the byte tokens stay in the vocabulary, but are not added tokens
    tokenizer.add_special_tokens(reserved[:3])
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def with_rare_options(tokenizer):
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split("!", "removed"),
            pre_tokenizers.Split(Regex(r"[^,]+"), "removed", invert=True),
            pre_tokenizers.Digits(individual_digits=False),
            pre_tokenizers.ByteLevel(add_prefix_space=True),
        ]
    )
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<leftmost>", normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
            AddedToken("fe\u0301s", normalized=True),
        ]
    )
    return tokenizer


BUILT = {
    "qwen": text_assets.qwen_tokenizer,
    "llama3": text_assets.llama3_tokenizer,
    "mistral": text_assets.mistral_tokenizer,
    "gemma_style": text_assets.gemma_style_tokenizer,
    "harmony_style": text_assets.harmony_style_tokenizer,
    "phi3_style": text_assets.phi3_style_tokenizer,
}
TEKKEN = pytest.param("tekken", marks=pytest.mark.full)  # takes seconds to convert


@pytest.fixture(scope="module", params=["smollm2", *BUILT, TEKKEN, "llama2", "llama2_metaspace", "rare_options"])
def reference(request, probe, tmp_path_factory):
    """Python's tokenizer, with the same file loaded in the probe."""
    if request.param in ("smollm2", "rare_options"):
        folder = request.getfixturevalue("smollm2_dir")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if request.param == "rare_options":
            tokenizer = with_rare_options(tokenizer)
    elif request.param.startswith("llama2"):
        tokenizer = sentence_piece(metaspace=request.param.endswith("metaspace"))
    else:
        tokenizer = text_assets.tekken_tokenizer() if request.param == "tekken" else BUILT[request.param]()
    # SmolLM2's own file spells merges as "a b"; a saved one as ["a", "b"].
    if request.param != "smollm2":
        folder = tmp_path_factory.mktemp(request.param)
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    probe.load_tokenizer(folder=folder)
    return tokenizer


@pytest.fixture(scope="module")
def characters():
    """Unicode 14, which PCRE2 10.40 knows: a letter added later is not a letter to it. Private use is left out."""
    known = unicodedata if unicodedata.unidata_version == "14.0.0" else unicodedata.ucd_3_2_0
    return [c for c in map(chr, range(sys.maxunicode + 1)) if known.category(c) not in ("Cn", "Cs", "Co")]


def assert_same_ids(probe, reference, text, special=False):
    expected = reference.encode(text, add_special_tokens=special).ids
    assert probe.encode(text=text, special=special) == expected, ascii(text[:200])
    return expected


@pytest.mark.parametrize("special", [False, True])
def test_hard_cases(probe, reference, special):
    for text in [*HARD_CASES, SOURCE_TEXT]:
        ids = assert_same_ids(probe, reference, text, special)
        # Python decodes an added token's é as if it spelled one byte.
        if "caf" not in text:
            assert probe.decode(ids=ids, special=special) == reference.decode(ids, skip_special_tokens=not special)


def test_random_unicode(probe, reference, characters):
    rng = random.Random(1)
    marks = [c for c in characters if unicodedata.combining(c)]
    composed = [c for c in characters if unicodedata.decomposition(c)]
    spaces = [c for c in characters if c.isspace() or unicodedata.category(c) in ("Cc", "Cf")]
    pools = [FRAGMENTS] * 4 + [characters, marks, composed, spaces, [unicodedata.normalize("NFD", c) for c in composed]]
    for _ in range(1500):
        assert_same_ids(probe, reference, "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, 30))))


@pytest.mark.full
def test_every_character(probe, reference, characters):
    for start in range(0, len(characters), 500):
        text = "".join(f"a{c}'s {c}1\u0301{c}\u0323\n" for c in characters[start : start + 500])
        assert_same_ids(probe, reference, text)


@pytest.mark.parametrize("size", [20_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_long_runs(probe, reference, size):
    for unit in ["a", "\n", " ", "7", " \n", "!", "中", "中文字", "ab", "\u0301\u0316"]:
        assert_same_ids(probe, reference, unit * (size // len(unit.encode())) + "x")


@pytest.mark.full
def test_long_document(probe, reference):
    """Also a benchmark: run with -s to see one thread's rates. They are not asserted."""
    text = "".join(path.read_text() for path in sorted(Path(random.__file__).parent.glob("[a-d]*.py")))[:1_000_000]
    start = time.process_time()
    expected = reference.encode_batch_fast([text], add_special_tokens=False)[0].ids
    theirs = time.process_time() - start
    assert probe.encode(text=text) == expected
    ours = probe.seconds_to_encode(text=text)
    print(f"\n{len(text)} characters, {len(expected)} tokens: {ours:.3f} s of CPU, and {theirs:.3f} s in `tokenizers`")


def test_random_ids_decode_alike(probe, reference):
    rng = random.Random(2)
    size = reference.get_vocab_size(with_added_tokens=False)
    for _ in range(1000):
        # The first ids are single bytes, and the last are padding.
        ids = [rng.choice([rng.randrange(300), rng.randrange(size), size + 100]) for _ in range(rng.randint(0, 12))]
        expected = reference.decode(ids, skip_special_tokens=False)
        # Python replaces a whole run of byte tokens if one is bad, which a stream cannot know in time.
        is_spoilt = reference.model.byte_fallback and "\ufffd" in expected
        decoded = probe.decode(ids=ids, special=True)
        assert "\ufffd" in decoded if is_spoilt else decoded == expected, ids


def test_boundary_tokens(probe, reference):
    boundaries = set(probe.boundary_tokens())
    for text, expected in [("a.", True), ("a;", True), ("a\n", True), ('a."', True), ("a:", False), ("a b", False)]:
        ids = [i for i in probe.encode(text=text) if probe.decode(ids=[i]).strip(' "')]
        assert (ids[-1] in boundaries) == expected, text
    assert len(boundaries) < reference.get_vocab_size() / 4
