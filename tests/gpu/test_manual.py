"""The manual's examples run, each page's in order. Those that start with a file's name are test_tracking.py's."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: examples
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (examples := re.findall(r"^```python\n(?!# \S+\.py\n)(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, request):
    code = "".join(EXAMPLES[page])
    if "import torch" in code:
        request.getfixturevalue("torch")
    if "transformers" in code:
        pytest.importorskip("transformers")
    namespace = {}
    for example in EXAMPLES[page]:
        exec(compile(example, page, "exec"), namespace)
    assert namespace.keys() - {"__builtins__"}
