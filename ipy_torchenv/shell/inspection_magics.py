"""`%check_graph` and `%torch_params`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from IPython.core.magic import Magics, line_magic, magics_class, needs_local_scope, no_var_expand

from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.shell import expressions
from ipy_torchenv.shell.arguments import OUTPUT, QUIET, Option, parse, shown, takes
from ipy_torchenv.shell.refusals import as_usage_errors

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


@magics_class
class InspectionMagics(Magics):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._shell: Any = shell

    @takes(
        "EXPR, ...",
        "Tensors, models, optimizers or objects that hold them. Each is evaluated once.",
        Option("--strict", "Raise CheckFailed if there is a warning or an error."),
        Option("--ignore", "Leave these rules out.", "RULE,RULE"),
        Option("--explain", "Say what a rule detects, with a bad and a good example.", "RULE"),
        OUTPUT,
        QUIET,
    )
    @no_var_expand
    @needs_local_scope
    @line_magic
    def check_graph(self, line: str, local_ns: Mapping[str, Any] | None = None) -> Any:
        """Find out why a model does not learn: the cause, the line and the fix.

        Bare, it checks the whole notebook and the error just raised. Given
        expressions, it reports on those, and for a tensor describes its graph.
        It runs no forward or backward pass, and changes nothing.

        An `error` means that torch raised or will, a `warning` that the code runs
        and is almost surely wrong, and a `hint` that it may be deliberate.

        Examples::

            %check_graph
            %check_graph loss, model --strict
            %check_graph --explain graph-cut
        """
        from ipy_torchenv.api import inspection

        with as_usage_errors():
            variables = expressions.visible(self._shell, local_ns)
            options, text = parse("check_graph", line, variables)
            if options.explain:
                if text or len(options.explain) > 1:
                    raise TorchEnvError("`--explain` takes one rule and no expressions")
                return shown(options, inspection.explain(options.explain[0]))
            ignored = inspection.rule_names(options.ignore or [])
            report = inspection.check_named(expressions.evaluate_all(text, variables), ignored)
            result = shown(options, report)
            if options.strict:
                inspection.require_clean(report, brief=not options.q)
            return result

    @takes("EXPR, ...", "Models, optimizers, tensors or objects that hold them. Each is evaluated once.", OUTPUT, QUIET)
    @no_var_expand
    @needs_local_scope
    @line_magic
    def torch_params(self, line: str, local_ns: Mapping[str, Any] | None = None) -> Any:
        """Show where parameters, buffers and optimizer state are.

        Bare, it shows every model in the notebook. Parts that are alike fold into
        one line. Anything on another device than the rest is marked, also layers in
        a plain list and tensors that are not registered.

        Examples::

            %torch_params
            %torch_params model.encoder, critic
        """
        from ipy_torchenv.api import inspection

        with as_usage_errors():
            variables = expressions.visible(self._shell, local_ns)
            options, text = parse("torch_params", line, variables)
            return shown(options, inspection.params_named(expressions.evaluate_all(text, variables)))
