"""Symbolic sizes and indices simplify without changing their values."""

import operator
import random

from rlx_splat.symbolic import never_negative, ravel, substitute, symbol, unravel


def test_random_expressions_keep_their_values():
    generator = random.Random(0)
    for _ in range(400):
        n = generator.randint(1, 9)
        known = {"N": n, "i": generator.randrange(n), "j": generator.randrange(6)}
        size = symbol("N")
        pairs = [(size, n), (symbol("i", size), known["i"]), (symbol("j", 6), known["j"])]
        for _ in range(6):
            op = generator.choice([operator.add, operator.sub, operator.mul, divmod])
            (a, x), k = generator.choice(pairs), generator.randint(1, 12)
            b, y = generator.choice([(k, k), pairs[0], *([] if op is divmod else pairs)])
            pairs += [(a // b, x // y), (a % b, x % y)] if op is divmod else [(op(a, b), op(x, y))]
        for expression, value in pairs:
            assert substitute(expression, known) == value, (expression, known)
            assert value >= 0 or not never_negative(expression), (expression, known)


def test_a_reshape_and_its_inverse_leave_no_division():
    shape = symbol("N"), 6, 4
    index = tuple(symbol(name, extent) for name, extent in zip("ijk", shape, strict=True))
    flat = ravel(unravel(ravel(index, shape), (symbol("N") * 3, 8)), (symbol("N") * 3, 8))
    assert unravel(flat, shape) == index
