"""Runs our command in this process, and llama.cpp's programs if they are installed."""

import shutil
import subprocess

import pytest

from fusedops._cli.main import main

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="no llama.cpp")


def fusedops_command(*arguments):
    return main([*map(str, arguments)])


def quantize(*arguments):
    assert fusedops_command("quantize", *arguments) == 0
    return arguments[1]


def llama_cpp(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout
