"""Generated buffers, against the truth: none is misread, few are refused, and a refusal offers the right command."""

import pytest

import replaycli
from tests.homemade import commands_in, converted, save
from tests.sources.detection.population import Buffer
from tests.support import run

BUFFERS = 200


@pytest.mark.campaign
def test_none_is_misread_and_nearly_all_are_read(tmp_path):
    refused = []
    for buffer in map(Buffer.numbered, range(BUFFERS)):
        try:
            rows, _ = converted(save(tmp_path, buffer.value()))
        except replaycli.LayoutError as refusal:
            refused.append(buffer)
            faults = []
            for command in commands_in(refusal):
                assert run(*command).exit_code == 0, command
                with replaycli.open(tmp_path / "converted.h5") as result:
                    faults.append(buffer.fault_in(result[:]))
            assert None in faults, buffer
        else:
            assert buffer.fault_in(rows) is None, buffer
    assert len(refused) <= 0.03 * BUFFERS, refused


@pytest.mark.sweep(1)
@pytest.mark.parametrize("number", range(BUFFERS, BUFFERS + 30))
def test_a_saved_layout_gives_the_same_checksum(tmp_path, number):
    source, layout = save(tmp_path, Buffer.numbered(number).value()), tmp_path / "saved.layout"
    try:
        replaycli.convert(source, tmp_path / "first.h5", save_layout=layout)
    except replaycli.LayoutError as refusal:
        # The layout of a refusal is that of its first command.
        assert run(*commands_in(refusal)[0]).exit_code == 0
    second = replaycli.convert(source, tmp_path / "second.h5", layout=layout)
    with replaycli.open(tmp_path / "first.h5") as first:
        assert first.metadata.history[-1]["checksum"] == second.written.checksum
