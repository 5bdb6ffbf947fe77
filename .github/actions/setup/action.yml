name: Set up
description: Python, and .venv with what the tests need

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
        cache: pip
    - run: scripts/setup.sh dev
      shell: bash
      env:
        # The CPU build of torch spares the runner several gigabytes of CUDA libraries.
        PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
