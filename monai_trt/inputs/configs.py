"""Config files as editors save them: with a byte-order mark, in UTF-16, and whatever the locale is."""

import json
from pathlib import Path
from typing import Any

import yaml
from monai.utils.misc import CheckKeyDuplicatesYamlLoader, check_key_duplicates

from monai_trt.values import TOO_DEEP, check_extent

MAX_JSON_MIB = 32
MAX_YAML_MIB = 4  # its parser is a hundred times slower


class UnreadableConfig(Exception):
    """The message names the file and the cause."""


def read_config(file: Path) -> dict[Any, Any]:
    """The keys and values of a file, which is YAML if its name says so and else JSON."""
    try:
        if file.suffix.lower() in (".yaml", ".yml"):
            content = yaml.load(_text(file, MAX_YAML_MIB), CheckKeyDuplicatesYamlLoader)  # a SafeLoader
        else:
            content = json.loads(_text(file, MAX_JSON_MIB), object_pairs_hook=check_key_duplicates)
        check_extent(content)
        if isinstance(content, dict):
            return content
        cause = "it holds no keys and values"
    except OSError as error:
        cause = str(error.strerror)
    except RecursionError:
        cause = TOO_DEEP
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not UTF-8 text. Save the file as UTF-8"
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}"
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "it"
        cause = f"{where} is not valid YAML: {error.problem}"
    except (yaml.YAMLError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
    raise UnreadableConfig(f"cannot read {file}: {cause}")


def _text(file: Path, max_mib: int) -> str:
    with file.open("rb") as stream:
        data = stream.read(max_mib * 2**20 + 1)
    if len(data) > max_mib * 2**20:
        raise ValueError(f"it is larger than the limit of {max_mib} MiB. Keep long lists in files of their own")
    return data.decode(json.detect_encoding(data))  # YAML marks its encodings as JSON does
