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
from collections.abc import Iterator
from pydoc_data.topics import topics

from tokenizers import Tokenizer

MODULES = ["argparse", "configparser", "difflib", "doctest", "imaplib", "mailbox", "pickle", "smtplib", "tarfile"]
SHORTEST_PARAGRAPH = 150  # characters
FRAME_TOKENS = 160  # left for the chat template, the request and the reply's opening
PIECE_TOKENS = 30  # of a copy: the first piece is given, and the others are its answers
PIECES = 7


def reference_paragraphs() -> list[str]:
    """Running text alone, each paragraph once: code is indented, and the topics overlap."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isalpha() and "**" not in block)
    return [text for text in dict.fromkeys(prose) if len(text) >= SHORTEST_PARAGRAPH]


def excerpt(tokenizer: Tokenizer, blocks: list[str], length: int, rng: random.Random) -> str:
    """Whole blocks from a random one on, going round at the end."""
    start = rng.randrange(len(blocks))
    text = "\n\n".join(blocks[start:] + blocks[:start])
    end = tokenizer.encode(text).offsets[: length - FRAME_TOKENS][-1][1]
    return text[:end].rpartition("\n")[0].strip()


def copy_case(tokenizer: Tokenizer, task: str, document: str, rng: random.Random) -> dict[str, object]:
    """Asks for a passage that starts a line in the document's first two thirds."""
    lines = [i + 1 for i in range(len(document) * 2 // 3) if document[i] == "\n" and document[i + 1] != "\n"]
    passage = document[rng.choice(lines) :].lstrip()
    cuts = [start for start, _ in tokenizer.encode(passage).offsets[::PIECE_TOKENS]][: PIECES + 1]
    opening, *pieces = (passage[start:end].strip() for start, end in itertools.pairwise(cuts))
    request = f"{document}\n\nCopy the text above word for word, from this place to the end: {opening}"
    messages = [{"role": "user", "content": request}, {"role": "assistant", "content": opening}]
    return {"task": task, "messages": messages, "continue_final_message": True, "expected": pieces}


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
