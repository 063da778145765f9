"""Notebooks as tests, on top of nbval. Every pytest run loads this file, so it only declares the options."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ipy_torchenv", "PyTorch notebooks under nbval")
    group.addoption(
        "--torch-device",
        metavar="DEVICE",
        help="Run each notebook on this device, as after `%%torch_device DEVICE`. The run fails if it is missing.",
    )
    group.addoption(
        "--torch-check",
        action="store_true",
        help="Fail the cell after which `%%check_graph` first finds a warning or an error.",
    )
    group.addoption("--torch-check-record", action="store_true", help="As --torch-check, and record every cell.")
    parser.addini("torch_check_ignore", "Rules that fail no cell under --torch-check.", type="args")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.torch_device is not None or config.option.torch_check or config.option.torch_check_record:
        from ipy_torchenv.notebook_tests.cells import CellHooks

        config.pluginmanager.register(CellHooks(config), "ipy_torchenv-cells")
