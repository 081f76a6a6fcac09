"""A whole Slow-Fast run in one pass of a transformers model, with the oracle deciding what each query may see.

With the tokens forced, a layer's selections depend only on that layer's queries and keys. So each layer can replay all
the steps, and attend once under the mask that they add up to.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from tests.support import random_models
from tests.support import sfi_oracle as oracle
from tests.support.parity_probe import Job, Policy, Run, Step

PROMPT_QUERIES = 16


def plan_steps(job: Job, boundary_tokens: set[int]) -> list[tuple[str, bool]]:
    """For the prefill's end and each decode step, its kind and whether it selects."""
    policy, tokens = job.policy, job.prompt + job.forced[:-1]
    threshold = policy.sink + policy.selected + policy.recent + oracle.PAGE * policy.echo_pages
    first = max(threshold + 1, len(job.prompt)) if policy.sparse else len(tokens) + 1
    steps = [("dense", False)] * (min(first, len(tokens) + 1) - len(job.prompt))
    if first <= len(tokens):
        steps.append(("first", True))
    boundaries = [token in boundary_tokens for token in tokens[first:]]
    age = 0
    for boundary, slow in zip(boundaries, oracle.slow_steps(boundaries, policy.min_gap, policy.max_gap), strict=True):
        age += 1
        cause = "boundary" if boundary and age >= policy.min_gap else "max_gap"
        steps.append((cause if slow else "fast", slow))
        age = 0 if slow else age
    return [("prefill", steps[0][1]), *steps[1:]]


