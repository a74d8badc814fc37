"""Making a saved model another one, by as little as possible."""

import os

from safetensors.torch import load, save


def change_one_row(folder, name="model.embed_tokens.weight"):
    """In place, and with the file's size and time as they were."""
    path = folder / "model.safetensors"
    before, data = path.stat(), path.read_bytes()
    tensors = {key: each.clone() for key, each in load(data).items()}
    tensors[name][7] *= -1
    start, changed = 8 + int.from_bytes(data[:8], "little"), save(tensors)
    path.write_bytes(data[:start] + changed[start - len(data) :])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
