"""The log that the engine server writes, and the wire beside it."""

import os
import socket

import pytest

from conformance.process.log import Reader, Writer
from conformance.process.wire import Wire


def test_entries_are_read_once_and_in_order_as_the_file_grows(tmp_path):
    reader = Reader(tmp_path / "log")
    reader.begin_anew("an engine")
    writer, entries = Writer(reader.descriptor), [0, ("add", "a"), "x" * 200_000, 2]
    for _ in range(2):
        for entry in entries:
            writer.append(entry)
        assert list(reader.new_entries()) == entries
    assert list(Reader(tmp_path / "log").new_entries()) == ["an engine", *entries * 2]
    reader.begin_anew("another")
    writer.append(1)
    assert list(Reader(tmp_path / "log").new_entries()) == ["another", 1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_what_a_killed_process_has_logged_is_there(tmp_path):
    reader = Reader(tmp_path / "log")
    reader.begin_anew(None)
    if not (child := os.fork()):
        Writer(reader.descriptor).append("about to step")
        os.kill(os.getpid(), 9)
    os.waitpid(child, 0)
    assert list(reader.new_entries()) == ["about to step"]


def test_messages_that_arrive_together_are_told_apart():
    one, other = socket.socketpair()
    with one, other:
        sender, receiver = Wire(one), Wire(other)
        sender.send("ahead")
        sender.send("and then")
        assert [receiver.receive(), receiver.receive()] == ["ahead", "and then"]
