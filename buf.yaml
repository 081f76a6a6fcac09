version: v2
modules:
  - path: proto
    excludes:
      - proto/sfi/worker # private to the server and its workers, which are built together
lint:
  use:
    - STANDARD
    - COMMENTS
breaking:
  use:
    - FILE
