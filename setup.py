"""Builds the extension modules. Everything else is declared in pyproject.toml."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import Cython
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import SetupError

sys.path.insert(0, str(Path(__file__).parent))  # Build front ends leave the project off the path.

from codegen.errors import HeaderError
from codegen.generate import C_HEADER, MODULE, PYX, generate, write_if_changed

PACKAGE = Path("cymempool")
DIRECTIVES = {
    "language_level": 3,
    "binding": False,
    "embedsignature": True,
    "embedsignature.format": "clinic",
    "auto_pickle": False,
    "autotestdict": False,
    "cdivision": True,
    "boundscheck": False,
    "wraparound": False,
    "freethreading_compatible": True,
}
# GCC overrates the size of Cython's C, and by default does not inline the fast paths. Clang only warns.
INLINING = [
    "--param=max-inline-insns-single=1500",
    "--param=large-function-growth=1000",
    "--param=inline-unit-growth=200",
]
# The last flag wins, and setuptools puts CFLAGS first: repeat it after ours.
COMPILE_FLAGS = ["-O3", "-g0", "-fvisibility=hidden", *INLINING, *shlex.split(os.environ.get("CFLAGS", ""))]


class BuildExtensions(build_ext):
    """Generates, translates and compiles. Metadata and the sdist need no header, so nothing runs earlier."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or len(os.sched_getaffinity(0))

    def get_source_files(self) -> list[str]:
        return []  # MANIFEST.in lists them, and generated ones must stay out of the sdist.

    def run(self) -> None:
        generated = Path(self.build_temp, "generated")
        try:
            bindings = generate(generated)
        except HeaderError as error:
            raise SetupError(str(error)) from None
        print(f"cymempool: building from {bindings.header} (CUDA_VERSION {bindings.version})")
        self._translate(generated)
        self._track_dependencies(generated)
        self._remove_orphans()
        super().run()

    def _translate(self, generated: Path) -> None:
        """Turn each module's .pyx into C, and make that its source."""
        translated = Path(self.build_temp, "translated")
        if write_if_changed(Path(self.build_temp, "cython.stamp"), repr((Cython.__version__, DIRECTIVES))):
            shutil.rmtree(translated, ignore_errors=True)
        sources = {extension.name: extension.sources for extension in self.extensions}
        sources[MODULE] = [str(generated / PYX)]
        modules = cythonize(
            [Extension(name, files) for name, files in sources.items()],
            build_dir=str(translated),
            include_path=[".", str(generated)],
            compiler_directives=DIRECTIVES,
            nthreads=self.parallel if self.parallel > 1 else 0,
            force=self.force,
            quiet=not self.verbose,
        )
        c_files = {module.name: module.sources for module in modules}
        for extension in self.extensions:
            extension.sources = c_files[extension.name]

    def _track_dependencies(self, generated: Path) -> None:
        """Recompile when any C header, the compiler or its flags change."""
        stamp = Path(self.build_temp, "compiler.stamp")
        settings = [os.environ.get(name) for name in ("CC", "CPPFLAGS", "LDFLAGS", "LDSHARED")]
        write_if_changed(stamp, repr((COMPILE_FLAGS, settings)))
        depends = [str(path) for path in (stamp, generated / C_HEADER, *PACKAGE.rglob("*.h"))]
        for extension in self.extensions:
            own_folder = Path(*extension.name.split(".")).parent
            extension.include_dirs = [".", str(generated), str(own_folder), str(PACKAGE / "include")]
            extension.depends = depends

    def _remove_orphans(self) -> None:
        """Delete what earlier builds made from sources that are gone: it would be imported, and shipped."""
        current = {Path(self.get_ext_filename(extension.name)) for extension in self.extensions}
        for module in PACKAGE.rglob(f"*{sysconfig.get_config_var('EXT_SUFFIX')}"):
            if self.inplace and module not in current:
                module.unlink()
        for built in Path(self.build_lib, PACKAGE).rglob("*"):
            source = built.relative_to(self.build_lib)
            if built.is_file() and source not in current and (built.suffix == ".so" or not source.exists()):
                built.unlink()


class BuildPython(build_py):
    """Also puts the file that reads CYMEMPOOL_INSTALL beside the package, where Python looks for it."""

    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file(str(PACKAGE / "_startup/cymempool.pth"), folder)


def extensions() -> list[Extension]:
    """Return one extension for each .pyx, and the generated one."""
    return [
        Extension(
            ".".join(source.with_suffix("").parts),
            [str(source)],
            extra_compile_args=COMPILE_FLAGS,
            libraries=["dl", "pthread"],
        )
        for source in sorted([PYX, *PACKAGE.rglob("*.pyx")])
    ]


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(ext_modules=extensions(), cmdclass={"build_ext": BuildExtensions, "build_py": BuildPython})
