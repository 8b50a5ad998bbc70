// TMA's im2col mode, which Hopper has too.
#include "tiles.cuh"

LOAD(load_3d, "3d.im2col", "[%1, {%3, %4, %5}], [%2], {%8}")
LOAD(load_4d, "4d.im2col", "[%1, {%3, %4, %5, %6}], [%2], {%8, %9}")
LOAD(load_5d, "5d.im2col", "[%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}")
STORE(store, "async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [%1, {%3, %4, %5, %6}]")
STORE(add, "reduce.async.bulk.tensor.4d.global.shared::cta.add.im2col_no_offs.bulk_group [%1, {%3, %4, %5, %6}]")
