"""The host's ops, and kernels that come as a `gpu.module` or a `gpu.binary`."""

import numpy as np

from tests.compiler.op_cases.case import case, program

PTX = r"""
.version 7.0\n.target sm_75\n.address_size 64\n
// .entry store(.param .u8 commented_out)\n
.visible .entry store(.param .u64 .ptr .align 4 to, .param .u32 value) {\n
  .reg .b64 a; .reg .b32 v;\n
  ld.param.u64 a, [to]; ld.param.u32 v, [value]; add.s32 v, v, STEP; st.u32 [a], v; ret;\n
}\n\00""".replace("\n", "")
ONE_THREAD = "blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)"


def ptx_object(step):
    return f'#gpu.object<#nvvm.target<chip = "sm_75">, assembly = "{PTX.replace("STEP", step)}">'


def in_a_container(built):
    """Aliases stay outside the module."""
    aliases, rest = built.text.split("gpu.", 1)
    return built._replace(
        text=f"{aliases}module attributes {{gpu.container_module}} {{gpu.{rest}}}"
    )


@case()
def memory_and_launches(rng):
    x = rng.integers(0, 999, 8, np.int32)
    kernels = f"""gpu.module @kernels {{
          gpu.func @add(%to: !x, %from: !x) kernel {{
            %i = gpu.thread_id x
            %a = memref.load %to[%i] : !x
            %b = memref.load %from[%i] : !x
            %sum = arith.addi %a, %b : i32
            memref.store %sum, %to[%i] : !x
            gpu.return
          }}
        }}
        gpu.binary @built <#gpu.select_object<1>> [{ptx_object("1")}, {ptx_object("100")}]"""
    body = f"""%first = arith.constant 0 : i32
        %seven = arith.constant 7 : i32
        gpu.set_default_device %first
        %any = memref.cast %x : !x to memref<*xi32>
        gpu.host_register %any : memref<*xi32>
        %t0 = gpu.wait async
        %d, %t1 = gpu.alloc async [%t0] () : !x
        %t2 = gpu.memset async [%t1] %d, %seven : !x, i32
        %address = memref.extract_aligned_pointer_as_index %d : !x -> index
        %t3 = gpu.launch_func async [%t2] @built::@store {ONE_THREAD}
            args(%address : index, %seven : i32)
        %t4 = gpu.launch_func async [%t3] @kernels::@add blocks in (%c1, %c1, %c1)
            threads in (%c8, %c1, %c1) args(%d : !x, %x : !x)
        %t5 = gpu.memcpy async [%t4] %y, %d : !y, !x
        %t6 = gpu.dealloc async [%t5] %d : !x
        gpu.wait [%t6]
        gpu.host_unregister %any : memref<*xi32>"""
    y = x + 7
    y[0] += 100
    return in_a_container(program(body, {"y": y}, kernels, x=x))
