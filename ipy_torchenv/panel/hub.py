"""Serves every view of this kernel: sends what has changed, and carries out clicks between cells.

Requests may arrive on a subshell's thread, whose torch state is not that of the cells. So all but the memory ticks is
done on the main thread, and only while no cell is open there: a `with no_grad()` around an `await` would undo a click.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ipy_torchenv.api import inspection, namespace, settings
from ipy_torchenv.api.notebook import Notebook
from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.core.guard import guarded
from ipy_torchenv.panel import protocol
from ipy_torchenv.panel.ticker import Ticker
from ipy_torchenv.state import registry

MOST_CLIENTS = 32  # a tab that crashes does not say goodbye


@dataclass(eq=False)
class Client:
    send: Callable[[dict[str, Any]], object]
    watch: protocol.Watch = field(default_factory=protocol.Watch)
    sent: dict[str, Any] = field(default_factory=dict)


class Hub:
    def __init__(self, session: Notebook) -> None:
        self._session = session
        self._clients: dict[object, Client] = {}
        self._requests: deque[tuple[Client, object]] = deque()
        self._sending = threading.RLock()
        self._uses_mps = False
        self._ticker = Ticker(self._send_memory)
        session.observers.append(self)
        registry.on_unload(self._close)

    @classmethod
    def of(cls, session: Notebook) -> Hub:
        """Made when the first view asks, so that a kernel without one pays nothing."""
        return next((each for each in session.observers if isinstance(each, cls)), None) or cls(session)

    def receive(self, key: object, send: Callable[[dict[str, Any]], object], data: object) -> None:
        with self._sending:
            client = self._clients[key] = self._clients.pop(key, Client(send))
            if len(self._clients) > MOST_CLIENTS:
                self._clients.pop(next(iter(self._clients))).send({"type": "closed"})
        self._requests.append((client, data))
        if threading.current_thread() is threading.main_thread():
            self._serve()
        else:
            self._session.on_main_thread(self._serve)

    def forget(self, key: object) -> None:
        with self._sending:
            self._clients.pop(key, None)

    def before_cell(self) -> None:
        self._serve()
        if self._clients:
            self._ticker.resume()

    def after_cell(self) -> None:
        self._ticker.pause()
        self._serve()
        self._publish(scan=True)

    def after_callback(self) -> None:
        """A widget's callback may switch the device too. There may be many of them, so nothing is scanned."""
        self._publish(scan=False)

    def _close(self) -> None:
        self._ticker.end()
        self._session.observers.remove(self)
        while self._clients:
            self._clients.popitem()[1].send({"type": "closed"})

    @guarded
    def _serve(self) -> None:
        while self._requests and not self._session.runs_a_cell():
            client, data = self._requests.popleft()
            error = None
            try:
                request = protocol.parse(data)
                if isinstance(request, protocol.Watch):
                    client.watch = request
                    client.sent.pop("models", None)  # the view waits for them, changed or not
                    self._publish(scan=True, only=client)
                    continue
                self._act(request)
            except TorchEnvError as refusal:
                error = str(refusal)
            except Exception as failure:  # the view must not wait for ever
                error = f"{type(failure).__name__}: {failure}"
            client.send({"type": "done", "id": protocol.id_of(data), "error": error})

    def _act(self, action: protocol.Action) -> None:
        with self._session.acting_as("the panel"):
            if action.settings is None:
                inspection.check_named({})
            else:
                settings.set_env(**action.settings)
        self._publish(scan=False)

    @guarded
    def _publish(self, *, scan: bool, only: Client | None = None) -> None:
        clients = [only] if only else list(self._clients.values())
        if not clients or self._session.ledger is None:
            for client in clients:
                self._send(client, {"settings": None})
            return
        from ipy_torchenv.panel import contents

        shared = {"settings": contents.settings()}
        self._uses_mps |= shared["settings"]["device"]["value"].startswith("mps")
        models = self._models([client for client in clients if scan and client.watch.visible])
        for client in clients:
            state: dict[str, Any] = dict(shared)
            if client.watch.visible:
                state["check"] = contents.check(self._session.last_check, self._session.finished_cells())
            if client in models:
                state |= {"models": models[client], "memory": self._memory()}
            self._send(client, state)

    def _models(self, clients: list[Client]) -> dict[Client, dict[str, Any]]:
        if not clients:
            return {}
        from ipy_torchenv.panel import tree
        from ipy_torchenv.probe import memory, outline

        variables = namespace.variables(None)
        with outline.of_models(variables, namespace.loop_variables()) as seen:
            on_mps = (each.device.startswith("mps") for model in seen.models() for each in seen.held_by(model))
            self._uses_mps = self._uses_mps or any(on_mps) or memory.any_on_mps(variables.values())
            return {client: tree.models(seen, client.watch.open) for client in clients}

    @guarded
    def _send_memory(self) -> None:
        # Also to a hidden view: its request to be served would wait behind the very cell that its user wants to watch.
        if self._session.ledger is not None:
            memory = self._memory()
            for client in list(self._clients.values()):
                self._send(client, {"memory": memory})

    def _memory(self) -> list[dict[str, Any]]:
        from ipy_torchenv.probe.memory import usage

        return [each._asdict() for each in usage(with_mps=self._uses_mps)]

    def _send(self, client: Client, state: dict[str, Any]) -> None:
        with self._sending:
            changed = {
                key: value for key, value in state.items() if key not in client.sent or client.sent[key] != value
            }
            if changed and client in self._clients.values():
                client.send({"type": "state", "version": protocol.VERSION, "state": changed})
                client.sent.update(changed)
