"""YAML with the meaning that kubectl gives it, so that a file is the same fleet locally and on Kubernetes."""

import re
from typing import IO, Any

import yaml
from yaml.composer import Composer
from yaml.constructor import ConstructorError

# Aliases can make a few lines stand for any number of values.
_MOST_VALUES = 200_000


class _Loader(Composer, yaml.CSafeLoader):
    """libyaml's parser, which reads all JSON, under Python's composer, which deep nesting cannot crash."""

    def __init__(self, stream: IO[bytes]) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ConstructorError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() else number


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# PyYAML alone takes 4e9 for text and 2027-01-03 for a date.
_EXPONENT = ("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_documents(stream: IO[bytes]) -> list[Any]:
    documents = [document for document in yaml.load_all(stream, _Loader) if document is not None]
    values = list(documents)
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > _MOST_VALUES:
            raise OverflowError
    return documents


def dump_documents(documents: list[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=120)
