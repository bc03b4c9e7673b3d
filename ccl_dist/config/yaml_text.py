"""YAML read as text: left to itself it takes `1e-3` for a string, `NO` for false and `010` for eight."""

import re
from pathlib import Path
from typing import Any

import yaml

from ccl_dist.errors import UserError
from ccl_dist.storage import check_format, decode_text

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000  # aliases can blow a small file up into billions


def read_yaml(path: Path, newest_format: int) -> dict[str, Any]:
    """The mapping in a file, with every scalar a string or None."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config. Is it a data file?")
    text = decode_text(path.read_bytes(), path)
    # Editors and web pages indent with tabs and no-break spaces, both of which YAML rejects.
    text = re.sub(r"(?m)^[ \t]+|\t+", lambda run: run[0].replace("\t", "  "), text.replace("\xa0", " "))
    content = parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. Write them as `key: value` lines.")
    if str(content.get("format")).isdecimal():
        check_format(int(content["format"]), newest_format, path)
    return content


def parse_yaml(text: str, origin: str) -> Any:
    budget = MAX_VALUES

    def plain(node: yaml.Node) -> Any:
        nonlocal budget
        if (budget := budget - 1) < 0:
            raise UserError(f"{origin} expands to over {MAX_VALUES:,} values. Remove its nested aliases.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = str(plain(key_node)), plain(value_node)
            if key in own:
                raise UserError(f"{origin}, line {key_node.start_mark.line + 1}: {key!r} is set twice. Keep one.")
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key] = value
        return merged | own

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return None if root is None else plain(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{origin}, line {line}: {error.problem}. Check the indentation, and put values that start with "
            "a symbol or hold a colon or backslash in single quotes."
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{origin} is not a YAML config ({error}).") from error
