"""Make the reads of rules, and the accesses of statements that users wrote, test their indices as they run.

    A[idx[i]]       =>    A[idx[i]] if 0 <= idx[i] < n or fault(0, idx[i]) else 0
    C[K[i]] += 1    =>    if 0 <= K[i] < n or fault(0, K[i]): C[K[i]] += 1

All do with `checked=True`, and otherwise those that could not be proved inside; `checked=False` spares the ones whose
index depends on data. The simplifier then removes every test that it can prove, and `passes.record_faults` gives the
rest their effect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from tex.dtype import INT64
from tex.errors import Span
from tex.schedule.analysis.reads import Reads
from tex.schedule.analysis.scans import rows_ahead, rows_done
from tex.schedule.analysis.wrapping import with_wrapping
from tex.schedule.schedule import Schedule
from tex.te.hybrid.nodes import Assert, Located
from tex.te.tensor import Operation, read_tensor
from tex.tir.expr import BufferLoad, Expr, Fault, Index, Or, ProducerLoad, Select, Var, const, fold, negate
from tex.tir.external import Address, ImpureIntrinsic
from tex.tir.node import N, Node, rewrite_originals
from tex.tir.queries.conditions import conjoin, is_inside, map_indices
from tex.tir.stmt import BufferStore, Evaluate, For, LetStmt, Stmt, guard, statements


class Checks:
    """What a program tests as it runs: its assertions, and the subscripts that `checked` calls for."""

    def __init__(self, checked: bool | None, schedule: Schedule, reads: Reads) -> None:
        self.tests_all, self.trusts_data = checked is True, checked is False
        self._limits, self._unproved = reads.limits, cache(reads.unproved)
        self._rows_done = {
            x: rows for scan in reads.unproved_scans for x, rows in rows_done(scan, schedule.stages).items()
        }
        # Tensor cores take whole tiles, so their stages test only the reads that are not proved.
        in_tiles = [x for x in schedule.stages if x.tile_on_tensor_cores is not None]
        for stage in in_tiles:
            in_tiles += (
                x for x in map(schedule.__getitem__, stage.op.input_tensors) if x.is_inlined and x not in in_tiles
            )
        self._in_tiles = {x.op for x in in_tiles}
        self.sites: list[tuple[str, Span]] = []  # by the number of a Fault: what it means, and its line

    def site(self, what: str, at: Span) -> int:
        self.sites.append((what, at))
        return len(self.sites) - 1

    def test(self, index: Expr, limit: Expr, what: str, at: Span) -> Expr:
        return Or(is_inside([index], [limit]), Fault(self.site(what, at), Index(INT64, index)))

    def guard(self, op: Operation, part: Expr, is_feeder: bool) -> Expr:
        """Give a part of the rule of `op` its tests.

        The feeder of a scan also computes rows that no step needs, so its plain subscripts may stray.
        """
        may_stray = is_feeder and not any(limit.reads for axis in op.reduce_axis for limit in axis.dom)
        tests_all = self.tests_all and not may_stray and op not in self._in_tiles
        unproved = () if tests_all else self._unproved(op)

        def tests(declared: ProducerLoad, read: ProducerLoad) -> Iterator[Expr]:
            """Yield the tests of a read, whose subscripts have their own already."""
            tensor = read_tensor(read)
            for dimension, (index, limit) in enumerate(zip(read.indices, self._limits(tensor), strict=True)):
                if tests_all or (tensor, dimension, id(declared.indices[dimension])) in unproved:
                    what = f"{op.name} read {tensor.name} outside its shape {tensor.shape}: index {dimension} was"
                    yield self.test(index, limit, what, op.span)
            if tensor in self._rows_done and rows_ahead(op, read) is None:
                what = f"{op.name} read a row of {tensor.name} that its scan had not computed yet: the row was"
                yield self.test(read.indices[0], self._rows_done[tensor], what, op.span)

        def tested(declared: Expr, x: Expr) -> Expr:
            if isinstance(declared, ProducerLoad) and isinstance(x, ProducerLoad):
                x = x if self.trusts_data else x.replace(indices=tuple(map(with_wrapping, x.indices)))
                return fold(Select(conjoin(tests(declared, x)), x, const(0, x.dtype)))
            return x

        needs_tests = tests_all or unproved or self._rows_done
        return rewrite_originals(part, tested, lambda node: not node.reads) if needs_tests else part


def with_tests(name: str, root: Stmt, checks: Checks, span: Span, is_suspect: Callable[[Expr], bool]) -> Stmt:
    """Leave out each access whose suspect subscript fails its test, and make each assertion report its failure."""
    span = root.span if isinstance(root, Located) else span
    target = BufferLoad(root.buffer, root.indices) if isinstance(root, BufferStore) else None

    def tests(access: BufferLoad | BufferStore, verb: str) -> Expr:
        buffer = access.buffer
        what = f"{name} {verb} {buffer.name} outside its shape {list(buffer.shape)}: index"
        places = enumerate(zip(access.indices, buffer.shape, strict=True))
        return conjoin(checks.test(x, extent, f"{what} {n} was", span) for n, (x, extent) in places if is_suspect(x))

    def tested(old: Node, x: Expr) -> Node:
        match x := _wrapping(x):
            case ImpureIntrinsic(_, "atomic_add", (Address() as place, _)):
                return fold(Select(tests(place, "wrote"), x, const(0, x.dtype)))
            case BufferLoad() if not isinstance(x, Address) and old is not target:  # which the store tests
                return fold(Select(tests(x, "read"), x, const(0, x.dtype)))
        return x

    done: dict[int, Node] = {}

    def tested_once(old: Node, x: Expr) -> Node:
        """Test each node just once, so that an update reads the very element that it writes."""
        if id(old) not in done:
            done[id(old)] = tested(old, x)
        return done[id(old)]

    def visit(child: Node) -> Node:
        if isinstance(child, Stmt):
            return with_tests(name, child, checks, span, is_suspect)
        return rewrite_originals(child, tested_once, lambda x: not x.reads)

    match result := _wrapping(root.map(visit)):
        case Assert(condition, message, at):
            return guard(negate(condition), Evaluate(Fault(checks.site(message, at))))
        case BufferStore():
            return guard(tests(result, "wrote"), result)
    return result


def _wrapping(node: N) -> N:
    is_access = isinstance(node, BufferLoad | BufferStore)
    return map_indices(node, with_wrapping) if is_access else node


def depending_on_data(root: Stmt) -> Callable[[Expr], bool]:
    """Make a test of whether a subscript in `root` depends on data: itself, or through a name or a loop's limits."""
    variables: set[Var] = set()

    def depends(x: Expr) -> bool:
        return x.reads or not variables.isdisjoint(x.variables)

    for stmt in reversed(statements(root)):
        if isinstance(stmt, LetStmt) and depends(stmt.value):
            variables.add(stmt.var)
        elif isinstance(stmt, For) and (depends(stmt.min) or depends(stmt.extent)):
            variables.add(stmt.loop_var)
    return depends
