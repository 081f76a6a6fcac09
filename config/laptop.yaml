# A small model on the CPU.
#
#   sfi serve --config config/laptop.yaml

model: HuggingFaceTB/SmolLM2-360M-Instruct
device: cpu
max_num_seqs: 4

# `fast` reads about 2,300 tokens a step, so it saves nothing on a shorter context. This one starts to save at 644.
policy: small
policies:
  small: {base: fast, selected: 256, recent: 256, echo_pages: 8}
