"""The warp that takes tiles, in the order: group of matrices, product, matrix, tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from polarmesh.kernels.chain import commands, rings
from polarmesh.kernels.chain._compat import reinterpret
from polarmesh.kernels.chain.commands import BOX, SIDE
from polarmesh.kernels.chain.rings import LANES, Ring
from polarmesh.kernels.runtime import table

# X is covered this many pairs of rows at a time, so that neighbours share operands in L2.
_BAND = gl.constexpr(8)


class Problem(NamedTuple):
    commands: Any
    counters: Any
    """The next ticket. Then each product of each matrix counts its squares: all, and by line."""
    lines: Any
    """0 unless a product may start before the last one has ended."""
    guesses: Any
    products: Any
    count: Any
    group: Any
    rows: Any
    cols: Any
    tall: Any
    guessed: Any


@gluon.jit
def _field(words: gl.tensor, field: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, commands.WIDTH, LANES) == field, words, 0), 0)


@gluon.jit
def _with(words: gl.tensor, field: gl.constexpr, value: gl.tensor) -> gl.tensor:
    return gl.where(gl.arange(0, commands.WIDTH, LANES) == field, value, words)


@gluon.jit
def _send(queue: Ring, turn: gl.tensor, words: gl.tensor) -> None:
    rings.wait_for_room(queue, turn)
    whole = reinterpret(queue.slots, gl.int32, [queue.full.shape[0], commands.WIDTH], rings.FLAT)
    rings.place(whole, turn).store(words)
    rings.signal(queue.full, turn)


@gluon.jit
def _in_triangle(tile: gl.tensor, side: gl.tensor) -> gl.tuple:
    """Rows are paired from the bottom: pair p ends at row 2p + even, after p(p + even) tiles."""
    even = 1 - side % 2
    pair = ((gl.sqrt(even + 4.0 * tile + 2.0) - even) * 0.5).to(gl.int32)
    return 2 * pair + even, tile - pair * (pair + even)


@gluon.jit
def _in_rectangle(tile: gl.tensor, down: gl.tensor, across: gl.tensor) -> gl.tuple:
    first = tile // (_BAND * across) * _BAND
    band = gl.minimum(gl.cdiv(down, 2) - first, _BAND)
    within = tile - first * across
    return 2 * (first + within % band) + 1 - down % 2, within // band


@gluon.jit
def _with_operands(
    words: gl.tensor, kind: gl.tensor, problem: Problem, row: gl.tensor, col: gl.tensor
) -> gl.tensor:
    tall, gram, applies = problem.tall != 0, kind == commands.GRAM, kind == commands.APPLY
    left, right = _field(words, commands.LEFT), _field(words, commands.RIGHT)
    alike = (left == right) & (kind != commands.APPLY)
    words = _with(words, commands.WITHOUT_LEFT, gl.where(alike, row - col, commands.NONE))
    if applies & tall:  # X is on the left
        words = _with(_with(words, commands.LEFT, right), commands.RIGHT, left)
    steps = gl.cdiv(gl.where(gram == tall, problem.rows, problem.cols), BOX)
    left_is_x, right_is_x = gram | (applies & tall), gram | (applies & (problem.tall == 0))
    words = _with(words, commands.LEFT_IS_TRIANGLE, gl.where(left_is_x, 0, 1))
    words = _with(words, commands.RIGHT_IS_TRIANGLE, gl.where(right_is_x, 0, 1))
    # An X lies one way throughout. A triangle's line is a row up to the diagonal, then a column.
    x_turn = gl.where(gram == tall, 0, steps)
    words = _with(words, commands.LEFT_TURN, gl.where(left_is_x, x_turn, 2 * row + 2))
    words = _with(words, commands.LEFT_TURN + 1, gl.where(left_is_x, x_turn, 2 * row))
    words = _with(words, commands.RIGHT_TURN, gl.where(right_is_x, x_turn, 2 * col + 2))
    return _with(words, commands.STEPS, steps)


@gluon.jit
def _corrected(words: gl.tensor, problem: Problem, matrix: gl.tensor) -> gl.tensor:
    # No branch: ptxas 12.8 has given a warp's sum inside one another branch's condition.
    inputs = _field(words, commands.INPUTS) * problem.guessed
    guess = problem.guesses + matrix * table.GUESS_WIDTH
    correction = gl.load(guess + table.CORRECTION, inputs > 0, other=1.0)
    scale = _field(words, commands.SCALE).to(gl.float32, bitcast=True) * correction
    scale *= gl.where(inputs == 2, correction, 1.0)
    return _with(words, commands.SCALE, scale.to(gl.int32, bitcast=True))


@gluon.jit
def _wait_for_inputs(counters: gl.tensor, needed: gl.tensor) -> None:
    """Each lane watches one counter."""
    missing = gl.sum(needed, 0)
    while missing > 0:
        done = gl.atomic_add(counters, gl.zeros_like(needed), mask=needed > 0, sem="acquire")
        missing = gl.sum(((needed > 0) & (done < needed)).to(gl.int32), 0)
    rings.synchronise()
    rings.run_ptx("fence.proxy.async.global;")


@gluon.jit
def dispatch(problem: Problem, queue: Ring, wanted: gl.shared_memory_descriptor) -> None:
    down, across = gl.cdiv(problem.rows, SIDE), gl.cdiv(problem.cols, SIDE)
    side = gl.where(problem.tall != 0, across, down)
    triangle_tiles = gl.cdiv(side, 2) * (side // 2 + 1)
    x_tiles = gl.cdiv(down, 2) * across
    lane = gl.arange(0, commands.MOST_PRODUCTS, LANES)
    used = lane < problem.products
    applies = gl.load(
        problem.commands + lane * commands.WIDTH + commands.APPLIES_BEFORE, used, other=0
    )
    tiles_before = applies * x_tiles + (lane - applies) * triangle_tiles
    squares_before = applies * down * across + (lane - applies) * (side * (side + 1) // 2)
    last = gl.load(problem.commands + (problem.products - 1) * commands.WIDTH + commands.KIND)
    last_tiles = gl.where(last == commands.APPLY, x_tiles, triangle_tiles)
    matrix_tiles = _field(tiles_before, problem.products - 1) + last_tiles

    turn = 0
    ticket = gl.atomic_add(problem.counters, 1, sem="relaxed")
    while ticket < problem.count * matrix_tiles:
        first = ticket // (problem.group * matrix_tiles) * problem.group
        group = gl.minimum(problem.count - first, problem.group)
        within = ticket - first * matrix_tiles
        product = gl.sum((used & (tiles_before * group <= within)).to(gl.int32), 0) - 1
        within -= _field(tiles_before, product) * group
        words = gl.load(
            problem.commands + product * commands.WIDTH + lane, lane < commands.STEPS, other=0
        )
        kind = _field(words, commands.KIND)
        if kind == commands.APPLY:
            matrix = first + within // x_tiles
            row, col = _in_rectangle(within % x_tiles, down, across)
            paired = row > 0
        else:
            matrix = first + within // triangle_tiles
            row, col = _in_triangle(within % triangle_tiles, side)
            paired = row > col
        words = _corrected(_with_operands(words, kind, problem, row, col), problem, matrix)
        words = _with(
            _with(_with(words, commands.MATRIX, matrix), commands.ROW, row), commands.COL, col
        )
        words = _with(words, commands.SQUARES, 1 + paired.to(gl.int32))

        width = 1 + problem.lines
        counter = 1 + (matrix * problem.products + product) * width
        words = _with(words, commands.COUNTER, counter)

        # Lane 0 waits for a whole product. If this one overlaps the last, that is the one before,
        # and the next three lanes wait for the lines of the last that this tile reads.
        overlaps = gl.where(problem.lines > 0, _field(words, commands.OVERLAPS), 0)
        whole = _field(squares_before, product - overlaps)
        whole -= _field(squares_before, product - overlaps - 1)
        length = gl.where(kind == commands.GRAM, down + across - side, side)
        needed = gl.where(lane == 0, whole, gl.where(lane < 4, overlaps * length, 0))
        line = gl.where(lane == 1, row, gl.where(lane == 2, row - paired.to(gl.int32), col))
        if kind == commands.APPLY:
            line = gl.where(problem.tall != 0, col, gl.where(lane == 3, row, line))
        watched = counter - width + gl.where(lane == 0, 0 - overlaps * width, 1 + line)
        _wait_for_inputs(problem.counters + watched, needed)
        _send(queue, turn, words)
        rings.wait(wanted, turn)
        turn += 1
        ticket = gl.atomic_add(problem.counters, 1, sem="relaxed")
    _send(queue, turn, gl.zeros([commands.WIDTH], gl.int32, LANES))
