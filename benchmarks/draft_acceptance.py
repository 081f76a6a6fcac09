"""Measures how often the drafts of `exact` stand on real text, through a real `sfi serve`.

Each file's start is a prompt. It is continued twice: forced to the file's own text, and by sampling.
"""

import contextlib
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Json, markdown_table
from tests.support.server import Server, serve

MAX_DRAFTS = 7
TEMPERATURE = 0.7
PLAIN = {"top_k": 0, "top_p": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "seed": 1}


def count_drafts(verified: Sequence[bool]) -> Json:
    """`verified` says of each token whether it came with the one before it, and so stands for an accepted draft.

    A step of fewer than MAX_DRAFTS such tokens counts as a rejection, although it may have had no more drafts. So
    accepted / judged is a lower bound. The prefill is left out, and so is the last step, which `max_tokens` may cut.
    """
    starts = [index for index, flag in enumerate(verified) if not flag][1:]
    accepted = [end - start - 1 for start, end in itertools.pairwise(starts)]
    rejections = sum(count < MAX_DRAFTS for count in accepted)
    return {"steps": len(accepted), "accepted": sum(accepted), "judged": sum(accepted) + rejections}


def continue_text(server: Server, ids: list[int], context: int, policy: str, forced: bool) -> Json:
    reply = server.generate(
        token_ids={"ids": ids[:context]},
        forced_token_ids=ids[context:] if forced else [],
        stop={"max_tokens": len(ids) - context, "ignore_eos": True},
        sampling=PLAIN | {"temperature": 0 if forced else TEMPERATURE},
        sfi_policy=policy,
    )
    verified_kind = server.enum("STEP_KIND_VERIFIED")
    counts = count_drafts([token.step == verified_kind for token in reply.tokens])
    if reply.usage.fast_steps == 0 or counts["steps"] == 0:
        sys.exit(f"{policy} verified no drafts: raise --context or --tokens, or name a policy that drafts")
    return counts


def format_results(rows: Sequence[Json]) -> str:
    def share(counts: Json) -> str:
        return f"{counts['accepted']} of {counts['judged']} ({counts['accepted'] / counts['judged']:.0%})"

    header = ["Text", "Policy", "Forced to the text, greedy", f"Generated at temperature {TEMPERATURE}"]
    cells = [[row["text"], f"`{row['policy']}`", share(row["forced"]), share(row["generated"])] for row in rows]
    return markdown_table(header, cells)


def main() -> None:
    parser = harness.argument_parser(__doc__, "draft_acceptance")
    parser.add_argument("model", help="a checkpoint's folder, or a Hugging Face id")
    parser.add_argument("text", type=Path, nargs="+", help="UTF-8 files, each of which is a case")
    parser.add_argument("--policies", nargs="+", default=["exact"], help=f"each with max_drafts {MAX_DRAFTS}")
    for name, default in {"context": 7168, "tokens": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    options = harness.parse_arguments(parser)
    texts = {path: path.read_text() for path in options.text}
    length = options.context + options.tokens

    results: Json = {"model": options.model, "context": options.context, "rows": []}
    flags = ["--max-model-len", length, *options.sfi_flags]
    with contextlib.redirect_stdout(sys.stderr), serve(harness.BIN_DIR, options.model, *flags) as server:
        results["device"] = server.call("GetModelInfo").device
        cases = {path: server.tokenize(text)[:length] for path, text in texts.items()}
        for path, ids in cases.items():
            if len(ids) < length:
                sys.exit(f"{path} has {len(ids)} tokens, and a case needs {length}")
        for (path, ids), policy in itertools.product(cases.items(), options.policies):
            forced, generated = (continue_text(server, ids, options.context, policy, mode) for mode in (True, False))
            results["rows"].append({"text": path.name, "policy": policy, "forced": forced, "generated": generated})
            harness.save(options.out / "draft_acceptance.json", results)
            harness.say(f"{path.name}: {policy}")
    print(f"Drafts that stood: {options.model} on {results['device']}, after {options.context} tokens of context\n")
    print(format_results(results["rows"]))


if __name__ == "__main__":
    main()
