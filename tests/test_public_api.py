"""What is public is a promise. See docs/development.md."""

import importlib
import operator
import typing

import pytest

import tinyflux
from tools import public_api


def test_public_names_and_signatures_are_those_of_the_snapshot():
    assert public_api.listing().splitlines() == public_api.SNAPSHOT.read_text().splitlines()


def test_every_public_function_and_class_has_a_docstring():
    undocumented = [
        name
        for module in public_api.MODULES
        for name, value in public_api.members(module)
        if name.count(".") == module.count(".") + 1
        and callable(value)
        and not value.__doc__
        and not typing.get_origin(value)
    ]
    assert undocumented == []


@pytest.mark.parametrize("name", list(filter(None, public_api.MODULES)))
def test_each_namespace_can_be_imported_by_its_name(name):
    assert importlib.import_module(f"tinyflux.{name}") is operator.attrgetter(name)(tinyflux)
