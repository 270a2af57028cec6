# Builds the sdist and the wheels, and keeps them with the run. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14", "3.14t"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Build
        run: python -m pip install tox && python -m tox -e wheel

      - name: Run the wheel with no compiler, on the oldest glibc that it allows
        env:
          PYTHON: ${{ matrix.python }}
        # The image has compilers, so they are left off the path.
        run: |
          docker run --rm --env PYTHON --volume "$PWD/dist:/dist:ro" quay.io/pypa/manylinux_2_28_x86_64 sh -ec '
            "python$PYTHON" -m venv /tmp/clean
            export PATH=/tmp/clean/bin
            pip install --only-binary :all: /dist/*.whl
            cymempool info
            cymempool replay -m host-arena'

      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: test -f "dist/cymempool-${GITHUB_REF_NAME#v}.tar.gz"

      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
      - uses: actions/upload-artifact@v4
        if: matrix.python == '3.11'
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
