"""The package version. setup.py also reads it."""

VERSION = "0.1.0"
