"""The chain: every product of a batch in one launch, for Hopper. It is written in Triton's Gluon.

A multiprocessor runs one program, whose warps have a job each and talk through shared memory:

    dispatcher      takes the next tile, waits until its inputs exist, and queues its command
    3 loaders       bring each multiplier's left operand and addends, and their common right operand
    2 multipliers   compute a 128 x 128 square each, one above the other
    2 storers       write the squares, and count them as done

Tiles are taken in an order in which each needs only earlier ones, so it cannot deadlock, however
few programs the GPU runs at once. A symmetric matrix is kept as the squares of its lower triangle.

A tile waits for the whole product before it, while other matrices keep the GPU busy. Where there
are too few of them, it waits only for its *lines*: the rows of squares that it reads. One product's
last tiles then run beside the next one's first.
"""
