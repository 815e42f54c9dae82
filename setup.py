"""Links in tfrecast/ bring transforms/ and pipelines/ into the one package."""

import runpy
from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="tfrecast",
    version=runpy.run_path("tfrecast/version.py")["VERSION"],
    description="Convert TFRecord datasets to validated Parquet or TFRecords on Apache Beam.",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.14",
    packages=find_packages(include=["tfrecast*"]),
    package_data={"tfrecast": ["py.typed"], "tfrecast.codec": ["example.proto", "example.desc"]},
    install_requires=[
        # transforms/beam_internals.py uses private names. Raise the bound once the tests pass.
        "apache-beam>=2.79,<2.80",
        "cloudpickle>=3.1.3",
        "duckdb>=2.0.1",
        "google-crc32c>=1.9.1",
        "isal>=1.9.1",
        "loky>=3.7",
        "numba>=0.68.1",
        "numpy>=2.5",
        "protobuf>=7.37",
        "pyarrow>=26.0.1",
        "pyyaml>=6.0.5",
        "rich>=15",
        "xxhash>=4.1",
    ],
    extras_require={
        "aws": ["apache-beam[aws]", "boto3>=1.45.15"],
        "azure": ["azure-identity>=1.27.1", "azure-storage-blob>=12.31.1"],
        "dask": ["apache-beam[dask]"],
        "gcp": ["apache-beam[gcp]", "google-cloud-storage>=3.18.2", "urllib3>=2.8.1"],
        "tfmd": ["tensorflow-metadata>=1.21"],
        "test": [
            "fastavro",
            "grpcio-tools",
            "import-linter",
            "mypy",
            "polars",
            "psutil",
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-PyYAML",
        ],
        "integration": [
            "build",
            "datasets",
            "fastparquet",
            "gcp-storage-emulator>=2026.7",
            # tensorflow-datasets imports it without declaring it.
            "importlib-resources",
            "pandas",
            "pillow",
            "pyspark",
            # Beam builds a --setup_file without build isolation.
            "setuptools",
            "tensorflow",
            "tensorflow-datasets",
            "uv",
        ],
    },
    entry_points={"console_scripts": ["tfrecast = tfrecast.pipelines.cli:run"]},
)
