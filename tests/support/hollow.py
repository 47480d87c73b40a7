"""Checkpoints of any size that take no room: a real header, and holes for the weights."""

import json

from quantship.checkpoint.headers import encode_header


def write_hollow(model, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(encode_header(dict(model.tensors)))
        for name, tensor in model.tensors.items():
            start = file.tell()
            if name.endswith(".weight_shape"):
                shape = model.packed[name.rpartition(".")[0]].shape
                file.write(b"".join(size.to_bytes(8, "little") for size in shape))
            file.seek(start + tensor.size)
        file.truncate()
    return folder
