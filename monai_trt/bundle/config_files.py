"""Config files as editors save them: with a byte-order mark, in UTF-16, and whatever the locale is."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml
from monai.bundle import ConfigParser
from monai.utils.misc import CheckKeyDuplicatesYamlLoader, check_key_duplicates

from monai_trt.bundle.errors import BundleError


@contextmanager
def tolerant_reading() -> Iterator[None]:
    """Configs, metadata, `args_file` and `%file` macros are all read by this one method of MONAI's."""
    with patch.object(ConfigParser, "load_config_file", staticmethod(read_config)):
        yield


def read_config(filepath: str | os.PathLike[str]) -> Any:
    if not filepath:
        return {}
    file = Path(filepath)
    try:
        content = _parse(_decode(file.read_bytes()), file.suffix.lower())
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not UTF-8 text. Save the file as UTF-8"
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}"
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "it"
        cause = f"{where} is not valid YAML: {error.problem}"
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
    else:
        return content
    raise BundleError(f"cannot read {file}: {cause}")


def _decode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data))  # YAML marks its encodings as JSON does


def _parse(text: str, suffix: str) -> Any:
    if suffix not in (".json", ".yaml", ".yml"):
        raise ValueError("a config's name must end in .json, .yaml or .yml")
    if suffix == ".json":
        content = json.loads(text, object_pairs_hook=check_key_duplicates)
    else:
        content = yaml.load(text, CheckKeyDuplicatesYamlLoader)  # a SafeLoader
    if not isinstance(content, dict):
        raise ValueError("it holds no keys and values")
    return content
