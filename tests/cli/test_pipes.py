"""`-`, named pipes, and finding the input when none is named."""

import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

import replaycli
from replaycli.cli.pipes import Pipes
from tests.support import make_rows, write_rows


@pytest.fixture
def pipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Pipes() as pipes:
        yield pipes


@pytest.fixture
def pipe_in(monkeypatch):
    def pipe_in(data):
        reading_end, writing_end = os.pipe()
        os.write(writing_end, data)
        os.close(writing_end)
        monkeypatch.setattr(sys, "stdin", stack.enter_context(os.fdopen(reading_end)))

    with ExitStack() as stack:
        yield pipe_in


def test_standard_input_is_spooled_once_and_removed(pipes, pipe_in):
    pipe_in(b"data")
    path = pipes.input("-")
    assert path.read_bytes() == b"data"
    assert pipes.renamed(f"{path} is bad") == "standard input is bad"
    with pytest.raises(replaycli.UsageError, match="only one input"):
        pipes.input("-")
    with pytest.raises(replaycli.UsageError, match="give -o"):
        pipes.output(None, path)
    pipes.close()
    assert not path.parent.exists()


def test_empty_standard_input(pipes, pipe_in):
    pipe_in(b"")
    with pytest.raises(replaycli.InputError, match="standard input is empty"):
        pipes.input("-")


def test_a_named_pipe(pipes):
    os.mkfifo("fifo")
    threading.Thread(target=Path("fifo").write_bytes, args=(b"data",), daemon=True).start()
    path = pipes.input("fifo")
    assert (path.read_bytes(), pipes.renamed(str(path))) == (b"data", "fifo")


def test_binary_data_never_meets_a_terminal(pipes, monkeypatch):
    controller, device = os.openpty()
    with os.fdopen(controller, "rb"), os.fdopen(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", terminal)
        patch.setattr(sys, "stdout", terminal)
        for use in (pipes.input, pipes.output):
            with pytest.raises(replaycli.UsageError, match="terminal"):
                use("-")


def test_only_one_output_is_standard_output(pipes):
    pipes.output("-")
    with pytest.raises(replaycli.UsageError, match="only one output"):
        pipes.output("-")


def test_without_a_name_a_pipe_with_data_comes_first(pipes, pipe_in):
    write_rows("a.h5", make_rows())
    pipe_in(b"data")
    assert pipes.inputs_to_look_at(["b.h5"], replaycli.Reporter()) == [Path("b.h5")]
    assert [path.read_bytes() for path in pipes.inputs_to_look_at(None, replaycli.Reporter())] == [b"data"]


def test_without_a_name_or_data_the_folder_s_only_buffer_is_read(pipes, pipe_in):
    def look():
        pipe_in(b"")
        return pipes.inputs_to_look_at(None, reporter)

    reporter = replaycli.Reporter()
    Path("other.h5").write_text("not a buffer")
    with pytest.raises(replaycli.UsageError, match="no replaycli file"):
        look()
    write_rows("a.data", make_rows())
    assert look() == [Path("a.data")]
    assert "a.data" in reporter.notes[0]
    write_rows("b.h5", make_rows())
    with pytest.raises(replaycli.UsageError, match=r"a\.data, b\.h5"):
        look()
