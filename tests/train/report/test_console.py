import logging
import os
import unicodedata
from contextlib import redirect_stdout

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8dist_train.cli import main
from fp8dist_train.report.console import logging_to, printable

from ..runs import tiny_arguments

CODES, ESCAPED = "\x1b[2J\r\x9b\u202e", r"\x1b[2J\r\x9b\u202e"


@given(st.text(st.characters(categories=["Cc", "Cs", "L"])))
def test_no_control_code_but_tab_and_newline_gets_through(text):
    assert {code for code in printable(text) if unicodedata.category(code)[0] == "C"} <= set("\t\n")


def test_ordinary_text_is_left_alone():
    text = "C:\\runs\\é 模型 \u0645\u06cc\u200c\u062e 50% $x\tend\n"
    assert printable(text) == text


def test_a_name_cannot_pose_as_a_line_of_the_log(capsys):
    with logging_to(None, rank=0):
        logging.getLogger("fp8dist_train.data").info("Reading %s", "a\n12:00:00 Finished")
    assert capsys.readouterr().out.splitlines()[1] == "  12:00:00 Finished"


def test_a_console_that_has_gone_is_no_error(capsys):
    reader, writer = os.pipe()
    os.close(reader)
    # Closing the file flushes it, as Python does on its way out.
    with open(writer, "w") as console, redirect_stdout(console), logging_to(None, rank=0):
        logging.getLogger("fp8dist_train.trainer").info("Stopped by a signal")
    assert not capsys.readouterr().err


def test_every_command_escapes_the_names_that_it_prints(tmp_path, capsys):
    run_dir = tmp_path / CODES

    def shown(status, *arguments):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    with pytest.raises(SystemExit):
        main([f"--={CODES}"])
    for text in (
        capsys.readouterr().err,
        shown(0, "train", *tiny_arguments(run_dir, training__steps=1)),
        (run_dir / "train.log").read_text(),
        shown(0, "export", run_dir, run_dir / "out"),
        shown(0, "plot", run_dir),
        shown(2, "train", CODES),
        shown(2, "train", "debug", f"--run.{CODES}", "1"),
    ):
        assert ESCAPED in text
        assert set(text).isdisjoint("\x1b\r\x9b\u202e")
