"""Installs the three source directories as the one package `dgcytof`."""

from setuptools import find_namespace_packages, setup

DIRECTORIES = {"dgcytof": "engine", "dgcytof.kernels": "kernels", "dgcytof.conf": "conf"}

setup(
    package_dir=DIRECTORIES,
    packages=[
        name
        for package, directory in DIRECTORIES.items()
        for name in (
            package,
            *(f"{package}.{sub}" for sub in find_namespace_packages(directory, exclude=["*__pycache__*"])),
        )
    ],
    package_data={"": ["*.yaml", "*.html", "*.css", "*.js", "py.typed"]},
)
