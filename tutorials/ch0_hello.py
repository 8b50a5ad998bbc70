"""Chapter 0: a kernel is a function that every thread runs.

`@nv.kernel` does not run the function when Python defines it. At the first launch nvdsl traces it:
Python executes the body once with symbolic values as arguments, and each operation on one
adds an operation to an MLIR module. That becomes PTX, then a cubin, and runs on a GPU or, where
there is none, on the simulator.
"""

import numpy as np

import nvdsl as nv


@nv.kernel
def hello(base):
    # `thread` differs from thread to thread, and `base` is not known until the launch. Neither is
    # a Python number, so this `print` happens on the device, once in each thread.
    thread = nv.thread_idx.x
    print(f"thread {thread} has {base + thread * thread}")


@nv.kernel
def hello_and_keep(base, kept):
    # A kernel returns nothing. What should come back goes into an array.
    thread = nv.thread_idx.x
    kept[thread] = base + thread * thread


def main() -> None:
    base = int(np.random.default_rng().integers(1000))

    # The brackets hold the grid and the block: here one block, of four threads.
    hello[1, 4](base)

    kept = np.zeros(4, np.int64)
    hello_and_keep[1, 4](base, kept)
    np.testing.assert_array_equal(kept, base + np.arange(4) ** 2)
    print("ch0: matches NumPy")


if __name__ == "__main__":
    main()
