"""The safetensors file around a fit's tree and arrays: its version and its checksum."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.numpy

from ppl_mlp.io.writing import replacing
from ppl_mlp.storage.codec import Arrays
from ppl_mlp.storage.migrations import VERSION

FORMAT = "ppl_mlp.fit"


def write_container(path: Path, tree: Any, arrays: Arrays) -> None:
    text = json.dumps(tree, allow_nan=False)
    about = {
        "format": FORMAT,
        "version": str(VERSION),
        "written_by": version("ppl-mlp"),
        "fit": text,
        "sha256": _checksum(str(VERSION), text, arrays),
    }
    with replacing(path) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, about))


def read_container(path: Path) -> tuple[int, str, Arrays]:
    """Return the file's format version, the JSON text of its tree, and its arrays."""
    try:
        path.open("rb").close()
        with safetensors.safe_open(path, "np") as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise ValueError(f"{path} holds arrays, but is not a fit that ppl_mlp saved.")
            arrays = {key: file.get_tensor(key) for key in file.offset_keys()}
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from error
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a fit that ppl_mlp saved, or is truncated ({error})."
        ) from error
    number, text = about.get("version", ""), about.get("fit", "")
    if number.isdecimal() and int(number) > VERSION:
        raise ValueError(
            f"{path} is in format version {number}, from ppl-mlp {about.get('written_by')}, and "
            f"this release reads up to {VERSION}. Upgrade ppl-mlp."
        )
    unchecked = number == "1" and "sha256" not in about
    if not unchecked and about.get("sha256") != _checksum(number, text, arrays):
        raise ValueError(
            f"{path} is damaged: its checksum does not match. Copy it again, or refit."
        )
    return int(number), text, arrays


def _checksum(number: str, text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(f"{number}\n{text}".encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"\n{key} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
