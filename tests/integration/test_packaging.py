"""Each installation method runs a conversion, outside the checkout and without extras."""

import contextlib
import os
import shutil
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.datasets import NUMBERED_SCHEMA, PROJECT, read_parquet_ids, write_dataset
from support.processes import check_command, run_command
from tfrecast.pipelines.launch.worker_package import build_worker_package

_NOBODY_ID = 65534
# File permissions do not apply to root.
UNPRIVILEGED = (
    {"user": _NOBODY_ID, "group": _NOBODY_ID, "extra_groups": []} if not os.geteuid() else {}
)
MODULE = "-m", "tfrecast.pipelines"


def find_unprivileged_python():
    """An interpreter of the running version that the `UNPRIVILEGED` user can execute."""
    name = f"python{sysconfig.get_python_version()}"
    on_path = (shutil.which(name, path=directory) for directory in os.get_exec_path())
    for python in filter(None, [os.path.realpath(sys.executable), *on_path]):
        with contextlib.suppress(PermissionError):
            if run_command(python, "-c", "", cwd="/", **UNPRIVILEGED).returncode == 0:
                return python
    return pytest.skip(f"found no {name} that an unprivileged user can execute")


@pytest.fixture(scope="module")
def public_directory():
    """A directory that other users can access, unlike pytest's temporary directories."""
    with tempfile.TemporaryDirectory(prefix="tfrecast-packaging-") as directory:
        root = Path(directory)
        root.chmod(0o755)
        write_dataset(root / "data", [7, 0, 5], "gzip")
        (root / "schema.yaml").write_text(NUMBERED_SCHEMA)
        yield root


@pytest.fixture(scope="module")
def packages(public_directory):
    """Built from a copy of the working tree, so that stale build artifacts have no effect."""
    source = public_directory / "source"
    listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in check_command(*listing, cwd=PROJECT).stdout.split("\0"):
        if (PROJECT / name).is_file() or (PROJECT / name).is_symlink():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, source / name, follow_symlinks=False)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        check_command("git", *arguments, cwd=source)
    check_command(
        sys.executable,
        "-m",
        "build",
        "--installer=uv",
        "--outdir",
        public_directory / "dist",
        source,
    )
    (wheel,), (sdist,) = public_directory.glob("dist/*.whl"), public_directory.glob("dist/*.tar.gz")
    worker = build_worker_package(str(public_directory), paths=[])
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}", "worker": worker}


@pytest.fixture(scope="module")
def install_package(public_directory, packages):
    """Returns a function that replaces tfrecast in a shared venv and returns the venv's path."""
    venv = public_directory / "venv"
    check_command(sys.executable, "-m", "venv", venv)
    # uv fetches the dependencies much faster than pip, which installs tfrecast as users do.
    uv = sys.executable, "-m", "uv", "pip", "install", "--python", venv
    check_command(*uv, "--only-binary=:all:", packages["wheel"], cwd=public_directory)

    def install_in_venv(kind):
        pip = venv / "bin" / "pip"
        check_command(pip, "uninstall", "--yes", "tfrecast")
        for stale_directory in venv.glob("lib/*/site-packages/tfrecast"):
            shutil.rmtree(stale_directory)
        check_command(pip, "install", "--no-compile", packages[kind], cwd=public_directory)
        return venv

    return install_in_venv


def run_convert(*command, public_directory, output, **options):
    arguments = (
        "convert",
        "--input=data",
        "--schema=schema.yaml",
        "--num_shards=2",
        "--output",
        output,
    )
    result = check_command(*command, *arguments, cwd=public_directory, **options)
    assert read_parquet_ids(output) == [list(range(6)), list(range(6, 12))]
    return result


def test_archives_contain_symlinked_directories_as_regular_files(packages):
    directories = {"tfrecast": "tfrecast"} | {
        f"tfrecast/{n}": n for n in ("pipelines", "transforms")
    }
    sources = {
        f"{package}/{path.relative_to(PROJECT / directory)}": path.read_bytes()
        for package, directory in directories.items()
        for path in (PROJECT / directory).rglob("*.py")
    }
    with zipfile.ZipFile(packages["wheel"]) as wheel:
        assert {n: wheel.read(n) for n in wheel.namelist() if n.endswith(".py")} == sources
    for kind in ("sdist", "worker"):
        with tarfile.open(packages[kind]) as archive:
            files = {member.name.partition("/")[2] for member in archive if member.isfile()}
        assert sources.keys() <= files


@pytest.mark.parametrize("kind", ["wheel", "git", "sdist", "worker"])
def test_installed_package_converts(install_package, public_directory, tmp_path, kind):
    bin_directory = install_package(kind) / "bin"
    command = (
        [bin_directory / "python", *MODULE] if kind == "worker" else [bin_directory / "tfrecast"]
    )
    # The kernels are compiled once, not once for each install.
    environment = os.environ | {"NUMBA_CACHE_DIR": public_directory / "kernels"}
    environment.pop("PYTHONPATH", None)
    run_convert(
        *command, public_directory=public_directory, output=tmp_path / "out", env=environment
    )


def test_workers_with_read_only_install_share_kernel_cache_in_tmp(
    install_package, public_directory
):
    python = find_unprivileged_python()
    (site_packages,) = install_package("wheel").glob("lib/*/site-packages")
    temp_directory, home = public_directory / "scratch", public_directory / "home"
    home.mkdir(0o555)
    temp_directory.mkdir()
    temp_directory.chmod(0o1777)
    environment = {
        "PYTHONPATH": site_packages,
        "HOME": home,
        "TMPDIR": temp_directory,
        "NUMBA_DEBUG_CACHE": "1",
    }

    def run_worker(name):
        options = {
            "public_directory": public_directory,
            "output": temp_directory / name,
            "env": environment,
            **UNPRIVILEGED,
        }
        # -S hides whatever else this Python has installed.
        return run_convert(python, "-S", *MODULE, **options).stdout

    check_command("chmod", "-R", "a-w", site_packages / "tfrecast")
    try:
        with ThreadPoolExecutor() as pool:
            cold = list(pool.map(run_worker, ["first", "second"]))
        warm = run_worker("third")
    finally:
        check_command("chmod", "-R", "u+w", site_packages / "tfrecast")
    (cache,) = temp_directory.glob("tfrecast-*")
    assert f"data saved to '{cache}" in "".join(cold)
    assert f"data loaded from '{cache}" in warm
    assert "data saved" not in warm
