"""The ways in which a record comes to be unreadable."""

import json

DAMAGES = ("missing", "empty", "cut off", "zeros", "no keys", "no object", "newer")


def damage(path, how, whole=None):
    whole = whole or path.read_bytes()
    if how == "missing":
        path.unlink()
    elif how == "newer":
        path.write_text(json.dumps(json.loads(whole) | {"version": 99}))
    else:
        fixed = {"empty": b"", "no keys": b"{}", "no object": b"[]"}
        path.write_bytes((fixed | {"cut off": whole[: len(whole) // 2], "zeros": bytes(len(whole))})[how])
