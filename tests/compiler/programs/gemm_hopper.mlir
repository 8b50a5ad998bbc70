// c = a @ b for one 64 x 128 x 128 tile: two stages of TMA, then wgmma.
#shared = #gpu.address_space<workgroup>
!bytes = memref<?xi8, #shared>
!tile = memref<64x64xf16, #shared>
!wide = memref<64x128xf16, #shared>
!out = memref<64x128xf32, #shared>
!barriers = !nvgpu.mbarrier.group<memorySpace = #shared, num_barriers = 2>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = swizzle_128b, l2promo = none, oob = zero, interleave = none>
!acc = !nvgpu.warpgroup.accumulator<fragmented = vector<64x128xf32>>
!left = !nvgpu.warpgroup.descriptor<tensor = !tile>
!right = !nvgpu.warpgroup.descriptor<tensor = !wide>

func.func @main(%a: memref<64x128xf16>, %b: memref<128x128xf16>, %c: memref<64x128xf32>) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %two = arith.constant 2 : index
  %side = arith.constant 64 : index
  %threads = arith.constant 128 : index
  %tile_bytes = arith.constant 8192 : index
  %stage_bytes = arith.constant 24576 : index
  %out_offset = arith.constant 49152 : index
  %shared_bytes = arith.constant 81920 : i32
  %any_a = memref.cast %a : memref<64x128xf16> to memref<*xf16>
  %any_b = memref.cast %b : memref<128x128xf16> to memref<*xf16>
  %map_a = nvgpu.tma.create.descriptor %any_a box[%side, %side] : memref<*xf16> -> !map
  %map_b = nvgpu.tma.create.descriptor %any_b box[%side, %side] : memref<*xf16> -> !map
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %one, %gy = %one, %gz = %one)
      threads(%tx, %ty, %tz) in (%nx = %threads, %ny = %one, %nz = %one)
      dynamic_shared_memory_size %shared_bytes {
    %memory = gpu.dynamic_shared_memory : !bytes
    %full = nvgpu.mbarrier.create -> !barriers
    %leads = arith.cmpi eq, %tx, %zero : index
    nvgpu.mbarrier.init %full[%zero], %one, predicate = %leads : !barriers
    nvgpu.mbarrier.init %full[%one], %one, predicate = %leads : !barriers
    gpu.barrier
    scf.if %leads {
      scf.for %stage = %zero to %two step %one {
        %k = arith.muli %stage, %side : index
        %first = arith.muli %stage, %stage_bytes : index
        %second = arith.addi %first, %tile_bytes : index
        %third = arith.addi %second, %tile_bytes : index
        %to_a = memref.view %memory[%first][] : !bytes to !tile
        %to_b0 = memref.view %memory[%second][] : !bytes to !tile
        %to_b1 = memref.view %memory[%third][] : !bytes to !tile
        nvgpu.mbarrier.arrive.expect_tx %full[%stage], %stage_bytes : !barriers
        nvgpu.tma.async.load %map_a[%k, %zero], %full[%stage] to %to_a : !map, !barriers -> !tile
        nvgpu.tma.async.load %map_b[%zero, %k], %full[%stage] to %to_b0 : !map, !barriers -> !tile
        nvgpu.tma.async.load %map_b[%side, %k], %full[%stage] to %to_b1 : !map, !barriers -> !tile
      }
    }
    %zeros = nvgpu.warpgroup.mma.init.accumulator -> !acc
    %product = scf.for %stage = %zero to %two step %one iter_args(%sum = %zeros) -> !acc {
      %parity = arith.constant false
      nvgpu.mbarrier.try_wait.parity %full[%stage], %parity, %tile_bytes : !barriers
      %first = arith.muli %stage, %stage_bytes : index
      %second = arith.addi %first, %tile_bytes : index
      %tile_a = memref.view %memory[%first][] : !bytes to !tile
      %tile_b = memref.view %memory[%second][] : !bytes to !wide
      %left = nvgpu.warpgroup.generate.descriptor %tile_a, %map_a : !tile, !map -> !left
      %right = nvgpu.warpgroup.generate.descriptor %tile_b, %map_b : !wide, !map -> !right
      %next = nvgpu.warpgroup.mma %left, %right, %sum {transposeB} : !left, !right, !acc -> !acc
      scf.yield %next : !acc
    }
    nvvm.wgmma.wait.group.sync.aligned 0
    %staged = memref.view %memory[%out_offset][] : !bytes to !out
    nvgpu.warpgroup.mma.store %product, %staged : !acc to !out
    gpu.barrier
    scf.for %row = %zero to %side step %one {
      %value = memref.load %staged[%row, %tx] : !out
      memref.store %value, %c[%row, %tx] : memref<64x128xf32>
    }
    gpu.terminator
  }
  return
}
