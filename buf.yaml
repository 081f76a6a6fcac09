version: v2
modules:
  - path: proto
# sfi/worker is private to the server and its workers, which are built together. Its C++ twins hold the comments.
lint:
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
