name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      UV_TORCH_BACKEND: cpu    # The CUDA build, once for Ramet and once for vLLM, would take most of the runner's disk.
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install torch for the CPU, which pip then keeps
        run: |
          python -m venv .venv
          .venv/bin/python -m pip install --quiet --constraint requirements.lock uv
          .venv/bin/uv pip install --quiet --python .venv/bin/python --constraint requirements.lock torch
      - name: Run .ci/run as root, for apt and network namespaces
        run: sudo --preserve-env --set-home env "PATH=$PATH" .ci/run
