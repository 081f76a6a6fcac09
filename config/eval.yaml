# Three baselines for `sfi eval`, which compares them, `fast` and `paper` with dense. See docs/quality.md.
#
#   sfi eval MODEL --config config/eval.yaml                  # each reads about 2,300 tokens in a fast step
#   sfi eval MODEL --config config/eval.yaml --budget 1540    # each reads 1,540, and `fast` selects 767

policies:
  # StreamingLLM's pattern: the first tokens and a sliding window.
  streaming: {base: paper, selected: 0, recent: 2304, min_gap: never, max_gap: never}

  # Like SnapKV: one selection, at the end of the prompt, by attention alone.
  snapkv: {base: paper, anchored: true, min_gap: never, max_gap: never, prior_clip: 0, nms: 0, exclusivity: 0}

  # Like PyramidKV: the same, with more tokens in the first layers and fewer in the last.
  pyramidkv: {base: snapkv, allocation: pyramid}
