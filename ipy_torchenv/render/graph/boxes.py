"""Makes the boxes and edges of a picture from a trace, and marks what is wrong where it is."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ipy_torchenv.core.facts import Facts, Module, Tensor, Thing
from ipy_torchenv.core.findings import Finding
from ipy_torchenv.core.picture import Box, Edge, Leaf, Mark, PictureData, Tone
from ipy_torchenv.core.trace import Op, Trace
from ipy_torchenv.core.wording import count, listing, quoted, size
from ipy_torchenv.render.graph import calls, labels, opening, parts
from ipy_torchenv.render.graph.opening import MOST_BOXES, Opening, View
from ipy_torchenv.render.graph.parts import Part

MOST_LOOSE = 6
MOST_EDGES = 200
_MOST_NAMED_LAYERS = 8
_MOST_NAMES = 3


class Scene(NamedTuple):
    title: Sequence[str]  # the expressions that are drawn
    facts: Facts
    trace: Trace
    view: View
    unreached: Sequence[Thing]
    frozen: Sequence[Thing]
    findings: Sequence[Finding]
    skipped: Sequence[str]


def picture(scene: Scene) -> PictureData:
    return _Drawer(scene).picture()


class _Drawer:
    def __init__(self, scene: Scene) -> None:
        self._scene, trace = scene, scene.trace
        subjects = {name for finding in scene.findings for name in finding.subjects}
        self._blamed = {thing.name: thing for thing in scene.facts.things if thing.name in subjects}
        self._ops = calls.without_views_of_weights(trace.ops)
        weights = [each for each in self._blamed.values() if not isinstance(each, Tensor) or each.is_leaf]
        singled_out = {*scene.view.focus, *scene.view.wrt, *weights}
        self._parts = parts.fold(self._ops, calls.paths(self._ops, scene.facts.models), singled_out)
        self._opening = Opening(self._parts, scene.view, self._blamed.values())
        self._keys = itertools.count()
        self._key_of: dict[Op, int] = {}
        self._is_partly_freed = opening.is_partly_freed(self._ops)
        weighty = [part for part in self._opening.closed() if part.leaves]
        self._names_weights = len(weighty) <= _MOST_NAMED_LAYERS and all(map(_is_simple, weighty))

    def picture(self) -> PictureData:
        scene, trace = self._scene, self._scene.trace
        drawn = self._boxes(self._parts, scene.findings)
        without_graph = [self._without_graph(root) for root in trace.roots if root.graph is None][:MOST_LOOSE]
        loose, more_loose = self._loose()
        edges = self._edges()
        devices = sorted({device for box in (*drawn, *without_graph, *loose) for device in box.devices})
        devices = sorted({*devices, *(leaf.device for leaf in trace.leaves)})
        notes = [*self._outlook(), *self._folding(drawn), *more_loose, *(f"skipped: {each}" for each in scene.skipped)]
        if len(edges) > MOST_EDGES:
            notes.append(f"Left out: the {len(edges) - MOST_EDGES:,} longest arrows.")
            edges = sorted(sorted(edges, key=lambda edge: abs(edge.target - edge.source))[:MOST_EDGES])
        return PictureData(
            *(self._headline(), (*drawn, *without_graph, *loose), tuple(edges), tuple(devices)),
            *(trace.nodes, trace.saved_bytes, tuple(notes), tuple(scene.findings)),
        )

    def _boxes(self, siblings: Iterable[Part], findings: Sequence[Finding]) -> list[Box]:
        return [self._box(part, findings) for part in opening.wanted(siblings)]

    def _box(self, part: Part, findings: Sequence[Finding]) -> Box:
        key, is_open = next(self._keys), part in self._opening.opened
        own = [
            each
            for each in findings
            if self._concerns(each, part.modules if is_open else [*part.leaves, *part.results])
        ]
        children = self._boxes(part.children, [each for each in findings if each not in own]) if is_open else []
        if not is_open:
            self._key_of.update(dict.fromkeys(part.ops, key))
        kinds: dict[str, Any] = {"module": "module", "steps": "repeat", "stack": "repeat", "stretch": "repeat"}
        last = max(part.ops, key=lambda op: op.place)
        alike = [op for op in part.ops if op is last or (op.kind, op.shape) == (last.kind, last.shape)]
        final = {each for op in alike for each in op.results}
        wanted = [op for op in part.ops if op.is_wanted]
        return Box(
            key,
            kinds.get(part.kind, "copy" if calls.is_copy(part.ops[0]) else "ops"),
            labels.title(part),
            labels.contents(part) if part.modules or not is_open else "",
            () if is_open else _few(labels.ranges(each for each in part.results if each in final)),
            () if is_open else _few(labels.ranges(each for each in part.results if each not in final)),
            last.shape,
            tuple(sorted({op.device for op in part.ops})),
            sum(op.nodes for op in wanted),
            len(part.leaves),
            () if is_open else self._leaves(part),
            sum(op.saved_bytes for op in wanted),
            any(op.freed for op in wanted),
            (*([] if is_open else self._faults(part)), *map(_mark, own)),
            tuple(children),
        )

    def _leaves(self, part: Part) -> tuple[Leaf, ...]:
        """By name if there is room, and always those that no module's name covers."""
        asked = {*self._scene.view.wrt, *self._scene.view.focus}
        is_named = self._names_weights or not asked.isdisjoint(part.leaves)
        if not (is_named or any(not isinstance(leaf.parent, Module) for leaf in part.leaves)):
            return ()
        groups: dict[object, list[Tensor]] = {}
        for leaf in sorted(part.leaves, key=lambda leaf: (leaf not in asked, leaf.bit)):
            groups.setdefault((parts.pattern(leaf.name), leaf.shape, leaf.device), []).append(leaf)
        found = [Leaf(_name(group), group[0].shape, group[0].device) for group in groups.values()]
        rest = sum(map(len, list(groups.values())[_MOST_NAMES + 1 :]))
        return (*found[: _MOST_NAMES + 1], *([Leaf(f"and {rest:,} more", None, found[-1].device)] if rest else []))

    def _faults(self, part: Part) -> list[Mark]:
        marks = []
        if found := next((op for op in part.ops if op.overwritten), None):
            assert found.overwritten
            tensor = found.overwritten.tensor
            what = (
                labels.clipped(tensor.name)
                if tensor and tensor.name
                else f"a {labels.shape(found.overwritten.shape)} tensor"
            )
            marks.append(Mark("error", f"overwritten: {what}, which {found.kind} saved"))
        if self._is_partly_freed and any(op.freed for op in part.ops):
            marks.append(Mark("error", "freed by an earlier backward"))
        return marks

    def _concerns(self, finding: Finding, things: Iterable[Thing]) -> bool:
        blamed = {self._blamed[name] for name in finding.subjects if name in self._blamed}
        return bool(blamed) and any(not blamed.isdisjoint(thing.lineage()) for thing in things)

    def _edges(self) -> list[Edge]:
        key_of = self._key_of
        drawn = [op for op in self._ops if op in key_of]
        visit = {op: number for number, (_, run) in enumerate(itertools.groupby(drawn, key_of.get)) for op in run}
        found = {
            Edge(key_of[source], key_of[op], key_of[source] >= key_of[op], source.device != op.device)
            for op in drawn
            for source in op.inputs
            if source in key_of and source.is_wanted and visit[source] != visit[op]
        }
        return sorted(found)

    def _without_graph(self, root: Tensor) -> Box:
        mark = (
            Mark("warning" if self._scene.unreached else "plain", "a leaf: its backward reaches nothing else")
            if root.requires_grad
            else Mark("error", "no graph: it does not require grad")
        )
        return Box(
            next(self._keys),
            "loose",
            labels.clipped(root.name),
            shape=root.shape,
            devices=(root.device,),
            marks=(mark,),
        )

    def _loose(self) -> tuple[list[Box], list[str]]:
        scene = self._scene
        reached = {each for leaf in scene.trace.leaves for each in leaf.lineage()}
        groups: dict[tuple[object, bool], list[Thing]] = {}
        for is_frozen, things in ((False, scene.unreached), (True, scene.frozen)):
            for thing in things:
                groups.setdefault(((parts.pattern(thing.name), thing.type_name), is_frozen), []).append(thing)
        boxes = []
        for (_, is_frozen), things in groups.items():
            tensors = _parameters(things)
            own = [each for each in scene.findings if self._concerns(each, tensors)]
            # A whole model that is not reached is usual, as in a GAN.
            is_odd = bool(own) or (not is_frozen and not reached.isdisjoint(things[0].lineage()))
            text = "frozen: no gradient" if is_frozen else f"not reached from {listing(scene.title)}: no gradient"
            tone: Tone = "warning" if is_odd else "plain"
            single = things[0] if isinstance(things[0], Tensor) else None
            boxes.append(
                Box(
                    *(next(self._keys), "loose", labels.all_of(things), "" if single else things[0].type_name),
                    shape=single.shape if single else None,
                    devices=tuple(sorted({each.device for each in tensors})),
                    parameters=0 if single and len(things) == 1 else len(tensors),
                    marks=(Mark(tone, labels.clipped(text)), *map(_mark, own)),
                )
            )
        boxes.sort(key=lambda box: box.marks[0].tone == "plain")
        rest = sum(box.parameters or 1 for box in boxes[MOST_LOOSE:])
        return boxes[:MOST_LOOSE], [f"Left out: {rest:,} more parameters that get no gradient."] * bool(rest)

    def _headline(self) -> str:
        trace, names = self._scene.trace, quoted(list(map(labels.clipped, self._scene.title)))
        if not trace.nodes:
            return f"{names}: no graph"
        devices = listing(sorted({op.device for op in self._ops}), 8)
        saved = "" if trace.saved_bytes is None else f", {size(trace.saved_bytes)} saved for backward"
        if any(op.freed for op in self._ops) and not self._is_partly_freed:
            saved = "; a backward has freed what it saved"
        ops = count(trace.nodes - len(trace.leaves), "op")
        return f"{names}: {ops} and {count(len(trace.leaves), 'parameter')} on {devices}{saved}"

    def _outlook(self) -> list[str]:
        changed = [op.overwritten.tensor for op in self._ops if op.overwritten]
        cause = ", as by an optimizer's step" * all(each and each.trainable for each in changed)
        return [f"Backward cannot run: what is marked was changed in place after the forward pass{cause}."] * bool(
            changed
        )

    def _folding(self, drawn: Sequence[Box]) -> list[str]:
        closed = [each for box in drawn for each in box.within() if not each.children]
        folded = [box.ops for box in closed if box.ops > 1]
        notes = []
        if folded:
            how = f"No more than {MOST_BOXES} boxes are drawn; `--focus` opens a part."
            how = how if self._opening.is_capped else "`--depth` and `--focus` open them."
            notes.append(
                f"{sum(folded):,} ops are folded into {len(folded)} {'box' if len(folded) == 1 else 'boxes'}. {how}"
            )
        if left_out := sum(op.nodes for op in self._ops if not op.is_wanted):
            wrt = quoted([labels.clipped(each.name) for each in self._scene.view.wrt])
            notes.append(f"Left out: {count(left_out, 'op')} that no gradient passes on its way to {wrt}.")
        return notes


def _is_simple(part: Part) -> bool:
    return part.kind in ("op", "run") or part.is_layer


def _parameters(things: Iterable[Thing]) -> list[Tensor]:
    return [
        each
        for thing in things
        for each in (thing.all_parameters if isinstance(thing, Module) else thing.contents(Tensor))
    ]


def _name(alike: Sequence[Tensor]) -> str:
    return labels.all_of(alike) or "a leaf without a name" + f" ×{len(alike):,}" * (len(alike) > 1)


def _few(names: list[str]) -> tuple[str, ...]:
    return tuple(
        names if len(names) <= _MOST_NAMES else [f"{len(names) - _MOST_NAMES + 1:,} more", *names[1 - _MOST_NAMES :]]
    )


def _mark(finding: Finding) -> Mark:
    return Mark(finding.severity, f"{finding.severity}[{finding.rule}]")
