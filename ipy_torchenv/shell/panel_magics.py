"""`%torch_panel`."""

from __future__ import annotations

from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand

import ipy_torchenv
from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.shell.arguments import OUTPUT, QUIET, parse, shown, takes
from ipy_torchenv.shell.refusals import as_usage_errors


@magics_class
class PanelMagics(Magics):
    @takes(None, "", OUTPUT, QUIET)
    @no_var_expand
    @line_magic
    def torch_panel(self, line: str) -> object:
        """Show the sidebar's view below the cell, for VS Code and Colab.

        It has the device picker, the grad switch, the models, memory and the last
        check, and follows the kernel as cells run. Where there are no widgets, as
        in the terminal and under nbval, it is text.

        Example::

            %torch_panel
        """
        with as_usage_errors():
            options, rest = parse("torch_panel", line)
            if rest:
                raise TorchEnvError(f"`%torch_panel` shows the whole kernel; did you mean `%torch_params {rest}`?")
            return shown(options, ipy_torchenv.torch_panel())
