"""The rules: facts in, findings out. Each has a file in its topic's folder, with its check and two examples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from ipy_torchenv.rules.autograd import (
    backward_twice,
    checkpoint_frozen_input,
    custom_function_data,
    grad_mode_off,
    graph_cut,
    inference_tensor,
    inplace_modification,
    loss_rewrapped,
    non_differentiable_op,
    non_leaf_grad,
    redundant_detach,
)
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence
from ipy_torchenv.rules.devices import default_device, device_mismatch, dtype_mismatch
from ipy_torchenv.rules.losses import double_softmax, loss_broadcast
from ipy_torchenv.rules.memory import graph_leak, memory_held
from ipy_torchenv.rules.models import (
    aliased_snapshot,
    missing_super_init,
    non_leaf_param,
    pyro_stale_store,
    train_eval_mode,
    unregistered_submodule,
    unregistered_tensor,
    wrong_freeze,
)
from ipy_torchenv.rules.training import nan_gradient, param_not_in_optimizer, stale_optimizer, zero_grad


class Rule(Protocol):
    """It may also have `NEEDS`, for evidence that can be missing."""

    SUMMARY: str
    EXPLANATION: str
    BAD: str
    GOOD: str

    def diagnose(self, evidence: Evidence) -> Iterable[Diagnosis]: ...


# Causes come before their symptoms: of two rules that find the same thing, the earlier one reports it.
RULES: Mapping[str, Rule] = {
    "missing-super-init": missing_super_init,
    "unregistered-submodule": unregistered_submodule,
    "unregistered-tensor": unregistered_tensor,
    "wrong-freeze": wrong_freeze,
    "non-leaf-param": non_leaf_param,
    "non-leaf-grad": non_leaf_grad,
    "pyro-stale-store": pyro_stale_store,
    "default-device": default_device,
    "device-mismatch": device_mismatch,
    "dtype-mismatch": dtype_mismatch,
    "inference-tensor": inference_tensor,
    "inplace-modification": inplace_modification,
    "backward-twice": backward_twice,
    "custom-function-data": custom_function_data,
    "checkpoint-frozen-input": checkpoint_frozen_input,
    "loss-rewrapped": loss_rewrapped,
    "grad-mode-off": grad_mode_off,
    "non-differentiable-op": non_differentiable_op,
    "graph-cut": graph_cut,
    "stale-optimizer": stale_optimizer,
    "param-not-in-optimizer": param_not_in_optimizer,
    "nan-gradient": nan_gradient,
    "zero-grad": zero_grad,
    "double-softmax": double_softmax,
    "loss-broadcast": loss_broadcast,
    "train-eval-mode": train_eval_mode,
    "aliased-snapshot": aliased_snapshot,
    "graph-leak": graph_leak,
    "memory-held": memory_held,
    "redundant-detach": redundant_detach,
}
