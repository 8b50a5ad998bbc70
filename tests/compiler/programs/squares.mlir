// Two modules. Prints the squares of 0 to 5 in reverse, and their sum.
module attributes {gpu.container_module} {
  gpu.module @first {
    gpu.func @square(%x: memref<6xi32, 1>) kernel {
      %block = gpu.block_id x
      %i = arith.index_cast %block : index to i32
      %square = arith.muli %i, %i : i32
      memref.store %square, %x[%block] : memref<6xi32, 1>
      gpu.return
    }
  }
  gpu.module @second {
    gpu.func @reverse(%x: memref<6xi32, 1>)
        workgroup(%staged: memref<6xi32, #gpu.address_space<workgroup>>) kernel {
      %thread = gpu.thread_id x
      %last = arith.constant 5 : index
      %mirror = arith.subi %last, %thread : index
      %own = memref.load %x[%thread] : memref<6xi32, 1>
      memref.store %own, %staged[%mirror] : memref<6xi32, #gpu.address_space<workgroup>>
      gpu.barrier
      %other = memref.load %staged[%thread] : memref<6xi32, #gpu.address_space<workgroup>>
      memref.store %other, %x[%thread] : memref<6xi32, 1>
      %sum = gpu.all_reduce add %own {} : (i32) -> i32
      %is_last = arith.cmpi eq, %thread, %last : index
      scf.if %is_last {
        gpu.printf "the sum is %d\n", %sum : i32
      }
      gpu.return
    }
  }

  func.func private @printMemrefI32(memref<*xi32>)

  func.func @main() {
    %one = arith.constant 1 : index
    %six = arith.constant 6 : index
    %x = gpu.alloc() : memref<6xi32, 1>
    gpu.launch_func @first::@square blocks in (%six, %one, %one) threads in (%one, %one, %one)
        args(%x : memref<6xi32, 1>)
    gpu.launch_func @second::@reverse blocks in (%one, %one, %one) threads in (%six, %one, %one)
        args(%x : memref<6xi32, 1>)
    %host = memref.alloc() : memref<6xi32>
    gpu.memcpy %host, %x : memref<6xi32>, memref<6xi32, 1>
    gpu.dealloc %x : memref<6xi32, 1>
    %any = memref.cast %host : memref<6xi32> to memref<*xi32>
    call @printMemrefI32(%any) : (memref<*xi32>) -> ()
    memref.dealloc %host : memref<6xi32>
    return
  }
}
