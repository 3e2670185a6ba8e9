"""Reads a report's data back, as its page does."""

import base64
import io
import json
import re

import numpy as np
from PIL import Image


def data_in(path):
    found = re.findall(r'<script type="application/json" id="([\w-]+)">(.*?)</script>', path.read_text("utf-8"))
    return {name: json.loads(text) for name, text in found}


def unpacked(text):
    kind, _, data = text.partition(":")
    return np.frombuffer(base64.b64decode(data), f"<{kind}")


def table_of(file):
    return {name: unpacked(text) for name, text in file["table"]["numbers"].items()}


def frames_of(camera):
    strips = np.concatenate([np.asarray(Image.open(io.BytesIO(base64.b64decode(own)))) for own in camera["strips"]])
    return strips.reshape(camera["frames"], camera["pitch"], *strips.shape[1:])[:, : camera["height"]]
