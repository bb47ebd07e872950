name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [setup.py, pyproject.toml, envkit/atari/kernel.c, .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compiled:
    name: With the kernel, ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist  # It repairs and tests each wheel, as pyproject.toml says.
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist

  plain:
    name: Source, and a wheel without the kernel
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - run: ENVKIT_NO_KERNEL=1 pipx run build --wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist-plain
          path: dist

  check:
    name: Ready for PyPI
    needs: [compiled, plain]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: pipx run twine check --strict dist/*
