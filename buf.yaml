version: v2
modules:
  - path: proto
# sfi/worker is private to the server and its workers, which are built together. Its C++ twins hold the comments.
# vllm has the names that vLLM's clients know.
lint:
  ignore:
    - proto/vllm
  use:
    - STANDARD
    - COMMENTS
  ignore_only:
    COMMENTS:
      - proto/sfi/worker
breaking:
  use:
    - FILE
  ignore:
    - proto/sfi/worker
