"""The Python examples of the README and the pages on allocators run as they stand."""

import re

import pytest

from tests.support.processes import ROOT, run_python

PAGES = ["README.md", "docs/pools.md", "docs/streams-and-graphs.md"]


@pytest.mark.gpu
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        run_python(example)