def round_to_fp8(heads: torch.Tensor) -> torch.Tensor:
    """Each vector as e4m3 numbers times the least power of two that brings it within their range."""
    largest = heads.double().abs().amax(-1, keepdim=True)
    scale = (largest / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().clamp(-40, 100).exp2().to(heads.dtype)
    return (heads / scale).to(torch.float8_e4m3fn).to(heads.dtype) * scale


class Summary(NamedTuple):
    weights: np.ndarray  # [KV heads, candidates]
    bias: np.ndarray  # [KV heads]
    readers: list[int]  # the positions of the queries that see it


class Selection(NamedTuple):
    packed: np.ndarray  # [KV heads, tokens]: positions
    summary: Summary | None = None
    scores: np.ndarray | None = None  # [KV heads, candidates]


def select(policy: Policy, queries: np.ndarray, keys: np.ndarray, norms: np.ndarray, last: Selection) -> Selection:
    """From queries [KV heads, rows, dim] and keys [KV heads, length, dim]."""
    sink = np.tile(np.arange(policy.sink), (len(keys), 1))
    candidates = keys[:, policy.sink : oracle.window_start(keys.shape[1], policy.recent)]
    if candidates.shape[1] == 0:
        return Selection(sink)
    logits = queries @ candidates.transpose(0, 2, 1) / np.sqrt(keys.shape[-1])
    norms = norms[:, policy.sink : policy.sink + candidates.shape[1]]
    scores = oracle.scores(logits, norms, policy.prior_clip, policy.reach, policy.nms, policy.exclusivity)
    if policy.memory and last.scores is not None:
        scores = oracle.remembered(scores, last.scores, last.packed[:, policy.sink :] - policy.sink, policy.memory)
    chosen = oracle.top_k(scores, policy.selected)
    leaves_some = candidates.shape[1] > policy.selected
    summary = Summary(*oracle.summary(logits, chosen), []) if policy.summary and leaves_some else None
    return Selection(np.concatenate([sink, policy.sink + chosen], axis=1), summary, scores)


def coverage(queries: np.ndarray, keys: np.ndarray, packed: np.ndarray, window_start: int) -> np.ndarray:
    """Each KV head's share of attention on the packed positions and the window, for queries [KV heads, group, dim]."""
    attention = torch.from_numpy(queries @ keys.transpose(0, 2, 1) / np.sqrt(keys.shape[-1])).softmax(-1).numpy()
    seen = np.tile(np.arange(keys.shape[1]) >= window_start, (len(keys), 1))
    np.put_along_axis(seen, packed, True, axis=1)
    return np.asarray((attention * seen[:, None]).sum(-1).mean(-1))


class Replay:
    """The attention of one job, which also records the steps."""

    def __init__(self, job: Job, boundary_tokens: set[int], fp8: bool, sizes: np.ndarray) -> None:
        self.job = job
        self.sizes = sizes  # [layer, selection]
        self.gains: list[list[np.ndarray]] = []  # by layer, then by refresh: what it adds to each head's coverage
        self.fp8 = fp8
        self.plan = plan_steps(job, boundary_tokens)
        self.steps: list[Step] = []
        self.summaries: list[Summary] = []  # of the latest layer
        self.coverages: list[list[float]] = [[] for _ in self.plan]  # by step, then by layer

    def visible(self, queries: np.ndarray, keys: np.ndarray, norms: np.ndarray) -> np.ndarray:
        """The mask [KV heads, length, length], from queries [KV heads, group, length, head_dim] and keys."""
        policy, tokens = self.job.policy, self.job.prompt + self.job.forced
        kv_heads, total, head_dim = keys.shape
        mask = np.tile(np.tri(total, dtype=bool), (kv_heads, 1, 1))
        selection, selected_at = Selection(np.zeros((kv_heads, 0), int)), 0
        self.steps, self.summaries = [], []
        sizes = iter(self.sizes[len(self.gains)])
        self.gains.append([])
        for length, (kind, selects) in enumerate(self.plan, start=len(self.job.prompt)):
            read = length
            packed, summary, _ = selection
            start = oracle.window_start(selected_at if policy.anchored else length, policy.recent)
            if selects:
                rows = queries[:, :, length - (PROMPT_QUERIES if kind == "prefill" else 1) : length]
                sized = dataclasses.replace(policy, selected=int(next(sizes)))
                selection = select(sized, rows.reshape(kv_heads, -1, head_dim), keys[:, :length], norms, selection)
                self.summaries += [selection.summary] if selection.summary else []
                if selected_at:
                    share_in = functools.partial(coverage, queries[:, :, length - 1], keys[:, :length])
                    outgoing = share_in(packed, start)
                    self.coverages[len(self.steps)].append(float(outgoing.mean()))
                    self.gains[-1].append(
                        share_in(selection.packed, oracle.window_start(length, policy.recent)) - outgoing
                    )
                selected_at = length
            if kind == "fast":
                pages = oracle.echo_pages(tokens[:length], start, policy.echo_pages, policy.trail)
                row = mask[:, length - 1]
                row[:, :start] = False
                np.put_along_axis(row, packed, True, axis=1)
                for page in pages:
                    row[:, page * oracle.PAGE : (page + 1) * oracle.PAGE] = True
                # What is reported is for a layer of the mean size.
                candidates = max(oracle.window_start(selected_at, policy.recent) - policy.sink, 0)
                read = (
                    min(policy.sink + min(policy.selected, candidates), start)
                    + oracle.PAGE * len(pages)
                    + length
                    - start
                )
                read += policy.summary and candidates > policy.selected
                if summary:
                    summary.readers.append(length - 1)
            self.steps.append(Step(kind, length, read))
        return mask

    def mean(self, summary: Summary, cached: torch.Tensor) -> torch.Tensor:
        """The summary's key or value as the cache holds it, from all the keys or values [1, KV heads, length, dim]."""
        candidates = cached[:, :, self.job.policy.sink :][:, :, : summary.weights.shape[1]]
        mean = torch.from_numpy(summary.weights[:, None]) @ candidates.double()
        return (round_to_fp8(mean) if self.fp8 else mean.bfloat16()).to(cached.dtype)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        # The cache holds bf16 or FP8, whatever the activations are. FP8 leaves the keys' norms as they were.
        if not self.fp8:
            key, value = key.bfloat16().to(query.dtype), value.bfloat16().to(query.dtype)
        norms = key[0].double().norm(dim=-1).numpy()
        if self.fp8:
            key, value = round_to_fp8(key), round_to_fp8(value)
        grouped = query[0].unflatten(0, (key.shape[1], -1))
        mask = torch.from_numpy(self.visible(grouped.double().numpy(), key[0].double().numpy(), norms))
        mask = torch.zeros(mask.shape, dtype=query.dtype).masked_fill(~mask, -torch.inf)
        for summary in self.summaries:
            key, value = (torch.cat([cached, self.mean(summary, cached)], dim=2) for cached in (key, value))
            column = torch.full((*mask.shape[:2], 1), -torch.inf, dtype=query.dtype)
            column[:, summary.readers, 0] = torch.from_numpy(summary.bias[:, None]).to(query.dtype)
            mask = torch.cat([mask, column], dim=2)
        return _weigh_values(query, key, value, mask, sinks)


def _weigh_values(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, sinks: torch.Tensor | None
) -> torch.Tensor:
    """`mask` is added to the logits: [KV head, query, key]. A sink is one more key, whose value is zero."""
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    masks = mask[:, None]
    if sinks is not None:
        key, value = (torch.nn.functional.pad(cached, (0, 0, 0, 1)) for cached in (key, value))
        column = sinks.to(query.dtype).view(*grouped.shape[:2], 1, 1).expand(*grouped.shape[:3], 1)
        masks = torch.cat([masks.expand(*grouped.shape[:3], -1), column], dim=3)
    heads = [
        torch.nn.functional.scaled_dot_product_attention(q[None], k[None, None], v[None, None], m, enable_gqa=True)
        for q, k, v, m in zip(grouped, key[0], value[0], masks, strict=True)
    ]
    return torch.cat(heads, dim=1).transpose(1, 2)


def _attention(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    query = query * (options["scaling"] * query.shape[-1] ** 0.5)
    if not (window := options.get("sliding_window")):
        return options["replay"].attend(query, key, value, options.get("s_aux")), None
    # A window layer has no selection, and keeps bf16 whatever the pool's type is.
    key, value = key.bfloat16().to(query.dtype), value.bfloat16().to(query.dtype)
    visible = torch.ones(key.shape[2], key.shape[2], dtype=torch.bool).tril().triu(1 - window)
    mask = torch.zeros(key.shape[1], *visible.shape, dtype=query.dtype).masked_fill(~visible, -torch.inf)
    return _weigh_values(query, key, value, mask, options.get("s_aux")), None


def run(model_dir: Path, job: Job, boundary_tokens: set[int], dtype: torch.dtype, fp8: bool = False) -> Run:
    transformers.AttentionInterface.register("slow_fast", _attention)
    model = random_models.load(model_dir, dtype=dtype, attn_implementation="slow_fast")
    policy, layers = job.policy, model.config.get_text_config().num_hidden_layers
    selections = sum(selects for _, selects in plan_steps(job, boundary_tokens))
    sizes = np.full((layers, selections), policy.selected)
    if policy.allocation == "pyramid":
        sizes[:] = [[oracle.pyramid_size(policy.selected, layer, layers)] for layer in range(layers)]

    def forward() -> tuple[Replay, torch.Tensor]:
        replay = Replay(job, boundary_tokens, fp8, sizes)
        with torch.inference_mode():
            tokens = torch.tensor([job.prompt + job.forced[:-1]])
            return replay, model(tokens, use_cache=False, logits_to_keep=len(job.forced), replay=replay).logits

    # An adaptive size follows from all layers at the selection before, so each takes another pass.
    if policy.allocation == "adaptive":
        drifts = np.array([[0.03 if rotates else 0.2] for rotates in model.config.no_rope_layers])
        for index in range(selections):
            if index >= 2:
                gains = np.array([of_layer[index - 2] for of_layer in forward()[0].gains])
                drifts = 0.75 * drifts + 0.25 * np.maximum(gains, 0)
            sizes[:, index] = oracle.adaptive_sizes(policy.selected, policy.layer_cap, drifts)
    replay, logits = forward()
    coverages = [float(np.mean(layers)) if layers else None for layers in replay.coverages]
    return Run(replay.steps, logits[0].float().numpy(), coverages)
