"""Table entries for products and linear algebra."""

from tests.ops.entry import Input, op

ENTRIES = [
    op("matmul", Input(3, 4), Input(4, 5)),
    op("matmul", Input(2, 3), Input(3, 5)),
    op("matmul", Input(3), Input(3)),
    op("matmul", Input(4), Input(3, 4, 5)),
    op("matmul", Input(2, 3, 4), Input(4)),
    op("matmul", Input(2, 3, 4), Input(4, 5)),
    op("matmul", Input(3, 1, 2, 4), Input(5, 4, 2)),
]
