version: v2
lint:
  use:
    - STANDARD
  # The Open Inference Protocol fixes its package's name.
  ignore_only:
    PACKAGE_VERSION_SUFFIX:
      - inference/inference.proto
