"""Reads graphs/*.yaml, and keeps the nodes that one Problem needs."""

import functools
from typing import Any, NamedTuple

import yaml

from cudnn_srelu.problem import ROLES, Problem
from cudnn_srelu.resources import data_folder

HOST_ALPHA = "host_alpha"  # the float that every launch is given; the only input that is not in `Tensors`
OUTPUTS = ("c", "d", "sfd", "amax", "dprob")
UIDS = {name: uid for uid, name in enumerate((*ROLES, HOST_ALPHA), start=1)}


class Node(NamedTuple):
    name: str
    op: str  # a method of cudnn.pygraph
    inputs: tuple[str, ...]
    mode: str | None = None  # of a reduction


class Fusion(NamedTuple):
    nodes: list[Node]
    outputs: dict[str, str]  # the node that fills each output tensor; a quantizer fills `sfd` besides


def tensor_names(problem: Problem) -> list[str]:
    return problem.roles


def fusion_of(problem: Problem) -> Fusion:
    listed = _read("gemm_dsrelu" if problem.backward else "gemm_srelu")
    values = {name: name for name in (*tensor_names(problem), HOST_ALPHA)}
    facts = {*values, problem.activation, "contiguous" if problem.grouping == "contiguous" else "dense"}
    nodes = []
    for name, entry in listed["nodes"].items():
        if all(each in values for each in entry["in"]) and ("when" not in entry or entry["when"] in facts):
            nodes.append(Node(name, entry["op"], tuple(values[each] for each in entry["in"]), entry.get("mode")))
            values[name] = name
        else:
            values[name] = values[entry["in"][0]]
    outputs = {tensor: values[node] for tensor, node in listed["outputs"].items() if tensor in facts}

    needed = set(outputs.values())
    for node in reversed(nodes):
        if node.name in needed:
            needed.update(node.inputs)
    return Fusion([node for node in nodes if node.name in needed], outputs)


def describe(problem: Problem) -> list[str]:
    """The graph's nodes, a line each, with the tensors that they fill."""
    fusion = fusion_of(problem)
    lines = []
    for node in fusion.nodes:
        filled = [tensor for tensor, source in fusion.outputs.items() if source == node.name]
        filled += ["sfd"] * (node.op == "block_scale_quantize")
        line = f"{node.name} = {node.op}({', '.join(filter(None, [*node.inputs, node.mode]))})"
        lines.append(f"{line} -> {', '.join(filled)}" if filled else line)
    return lines


@functools.cache
def _read(name: str) -> dict[str, Any]:
    return yaml.safe_load((data_folder("graphs") / f"{name}.yaml").read_text(encoding="utf-8"))
