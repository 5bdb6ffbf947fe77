name: Multi-GPU

# Not on pull requests: a self-hosted runner must not run code from forks.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  every-layout:
    # Set the repository variable GPU_RUNNER to the label of a runner with 2 to 8 GPUs.
    if: vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: nvidia-smi
      - run: scripts/integration.sh --gpu | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash
