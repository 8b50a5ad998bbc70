"""Whole CUTLASS GEMMs, with the parameters that CUTLASS's own host code made."""

import nvdsl as nv
from tests.conformance.arrays import blank, product, summable
from tests.conformance.case import Output, Trial, case, launch_note


@case("cuda/cutlass", schedule=["cooperative", "pingpong"])
def cutlass(rng, schedule):
    note = launch_note("cuda/cutlass")[schedule]
    m, n, k = note["sizes"]
    a, b, c = (summable(rng, shape, "f16") for shape in [(m, k), (n, k), (m, n)])
    d = blank((m, n), "f16")
    parameters = {0: bytes.fromhex(note["bytes"])}
    for each in note["tensor_maps"]:
        batch_of_one = (a, b, c, d)[each["array"]][None]
        parameters[each["offset"]] = nv.TensorMap(batch_of_one, tuple(each["box"]), each["swizzle"])
    outputs = [Output(d, 2 * product(a, b.T) - c)]
    shape = tuple(note["grid"]), note["threads"], note["cluster"], note["shared_bytes"]
    return Trial(schedule, (parameters,), outputs, *shape)
