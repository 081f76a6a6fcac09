# `fast` with other budgets and gaps, for the plot of answers kept against speed. See docs/quality.md.
#
#   sfi eval MODEL --config config/tradeoff.yaml --json quality.json

policies:
  # `fast` selects 1,536 tokens, every 32 to 64 steps.
  fast-4k: {selected: 4K}
  fast-8k: {selected: 8K}

  gap16: {min_gap: 8, max_gap: 16}
  gap16-4k: {base: gap16, selected: 4K}
  gap16-8k: {base: gap16, selected: 8K}

  gap4: {min_gap: 2, max_gap: 4}
  gap4-4k: {base: gap4, selected: 4K}

  # Sizes that differ by layer.
  adaptive: {allocation: adaptive}
  adaptive-4k: {base: adaptive, selected: 4K}

  no-trail: {trail: false}
