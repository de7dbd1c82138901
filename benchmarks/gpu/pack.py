"""Pack the GPU check for an offline x86-64 Linux machine that has only torch.

There: tar -xf gpu-check-py3.12.tar.xz && gpu-check/run
"""

import argparse
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from functools import partial
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).resolve().parents[2]
MAX_BYTES = 60_000_000
GLIBC = 31  # 2.31, as in Ubuntu 20.04: the oldest that llguidance has a wheel for
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(5, GLIBC + 1))]
SOURCE = ("rolltap", "benchmarks/gpu", "tests/trainer/test_gpu.py", "tests/support/trees.py", "pyproject.toml")

# Each is left out with what only it needs.
OMITTED_PACKAGES = {"torch", "triton", "duckdb", "math-verify", "hf-xet", "kernels"}
# What no part imports, on any device. A trace of the imports would miss those that only CUDA's code makes.
OMITTED_FILES = (
    "bin",
    "**/tests",
    "**/*.pyi",
    "**/*.pyx",
    "**/*.pxd",
    "**/*.pxi",
    "**/*.a",
    "**/*.dist-info/RECORD",
    "pyarrow/include",
    "pyarrow/src",
    "pyarrow/*flight*",
    "pyarrow/*s3*",
    "pyarrow/*gcs*",
    "pyarrow/*azure*",
    "pyarrow/libarrow_python*.so",  # these two are copies of libarrow_python.so.N
    "pyarrow/libarrow_python*.so.*.*",
    "numpy/_core/include",
    "numpy/_core/_simd*",
    "matplotlib/mpl-data/sample_data",
    "matplotlib/mpl-data/images",
    "matplotlib/mpl-data/fonts/afm",
    "matplotlib/mpl-data/fonts/ttf/STIX*",
    "matplotlib/mpl-data/fonts/ttf/DejaVuSerif*",
    "matplotlib/mpl-data/fonts/ttf/DejaVuSans[-M]*",
    "fontTools/**/*.so",  # each has a Python twin
    "fontTools/**/*.c",
    "pygments/lexers/_*builtins.py",
    *(f"PIL/_{module}.*" for module in ("avif", "webp", "imagingft", "imagingcms")),
    *(f"pillow.libs/lib{name}*" for name in ("avif", "webp", "freetype", "harfbuzz", "brotli", "lcms")),
)
# Of transformers' other models only the configurations and tokenizers stay, which its auto classes import.
MODELS = ("auto", "llama", "lfm2", "qwen3", "qwen3_5", "bloom")  # peft imports the last
MODEL_FILES = ("modeling_*", "modular_*", "*processing_*", "feature_extraction_*", "generation_*")

RUN = """#!/bin/sh
# Takes the options of benchmarks/gpu/check.py. PYTHON names the interpreter that has torch.
set -e
here=$(cd "$(dirname "$0")" && pwd)
python=${{PYTHON:-python3}}
"$python" -c '
import importlib.util, sys
if "%d.%d" % sys.version_info[:2] != "{python}" or not importlib.util.find_spec("torch"):
    sys.exit(sys.executable + " is not a Python {python} with torch. Set PYTHON to one, or make a pack for this one.")
'
# The pack's packages come first, so that they shadow other versions.
PYTHONPATH="$here:$here/site-packages" exec "$python" "$here/benchmarks/gpu/check.py" "$@"
"""


def requirements(python: str) -> list[str]:
    """Pin all that training and pytest need, at the versions that are installed here."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    target = {"python_version": python, "python_full_version": f"{python}.0"}
    target |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    pending = [(line, "") for line in [*project["dependencies"], *extras["embedded"], *extras["train"], "pytest"]]
    seen: set[tuple[str, str]] = set()
    while pending:
        line, asked_extra = pending.pop()
        requirement = Requirement(line)
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate(target | {"extra": asked_extra})
        if not applies or name in {"rolltap", *OMITTED_PACKAGES}:
            continue
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(own, extra) for own in metadata.requires(name) or ()]
    # The kernels are installed only beside a GPU, so there may be no metadata here to say that they need einops.
    kernels = [line for line in extras["cuda"] if Requirement(line).name != "rolltap"]
    return [*sorted({f"{name}=={metadata.version(name)}" for name, _ in seen}), *kernels, "einops"]


def install_packages(python: str, folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "-q", "--disable-pip-version-check", "--target", str(folder)]
    command += ["--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    if subprocess.run([*command, *requirements(python)]).returncode:
        sys.exit(f"pip could not get these packages for Python {python}: see its error above")


def slim(packages: Path) -> None:
    """Remove what the check does not use, and the libraries' symbols."""
    unused = [path for pattern in OMITTED_FILES for path in packages.glob(pattern)]
    for pattern in MODEL_FILES:
        unused += [path for path in packages.glob(f"transformers/models/*/{pattern}") if path.parent.name not in MODELS]
    for path in unused:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    # `strip` corrupts libraries that were patched to find those in a wheel's NAME.libs folder.
    libraries = [path for path in packages.rglob("*.so*") if ".so" in path.suffixes]
    unpatched = [path for path in libraries if ".libs" not in path.parent.name and b".libs" not in path.read_bytes()]
    if not shutil.which("strip") or subprocess.run(["strip", "--strip-unneeded", *unpatched]).returncode:
        print("the libraries keep their symbols, since no `strip` for x86-64 ran here. It comes with binutils")


def copy_source(folder: Path) -> None:
    for name in SOURCE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (CHECKOUT / name).is_dir():
            shutil.copytree(
                CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.safetensors")
            )
        else:
            shutil.copy(CHECKOUT / name, folder / name)


def compress(folder: Path, archive: Path) -> None:
    """Write a .tar.xz. Files of one name stand together, since transformers' models repeat each other."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    files.sort(key=lambda path: (".so" in path.suffixes, path.suffix, path.name.partition("_")[0], path))
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 5, "dict_size": 1 << 25}]
    as_root = partial(tarfile.TarInfo.replace, uid=0, gid=0, uname="", gname="", deep=False)
    with lzma.open(archive, "wb", filters=filters) as stream, tarfile.open(fileobj=stream, mode="w|") as tar:
        for path in files:
            tar.add(path, path.relative_to(folder.parent), filter=as_root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", choices=["3.11", "3.12", "3.13", "3.14"], default="3.12", help="that machine's")
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for the pack")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    archive = options.out / f"gpu-check-py{options.python}.tar.xz"
    with tempfile.TemporaryDirectory(prefix="gpu-pack-", dir=options.out) as scratch:
        folder = Path(scratch) / "gpu-check"
        packages = folder / "site-packages"  # by another name, datasets fails: dill takes its modules for a user's own
        install_packages(options.python, packages)
        slim(packages)
        copy_source(folder)
        (folder / "run").write_text(RUN.format(python=options.python))
        (folder / "run").chmod(0o755)
        print("compressing, which takes a few minutes", flush=True)
        compress(folder, Path(scratch) / archive.name)
        (Path(scratch) / archive.name).replace(archive)
    size = archive.stat().st_size
    print(f"{archive}: {size / 1e6:.1f} MB. On the other machine: tar -xf {archive.name} && gpu-check/run")
    if size >= MAX_BYTES:
        sys.exit(f"the pack must stay under {MAX_BYTES / 1e6:.0f} MB. Leave more out, in {__file__}")


if __name__ == "__main__":
    main()
