"""Compiles and runs small programs against a header, or against what was generated from it."""

import json
import subprocess
import sys
import sysconfig

from codegen.generate import PYX, generate
from tests.support.processes import compile_c


def run_cython(folder, header, source):
    """Run `source` as the tail of the module generated from `header`, and return the `found` that it sets."""
    generate(folder, header)
    with (folder / PYX).open("a") as module:
        module.write(f"\n{source}\nimport json\nprint(json.dumps(found))\n")
    for package in PYX.parents[:-1]:
        (folder / package / "__init__.py").touch()
    subprocess.run([sys.executable, "-m", "cython", "-3", PYX], cwd=folder, check=True)
    flags = ["-shared", "-fPIC", "-Werror=incompatible-pointer-types", "-I", sysconfig.get_path("include")]
    code = (folder / PYX.with_suffix(".c")).read_text()
    compile_c(code, folder / PYX.with_suffix(".so"), *flags, "-I", folder, "-ldl")
    command = [sys.executable, "-S", "-E", "-c", "import cymempool._driver.cuda"]
    return json.loads(subprocess.check_output(command, cwd=folder))
