"""pyproject.toml can find packages or map a folder into one, but not both."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["fewkeys*"]), "fewkeys.model_cards"],
    package_dir={"fewkeys.model_cards": "model_cards"},
    package_data={"fewkeys.model_cards": ["*.md"]},
)
