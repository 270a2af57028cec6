"""Compiles and links the PyTorch bridge against releases of PyTorch, with no GPU and none of them installed.

    python -m tools.check_bridge               # the oldest and the newest that are supported
    python -m tools.check_bridge 2.8.0 2.9.1

Each wheel is downloaded without its dependencies, and only its headers and three libraries are unpacked. It
needs the wheels nvidia-cuda-runtime and nvidia-cuda-crt.
"""

import argparse
import importlib.metadata
import re
import runpy
import subprocess
import sys
import tempfile
import types
import zipfile
from pathlib import Path

# The package's __init__.py needs it to be built, and these two modules do not.
sys.modules["cymempool"] = types.ModuleType("cymempool")
sys.modules["cymempool"].__path__ = [str(Path(__file__).parents[1] / "cymempool")]
BRIDGE = importlib.import_module("cymempool.integrations._bridge.build")
TORCH = importlib.import_module("cymempool.integrations._torch.build")
LIBRARIES = ("torch/lib/libtorch_cuda.so", "torch/lib/libc10_cuda.so", "torch/lib/libc10.so")


def unpack(version: str, folder: Path) -> None:
    """Put the parts of that release's wheel that the bridge is built from in `folder`."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*download, "--dest", folder, f"torch=={version}"], check=True)
    (path,) = folder.glob("torch-*.whl")
    with zipfile.ZipFile(path) as wheel:
        headers = [name for name in wheel.namelist() if name.startswith("torch/include/")]
        wheel.extractall(folder, [*headers, *LIBRARIES, "torch/version.py"])
    path.unlink()


def links(torch: Path) -> bool:
    """Whether the bridge builds with no warning, and every symbol that it needs is exported."""
    facts = runpy.run_path(str(torch / "version.py"))
    if facts["cuda"] is None:
        sys.exit(f"pip chose PyTorch {facts['__version__']}, which was built without CUDA")
    # The mangled name of c10::Error's constructor says which std::string this build has.
    cxx11_abi = b"14SourceLocationENSt7__cxx11" in (torch / "lib/libc10.so").read_bytes()
    target = TORCH.Target(torch, facts["__version__"], facts["git_version"], facts["cuda"], cxx11_abi)
    files = importlib.metadata.files("nvidia-cuda-runtime") or ()
    (runtime,) = (Path(file.locate()) for file in files if re.fullmatch(r"libcudart\.so\.\d+", file.name))
    command = [*BRIDGE.command(TORCH.recipe_for(target)), f"-isystem{runtime.parents[1] / 'include'}"]
    command += ["-Wall", "-Werror", "-Wl,--no-undefined", runtime, "-o", torch / "bridge.so"]
    succeeded = subprocess.run(command).returncode == 0
    print(f"PyTorch {target.version}: {'the bridge links' if succeeded else 'FAILED'}", flush=True)
    return succeeded


def main() -> int:
    supported = ["{}.{}.0".format(*TORCH.OLDEST), "{}.{}.*".format(*TORCH.NEWEST)]
    parser = argparse.ArgumentParser(description="Compile and link the bridge against releases of PyTorch.")
    parser.add_argument("versions", nargs="*", default=supported)
    results = []
    for version in parser.parse_args().versions:
        with tempfile.TemporaryDirectory() as folder:
            unpack(version, Path(folder))
            results.append(links(Path(folder, "torch")))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
