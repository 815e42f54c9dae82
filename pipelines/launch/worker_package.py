"""Packages the running tfrecast for container workers, so users need no checkout or flag."""

import io
import tarfile
from collections.abc import Iterable
from importlib import import_module, metadata
from pathlib import Path

from tfrecast.storage.base import get_scheme
from tfrecast.transforms.file_systems import EXTRA_BY_SCHEME
from tfrecast.version import VERSION

# `rglob` does not follow the links that a checkout has for the last two.
_PACKAGES = ("tfrecast", "tfrecast.transforms", "tfrecast.pipelines")
# These determine the output bytes, so workers install the launcher's versions.
_PINNED_PACKAGES = ("duckdb", "isal", "numpy", "pyarrow")
_SETUP = """\
from setuptools import find_packages, setup

setup(
    name="tfrecast",
    version={version!r},
    packages=find_packages(),
    package_data={{"": ["*.desc"]}},
    install_requires={requirements!r},
)
"""


def _list_requirements(paths: Iterable[str]) -> list[str]:
    """Returns tfrecast's requirements, with the extras for the schemes of `paths`."""
    extras = {EXTRA_BY_SCHEME.get(get_scheme(path) or "") for path in paths}
    declared = []
    for line in metadata.requires("tfrecast") or ():
        requirement, separator, extra = line.partition("; extra == ")
        if not separator or extra.strip("\"'") in extras:
            declared.append(requirement)
    return [*declared, *(f"{name}=={metadata.version(name)}" for name in _PINNED_PACKAGES)]


def build_worker_package(directory: str, paths: Iterable[str]) -> str:
    """Writes a source distribution of exactly the code that the launcher runs."""
    files: dict[str, bytes] = {}
    for package in _PACKAGES:
        root = Path(str(import_module(package).__file__)).parent
        for path in (*root.rglob("*.py"), *root.rglob("*.desc")):
            files[f"{package.replace('.', '/')}/{path.relative_to(root)}"] = path.read_bytes()
    requirements = _list_requirements(paths)
    files["setup.py"] = _SETUP.format(version=VERSION, requirements=requirements).encode()
    archive_path = f"{directory}/tfrecast-{VERSION}.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(f"tfrecast-{VERSION}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return archive_path
