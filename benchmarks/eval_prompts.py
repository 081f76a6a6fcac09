"""Prints prompts of real text for `sfi eval --prompts`, whose own tasks are made from a small grammar.

The text is Python's language reference and standard library, so it changes a little with Python's version. The
reference has only about 23,000 tokens of prose, so long cases overlap.

    python -m benchmarks.eval_prompts MODEL_FOLDER/tokenizer.json > reference.jsonl
"""

import argparse
import importlib
import inspect
import itertools
import json
import random
from collections import Counter
from collections.abc import Iterator
from pydoc_data.topics import topics

from tokenizers import Tokenizer

MODULES = ["argparse", "configparser", "difflib", "doctest", "imaplib", "mailbox", "pickle", "smtplib", "tarfile"]
SHORTEST_PARAGRAPH = 150  # characters
FRAME_TOKENS = 160  # left for the chat template, the request and the reply's opening
OPENING_TOKENS = 40  # of a copy, which are given
COPIED_TOKENS = 190  # at most, after the opening
PIECE_TOKENS = 15  # in each of a copy's answers
NAMING_WORDS = 6  # by which the request names the passage
CANDIDATES = 4  # the seed picks the passage among this many
PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--") | {0x2026: "..."}


def reference_paragraphs() -> list[str]:
    """Running text alone, each paragraph once: code is indented, and the topics overlap.

    Punctuation is made plain, so that a copy is not wrong for its style of quotes or dashes.
    """
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isalpha() and "**" not in block)
    prose = (text.translate(PLAIN_PUNCTUATION) for text in prose)
    return [text for text in dict.fromkeys(prose) if len(text) >= SHORTEST_PARAGRAPH]


def excerpt(tokenizer: Tokenizer, blocks: list[str], length: int, rng: random.Random) -> str:
    """Whole blocks from a random one on, going round at the end."""
    start = rng.randrange(len(blocks))
    text = "\n\n".join(blocks[start:] + blocks[:start])
    end = tokenizer.encode(text).offsets[: length - FRAME_TOKENS][-1][1]
    return text[:end].rpartition("\n")[0].strip()


def distinctive_block(document: str, rng: random.Random) -> str:
    """A block of the middle third with many word pairs that occur once: small models lose their place at others."""
    counts = Counter(itertools.pairwise(document.split()))
    blocks = document.split("\n\n")
    ends = itertools.accumulate(len(block) + 2 for block in blocks)
    third = len(document) // 3
    blocks = [block for block, end in zip(blocks, ends, strict=True) if third < end < 2 * third + len(block)]
    blocks.sort(key=lambda block: sum(counts[pair] == 1 for pair in itertools.pairwise(block.split())))
    return rng.choice(blocks[-CANDIDATES:]).strip()


def copy_case(tokenizer: Tokenizer, task: str, document: str, rng: random.Random) -> dict[str, object]:
    """Asks for one block. The reply is begun, and left in mid-sentence, where the model cannot end it."""
    passage = distinctive_block(document, rng)
    ends = [end for _, end in tokenizer.encode(passage).offsets][: OPENING_TOKENS + COPIED_TOKENS]
    cuts: list[int] = []  # in tokens, each after a word and before a space
    for count, end in enumerate(ends, start=1):
        due = cuts[-1] + PIECE_TOKENS if cuts else min(OPENING_TOKENS, len(ends) // 3)
        if count >= due and passage[end - 1].isalnum() and passage[end : end + 1] == " ":
            cuts.append(count)
    cuts = cuts or [len(ends) // 3]
    opening, *pieces = (passage[a:b].strip() for a, b in itertools.pairwise([0, *(ends[n - 1] for n in cuts)]))
    beginning = " ".join(passage.split()[:NAMING_WORDS])
    request = f'{document}\n\nRepeat word for word the text that begins "{beginning}".'
    messages = [{"role": "user", "content": request}, {"role": "assistant", "content": opening}]
    return {
        "task": task,
        "messages": messages,
        "continue_final_message": True,
        "expected": pieces,
        "max_tokens": max(len(ends) - cuts[0], 1),
    }


def prompts(tokenizer: Tokenizer, length: int, cases: int, seed: int) -> Iterator[dict[str, object]]:
    rng = random.Random(seed)
    paragraphs = reference_paragraphs()
    for index in range(cases):
        source = inspect.getsource(importlib.import_module(MODULES[index % len(MODULES)]))
        code = excerpt(tokenizer, source.split("\n\n"), length, rng)
        prose = excerpt(tokenizer, paragraphs, length, rng)
        yield copy_case(tokenizer, "real-copy-code", code, rng)
        yield copy_case(tokenizer, "real-copy-prose", prose, rng)
        question = f"{prose}\n\nExplain at length, and in your own words, what this text says."
        yield {"task": "real-explain", "messages": [{"role": "user", "content": question}], "temperature": 0.8}
        yield {"task": "real-continue", "prompt": prose, "temperature": 0.8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    parser.add_argument("--length", type=int, default=7400, help="the most tokens of a prompt")
    parser.add_argument("--cases", type=int, default=8, help="of each task")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for line in prompts(Tokenizer.from_file(options.tokenizer), options.length, options.cases, options.seed):
        print(json.dumps(line))


if __name__ == "__main__":
    main()
