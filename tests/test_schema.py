import numpy as np

from replaycli.schema import Field, next_partners


def test_next_fields_find_their_partners_at_any_depth():
    vector, number = Field(np.dtype("f4"), (3,)), Field(np.dtype("f4"))
    names = ["observations/x", "next_observations/x", "memory", "next_memory", "infos/h", "infos/next_h", "next_alone"]
    fields = dict.fromkeys(names, vector) | {"goal": vector, "next_goal": number, "known": number, "next_known": number}
    assert next_partners(fields) == {
        "observations/x": "next_observations/x",
        "memory": "next_memory",
        "infos/h": "infos/next_h",
    }
