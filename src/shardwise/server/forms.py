"""Reading a multipart form from a request's body, in memory."""

from typing import Any

from python_multipart import create_form_parser
from python_multipart.exceptions import FormParserError

from shardwise.server import limits
from shardwise.server.api_error import ApiError

_NOT_A_FORM = "The body must be a whole form, sent with Content-Type: multipart/form-data."
_SLICE_BYTES = 128 << 10


def read_form(content_type: str, raw: bytearray) -> dict[str, Any]:
    """A file is bytes, and a name that ends in [] has a list. It empties `raw`. Call it in a thread."""
    fields: dict[str, Any] = {}
    parts, has_ended = 0, False

    def add(name: bytes | None, value: str | bytes) -> None:
        nonlocal parts
        if (parts := parts + 1) > limits.FORM_FIELDS:
            raise ApiError(400, f"The form is over the limit of {limits.FORM_FIELDS} fields.")
        if (key := (name or b"").decode()).endswith("[]"):
            fields.setdefault(key, []).append(value)
        elif fields.setdefault(key, value) is not value:
            raise ApiError(400, f"The form has {key[:200]} more than once.", key[:200])

    def end() -> None:
        nonlocal has_ended
        has_ended = True

    if not content_type.lower().startswith("multipart/form-data"):
        raise ApiError(400, _NOT_A_FORM)
    try:
        parser = create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, (field.value or b"").decode()),
            lambda file: add(file.field_name, file.file_object.getvalue()),  # type: ignore[union-attr]
            {"MAX_MEMORY_FILE_SIZE": limits.BODY_BYTES},
        )
        parser.on_end = end
        for start in range(0, len(raw), _SLICE_BYTES):
            parser.write(bytes(raw[start : start + _SLICE_BYTES]))
    except (FormParserError, ValueError):
        raise ApiError(400, _NOT_A_FORM) from None
    finally:
        raw.clear()
    if not has_ended:
        raise ApiError(400, _NOT_A_FORM)
    return fields
