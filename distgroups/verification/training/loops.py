"""How long the script's training loop will run, as its source and its variables say.

Only plain names, attributes and arithmetic are worked out, so none of the script's code runs, but for the length of a
data loader. What cannot be read gives no answer.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from distgroups.backends.hooks.framework_steps import steps_of_framework
from distgroups.backends.upstream import imported_class
from distgroups.base import call_sites
from distgroups.base.call_sites import Line

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
}
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_STEADY_CONDITION = re.compile(r"%|sync|skip|accum|boundary|is not None$|^[\w.]*sched\w*$")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)

Loop = ast.For | ast.While
Variables = Mapping[str, Any]


class _Unreadable(Exception):
    pass


class Progress(NamedTuple):
    """The loops around a step, at one moment."""

    iterations: float  # of the innermost, in all. It is infinite for a `while`.
    counter: float  # it goes up by 1 in each of those
    gaps: dict[Line, float]  # for each condition that ends a loop, how far its two sides are apart


def read_progress(outside: Sequence[Line], passes: int) -> Progress | None:
    """Of the loops on the stack that do not go through the call site `outside` again.

    `passes` counts the backward passes, which stand for the iterations of a loop that has no index.
    """
    steps = steps_of_framework()
    if steps is not None:
        return Progress(steps.planned, steps.taken, {})
    iterations, counter, gaps = 1.0, None, {}
    try:
        for loop, frame in _loops_on_stack(outside):
            variables = frame.f_globals | call_sites.variables_of(frame)
            for test in _exit_tests(loop):
                gaps[Line(frame.f_code.co_filename, test.lineno)] = _gap(test, variables)
            if counter is None:
                counter = _counter(loop, variables, passes)
                iterations = _length(loop.iter, variables) if isinstance(loop, ast.For) else math.inf
            else:
                iterations *= _rounds(loop, variables)
    except _Unreadable:
        return None
    return None if counter is None else Progress(iterations, counter, gaps)


def keeps_pace(call_site: Sequence[Line]) -> bool:
    """Whether a call in a loop will go on as it began, unlike ``if step < 100: scheduler.step()``."""
    in_loops = [number for number, line in enumerate(call_site) if _loops_around(line)]
    for line in call_site[: max(in_loops, default=-1) + 1]:
        nodes = _nodes_around(line)
        if _loops_around(line):
            nodes = nodes[nodes.index(_loops_around(line)[0]) :]
        else:
            returns = [node for scope in nodes[:1] for node in ast.walk(scope) if isinstance(node, ast.Return)]
            if any(node.lineno < line.number for node in returns):
                return False
        tests = [ast.unparse(node.test) for node in nodes if isinstance(node, ast.If | ast.IfExp)]
        if not all(_STEADY_CONDITION.search(test) for test in tests):
            return False
    return True


def written_out_items(line: Line) -> int | None:
    """How many items the loop around the line lists one by one, as in ``for images in (real, fake):``."""
    items = [loop.iter for loop in _loops_around(line)[-1:] if isinstance(loop, ast.For)]
    return next((len(one.elts) for one in items if isinstance(one, ast.Tuple | ast.List)), None)


def final_value(earlier: Progress, later: Progress, earlier_value: int, later_value: int) -> float | None:
    """Where something that has kept pace with the loops will be when they end, at the least."""
    advance = later_value - earlier_value
    if advance <= 0 or later.counter <= earlier.counter or earlier.gaps.keys() != later.gaps.keys():
        return None
    ends = [later.iterations * advance / (later.counter - earlier.counter)]
    for line, gap in later.gaps.items():
        closed = earlier.gaps[line] - gap
        if closed <= 0:  # it waits for something else, as early stopping does
            return None
        ends.append(later_value + gap * advance / closed)
    return min(ends) if math.isfinite(min(ends)) else None


def _loops_on_stack(outside: Sequence[Line]) -> Iterator[tuple[Loop, FrameType]]:
    """Innermost first."""
    own_lines = set(call_sites.user_lines())
    for frame in call_sites.frames():
        here = Line(frame.f_code.co_filename, frame.f_lineno)
        if here not in own_lines:
            continue
        for loop in reversed(_loops_around(here)):
            if any(line.file == here.file and _spans(loop, line.number) for line in outside):
                return
            yield loop, frame


def _loops_around(line: Line) -> list[Loop]:
    """Within its function, outermost first."""
    loops = [node for node in _nodes_around(line) if isinstance(node, Loop)]
    return [loop for loop in loops if any(_spans(statement, line.number) for statement in loop.body)]


@functools.lru_cache(maxsize=32)
def _nodes_around(line: Line) -> list[ast.AST]:
    """From its function or file inwards. Empty if the source cannot be read."""
    try:
        node: ast.AST | None = ast.parse("".join(linecache.getlines(line.file)))
    except (SyntaxError, ValueError):
        return []
    nodes: list[ast.AST] = []
    while node is not None:
        nodes = [node] if isinstance(node, _SCOPES) else [*nodes, node]
        node = next((child for child in ast.iter_child_nodes(node) if _spans(child, line.number)), None)
    return nodes


def _spans(node: Any, number: int) -> bool:
    return hasattr(node, "lineno") and node.lineno <= number <= node.end_lineno


def _exit_tests(loop: Loop) -> Iterator[ast.expr]:
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        yield loop.test
    for statement in loop.body:
        yield from _tests_before_exits(statement, None, in_other_loop=False)


def _tests_before_exits(node: ast.AST, test: ast.expr | None, in_other_loop: bool) -> Iterator[ast.expr]:
    """`test` is that of the nearest `if` around the node."""
    is_break = isinstance(node, ast.Break) and not in_other_loop
    if is_break or isinstance(node, ast.Return) or _called_name(node) in ("exit", "_exit", "quit"):
        if test is None:
            raise _Unreadable
        yield test
    elif not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            its_test = test
            if isinstance(node, ast.If):
                its_test = node.test if child in node.body else None
            yield from _tests_before_exits(child, its_test, in_other_loop or isinstance(node, Loop))


def _gap(test: ast.expr, variables: Variables) -> float:
    if not isinstance(test, ast.Compare) or len(test.ops) > 1 or not isinstance(test.ops[0], (*_ORDERS, ast.Eq)):
        raise _Unreadable
    return abs(_number(test.left, variables) - _number(test.comparators[0], variables))


def _counter(loop: Loop, variables: Variables, passes: int) -> float:
    if isinstance(loop, ast.While):
        return passes
    items = _without_progress_bar(loop.iter)
    if _called_name(items) == "enumerate" and isinstance(loop.target, ast.Tuple):
        return _number(loop.target.elts[0], variables)
    if _called_name(items) in ("range", "trange") and isinstance(items, ast.Call):
        return _number(loop.target, variables) / _range(items, variables).step
    if any(isinstance(node, ast.Continue) for node in ast.walk(loop)):
        raise _Unreadable
    return passes


def _rounds(loop: Loop, variables: Variables) -> float:
    """How often it runs the loops inside it alike. One over a list may give them other lengths each time."""
    if isinstance(loop, ast.While):
        return math.inf
    counts_rounds = _called_name(_without_progress_bar(loop.iter)) in ("range", "trange")
    return _length(loop.iter, variables) if counts_rounds else 1


def _length(items: ast.expr, variables: Variables) -> int:
    items = _without_progress_bar(items)
    if isinstance(items, ast.Call) and _called_name(items) in ("range", "trange"):
        return len(_range(items, variables))
    if isinstance(items, ast.Call) and _called_name(items) == "enumerate" and items.args:
        return _length(items.args[0], variables)
    value = _value(items, variables)
    if isinstance(value, imported_class("tqdm.std", "tqdm")):
        value = value.iterable
    if not isinstance(value, range | list | tuple | DataLoader):
        raise _Unreadable
    if isinstance(value, DataLoader) and isinstance(value.dataset, IterableDataset):  # it would remember being asked
        raise _Unreadable
    try:
        return len(value)
    except (TypeError, NotImplementedError) as error:
        raise _Unreadable from error


def _without_progress_bar(items: ast.expr) -> ast.expr:
    return items.args[0] if isinstance(items, ast.Call) and _called_name(items) == "tqdm" and items.args else items


def _range(call: ast.Call, variables: Variables) -> range:
    return range(*(int(_number(argument, variables)) for argument in call.args))


def _number(node: ast.expr, variables: Variables) -> float:
    value = _value(node, variables)
    if not isinstance(value, int | float):
        raise _Unreadable
    return value


def _value(node: ast.expr, variables: Variables) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, variables), node.attr, None)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        container = _value(node.value, variables)
        return container.get(node.slice.value) if type(container) is dict else None
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return _ARITHMETIC[type(node.op)](_number(node.left, variables), _number(node.right, variables))
    if isinstance(node, ast.Call) and _called_name(node) == "len" and node.args:
        return _length(node.args[0], variables)
    raise _Unreadable


def _called_name(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)
