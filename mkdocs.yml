# The manual as a site: `tox -e docs`. The reference is read from the installed package.
site_name: cymempool
site_description: One CUDA memory pool under PyTorch, CuPy, Numba, cuda.core and RMM
site_dir: build/site
use_directory_urls: false  # so that it also reads from a folder
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - tools/site_links.py
  - tools/site_reference.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_style: null
            extensions: [tools/site_docstrings.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# Generated figures, and the files that pages link to.
not_in_nav: |
  /comparison.md
  /perftest-results.md
  /source/

nav:
  - Home: index.md
  - Begin:
      - start.md
      - installing.md
      - switching.md
  - Share a pool:
      - sharing.md
      - pytorch.md
      - cupy.md
      - Use it with RMM, cuDF and cuML: rmm.md
      - numba.md
      - other-libraries.md
      - several-ranks.md
      - dask.md
  - Fit on a GPU:
      - limits.md
      - overflow.md
      - sleep.md
      - idle-release.md
      - notebooks.md
  - Find a fault:
      - out-of-memory.md
      - monitoring.md
      - tracing.md
      - debugging.md
  - Write GPU code:
      - pools.md
      - streams-and-graphs.md
      - tensors.md
      - ops-and-tensors.md
      - asyncio.md
      - driver-pools.md
      - between-processes.md
      - custom-allocators.md
      - compiled-code.md
  - Look up:
      - Python interface:
          - Overview: api/index.md
          - api/libraries.md
          - api/allocators.md
          - api/streams.md
          - api/ops.md
          - api/integrations.md
          - api/errors.md
      - command-line.md
      - perftest.md
      - allocator-names.md
      - pytorch-compatibility.md
      - trace-formats.md
  - Work on cymempool:
      - building.md
      - architecture.md
      - benchmarks.md
