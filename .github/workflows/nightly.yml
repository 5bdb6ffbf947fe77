name: Nightly

# Sweeps that are too long for every push. Each job runs one script, which also runs by hand.
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash # With pipefail, so that `tee` hides no failure.

jobs:
  every-layout:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: scripts/integration.sh | tee -a "$GITHUB_STEP_SUMMARY"

  slow-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: scripts/test.sh -m nightly tests/integration tests/unit

  random-steps:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: STAGEWISE_CASES=500 scripts/test.sh tests/integration/stepping/test_promise.py

  random-kills:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: .venv/bin/python scripts/nightly/soak.py --kills 200 | tee -a "$GITHUB_STEP_SUMMARY"

  lora-on-smollm2:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: .venv/bin/python scripts/nightly/lora_smollm2.py | tee -a "$GITHUB_STEP_SUMMARY"

  memory-estimates:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: .venv/bin/python benchmarks/memory.py | tee -a "$GITHUB_STEP_SUMMARY"

  random-state:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: .venv/bin/python scripts/nightly/sweep_state.py --cases 2000 | tee -a "$GITHUB_STEP_SUMMARY"

  every-pretrained-model:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: .venv/bin/python -m scripts.nightly.sweep_pretrained | tee -a "$GITHUB_STEP_SUMMARY"

  every-model:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: .venv/bin/python -m scripts.nightly.model_sweep | tee -a "$GITHUB_STEP_SUMMARY"

  pretrained-tasks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: .venv/bin/python -m scripts.nightly.finetune_tasks | tee -a "$GITHUB_STEP_SUMMARY"

  random-kills-with-snapshots:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: .venv/bin/python scripts/nightly/soak_snapshots.py --kills 200 | tee -a "$GITHUB_STEP_SUMMARY"
      - run: .venv/bin/python -m tests.unit.reliability.random_launches --launches 1000 | tee -a "$GITHUB_STEP_SUMMARY"

  lost-nodes:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: sudo .venv/bin/python -m scripts.nightly.lost_nodes.cases | tee -a "$GITHUB_STEP_SUMMARY"
      - run: sudo .venv/bin/python -m scripts.nightly.lost_nodes.soak | tee -a "$GITHUB_STEP_SUMMARY"

  slurm:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: sudo apt-get update && sudo apt-get install --yes slurmctld slurmd slurm-client munge iproute2
      - run: sudo .venv/bin/python -m scripts.nightly.slurm | tee -a "$GITHUB_STEP_SUMMARY"

  other-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        case: ["2.11", "2.16", torchtitan, trl-oldest, trl-newest, plain]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test_versions.sh ${{ matrix.case }}
