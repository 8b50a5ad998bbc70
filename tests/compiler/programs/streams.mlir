// Every host op that reaches the runtime. Prints 4294967302 four times, then -3 and 7.
func.func @main() {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %four = arith.constant 4 : index
  %large = arith.constant 4294967299 : i64
  %minus_three = arith.constant -3 : i16
  %seven = arith.constant 7 : i8
  %host = memref.alloc() : memref<4xi64>
  %any = memref.cast %host : memref<4xi64> to memref<*xi64>
  %part = memref.subview %host[0] [2] [1] : memref<4xi64> to memref<2xi64, strided<[1]>>
  %any_part = memref.cast %part : memref<2xi64, strided<[1]>> to memref<*xi64>
  gpu.host_register %any_part : memref<*xi64>
  gpu.host_register %any : memref<*xi64>
  %managed = gpu.alloc host_shared () : memref<1xi8>

  %left = gpu.wait async
  %right = gpu.wait async
  %x, %has_x = gpu.alloc async [%left] () : memref<4xi64>
  %y, %has_y = gpu.alloc async [%right] () : memref<4xi16>
  %filled_x = gpu.memset async [%has_x] %x, %large : memref<4xi64>, i64
  %filled_y = gpu.memset async [%has_y] %y, %minus_three : memref<4xi16>, i16
  %done = gpu.launch async [%filled_x, %filled_y]
      blocks(%bx, %by, %bz) in (%gx = %one, %gy = %one, %gz = %one)
      threads(%tx, %ty, %tz) in (%nx = %four, %ny = %one, %nz = %one) {
    %wide = memref.load %x[%tx] : memref<4xi64>
    %narrow = memref.load %y[%tx] : memref<4xi16>
    %widened = arith.extsi %narrow : i16 to i64
    %difference = arith.subi %wide, %widened : i64
    memref.store %difference, %host[%tx] : memref<4xi64>
    gpu.terminator
  }
  %back = memref.alloca() : memref<4xi16>
  %copied = gpu.memcpy async [%done] %back, %y : memref<4xi16>, memref<4xi16>
  %freed = gpu.dealloc async [%copied] %x : memref<4xi64>
  gpu.wait [%freed, %filled_y]
  gpu.memset %managed, %seven : memref<1xi8>, i8
  gpu.wait

  %sums = vector.load %host[%zero] : memref<4xi64>, vector<4xi64>
  vector.print %sums : vector<4xi64>
  %first = memref.load %back[%zero] : memref<4xi16>
  vector.print %first : i16
  %shared = memref.load %managed[%zero] : memref<1xi8>
  vector.print %shared : i8
  gpu.host_unregister %any : memref<*xi64>
  return
}
