"""Fills wheels/ for `make gpu-check` on an x86-64 machine with no network. It takes the version of its Python."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / "wheels"
ON_THE_MACHINE = ("torch", "numpy", "pyarrow", "pillow")  # too large to carry
PLATFORMS = ["manylinux_2_31", "manylinux_2_28", "manylinux_2_17", "manylinux2014"]


def download(python_version: str, *arguments: str) -> None:
    target = [f"--python-version={python_version}", *(f"--platform={name}_x86_64" for name in PLATFORMS)]
    command = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", f"--dest={WHEELS}", *target]
    subprocess.run([*command, *arguments], check=True)


def main(python_version: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    shutil.rmtree(WHEELS, ignore_errors=True)  # pip cannot install two versions of a package
    download(python_version, *(name for name in project["dependencies"] if not name.startswith(ON_THE_MACHINE)))
    humming = [name for name in project["optional-dependencies"]["cuda"] if name.startswith("humming")]
    download(python_version, "--no-deps", "tabulate", *humming)  # humming would bring torch
    for wheel in WHEELS.iterdir():
        if wheel.name.partition("-")[0] in ON_THE_MACHINE:
            wheel.unlink()
    print(f"{WHEELS} holds {sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main(sys.argv[1])
